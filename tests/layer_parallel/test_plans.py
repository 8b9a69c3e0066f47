"""Where the strategy's plan comes from, and where it goes."""

import os
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import perfkit
from perfkit.formats.parallel_plan import SPLITS
from perfkit.layer_parallel import auto_plan
from perfkit.layer_parallel.planning.hardware import Machine
from perfkit.layer_parallel.runtime.choices import SplitChoices
from perfkit.trainer.recovery import RecoveryMixin
from tests.layer_parallel.models import CLASSES, NETS, Vgg
from tests.layer_parallel.planning.support import SAMPLES, WorkTimer
from tests.layer_parallel.support import (
    QUIET,
    Task,
    batches,
    build,
    compare,
    difference,
    joined,
    loader,
    own,
    plain_trainer,
    refusal,
    run_cases,
    split_trainer,
    usual_batches,
    with_momentum,
)
from tests.support.ranks import forking_server, free_port
from tests.support.tracking import ready_store

SEARCHED = [(net, seed) for seed, net in enumerate([*NETS, "inception"])]


class Watching(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        self.ran = trainer.strategy._split.ran


def searched(net, seed):
    """Fast links, and kernels whose times are drawn, make the search choose all kinds of split."""
    machine, watching = Machine(int(os.environ["WORLD_SIZE"]), 1e9, 1e-4), [Watching()]
    with mock.patch.multiple(
        auto_plan,
        ShardTimer=lambda device: WorkTimer(0.001 if seed < 3 else 1, seed),
        probe_ranks=lambda *_: machine,
        update_bandwidth=lambda *_: None,
    ):
        callbacks = iter([list(watching), []])
        return compare(NETS[net], "auto", fresh_options=lambda: {"callbacks": next(callbacks)}), watching[
            0
        ].ran


def large_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(429, 4096), nn.Tanh(), nn.Linear(4096, CLASSES))


def measured():
    return compare(large_classifier, "auto")


def with_whole_weights():
    return compare(lambda: Task(Vgg(), lambda p: torch.optim.Adafactor([*p][-6:])), "auto")


def failing_on_one_rank():
    with mock.patch.object(
        auto_plan, "trace_training_step", side_effect=[MemoryError, None][dist.get_rank()]
    ):
        return compare(Vgg, "auto")


def with_the_other_package():
    import lightning.pytorch

    import perfkit.lightning

    class Other(lightning.pytorch.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build(Vgg).net

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return with_momentum(self.parameters())

    model, plain, data = Other(), build(Vgg), usual_batches()
    strategy = perfkit.lightning.LayerParallelStrategy({"net": "channel"})
    options = QUIET | {"accelerator": "cpu", "max_epochs": 1, "precision": "64-true"}
    lightning.pytorch.Trainer(devices=2, strategy=strategy, **options).fit(model, own(data))
    plain_trainer().fit(plain, loader(joined(data)))
    return difference(model.state_dict(), plain.state_dict()), strategy.plan


def from_a_file():
    path = f"plan{dist.get_rank()}.json"
    compare(Vgg, {"net.classifier.0": "filter"}).plan.save(path)
    return compare(Vgg, Path(path))


TRAINERS = {
    "ActivationCheckpointing": lambda: (Vgg(), "auto", [perfkit.ActivationCheckpointing(budget=0.5)]),
    "is lazy": lambda: (nn.LazyLinear(3), "auto", []),
    "names the module 'features'": lambda: (Vgg(), SAMPLES / "parallel-plan-v1.json", []),
}


def refused(name):
    net, plan, callbacks = TRAINERS[name]()
    return refusal(lambda: split_trainer(plan, callbacks=callbacks).fit(Task(net), own(usual_batches())))


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    functions = measured, with_whole_weights, failing_on_one_rank, with_the_other_package, from_a_file
    cases = {each.__name__: (each,) for each in functions} | {name: (refused, name) for name in TRAINERS}
    return run_cases(2, cases, tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
def test_what_the_search_chooses_is_what_runs(tmp_path):
    results, chosen = run_cases(4, {case: (searched, *case) for case in SEARCHED}, tmp_path), set()
    for ranks in results.values():
        for outcome, ran in ranks:
            assert outcome.difference < 1e-9 and not outcome.warnings and outcome.plan == ranks[0][0].plan
            planned = {key: split for key, split in outcome.plan.splits().items() if key[1] != "other"}
            home = outcome.plan.layers[0].split
            assert {key: ran.get(key, home) for key in planned} == planned and ran.keys() <= planned.keys()
            chosen |= set(planned.values())
    assert {split.by for split in chosen} == set(SPLITS)
    assert any(split.first for split in chosen)  # Branches ran side by side.


@pytest.mark.slow
def test_auto_measures_the_ranks_and_all_follow_one_plan(on_two):
    ours, theirs = on_two["measured"]
    assert ours.plan == theirs.plan and max(ours.difference, theirs.difference) < 1e-9 and not ours.warnings
    assert 0 < ours.plan.predicted_ms <= ours.plan.searches_ms["data_parallel"]
    assert ours.plan.input_shapes[0][0] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reason"), [("with_whole_weights", "Adafactor"), ("failing_on_one_rank", "MemoryError")]
)
def test_auto_says_why_it_falls_back_on_data_parallelism(on_two, case, reason):
    for rank in on_two[case]:
        assert rank.difference < 1e-9 and reason in rank.warnings
        assert {layer.split.by for layer in rank.plan.layers} == {"sample"}


@pytest.mark.slow
def test_the_other_lightning_package(on_two):
    for error, plan in on_two["with_the_other_package"]:
        assert error < 1e-9 and {layer.split.by for layer in plan.layers} == {"channel"}


@pytest.mark.slow
def test_the_plan_that_a_mapping_gave_runs_from_its_file(on_two):
    for rank in on_two["from_a_file"]:
        assert rank.difference < 1e-9 and rank.held["net.classifier.0.weight"] < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_what_cannot_train_is_refused_on_every_rank(on_two, name):
    assert all(name in message for message in on_two[name]), on_two[name]


@pytest.mark.slow
def test_a_profiled_run_logs_its_plan_and_brings_it_back_from_ranks_that_lightning_starts(monkeypatch):
    forking_server()
    ready_store()
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    # These ranks use no GPU, whatever an earlier test did.
    monkeypatch.setattr(pl.strategies.launchers.multiprocessing, "_check_bad_cuda_fork", lambda: None)
    model, plain, data = build(Vgg), build(Vgg), [step[0] for step in batches([[3]] * 8)]
    strategy = perfkit.LayerParallelStrategy(
        {"net.classifier.0": "filter"}, start_method="forkserver", timeout=timedelta(minutes=3)
    )
    options = QUIET | {"logger": perfkit.mlflow_logger("splits"), "precision": "64-true", "max_epochs": 1}
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, callbacks=perfkit.StepProfiler(), **options
    )
    trainer.fit(model, loader(data))
    plain_trainer().fit(plain, loader(joined([[batch, batch] for batch in data])))
    plan = strategy.plan
    assert difference(model.state_dict(), plain.state_dict()) < 1e-9
    assert plan.splits()["net.classifier.0", "linear", 0].by == "filter"
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("splits").experiment_id])
    assert run.data.metrics["summary/step_ms"] > 0 and run.data.metrics["summary/samples"] == 48
    assert perfkit.load_plan(client.download_artifacts(run.info.run_id, "plans/parallel.json", ".")) == plan
    assert "plans/parallel.svg" in {each.path for each in client.list_artifacts(run.info.run_id, "plans")}


def on_gpus(plan):
    return compare(NETS["resnet"], plan, accelerator="cuda")


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_split_over_nccl(tmp_path):
    cases = {by: (on_gpus, {"net": by}) for by in SPLITS} | {"auto": (on_gpus, "auto")}
    assert all(rank.difference < 1e-9 for ranks in run_cases(2, cases, tmp_path).values() for rank in ranks)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_a_number_of_ranks_that_is_no_power_of_two_or_is_one(tmp_path, count):
    plan = {"net.features.0": "width", "net.features.3": "filter", "net.classifier.3": "single"}
    cases = {"mapping": (compare, Vgg, plan), "auto": (searched, "vgg", 0)}
    results = run_cases(count, cases, tmp_path)
    assert all(rank.difference < 1e-9 for rank in results["mapping"] + [each[0] for each in results["auto"]])


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("filter", "names no module"),
        ({"net": "depth"}, "Give one of"),
        ({None: "filter"}, "not a module's name"),
        (["net"], "is not a plan"),
        ("absent.json", "absent.json"),
        (SAMPLES / "checkpoint-plan-v1.json", "(?i)parallel"),
    ],
)
def test_a_bad_request_is_refused_at_once(plan, message):
    with pytest.raises(perfkit.PerfkitError, match=message):
        perfkit.LayerParallelStrategy(plan)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"lineer": "filter"}, "nearest are.*linear"),
        ({"linear": "height"}, "which its input lacks"),
        ({"grouped": "channel"}, "has 3 groups"),
        ({"norm": "filter"}, "a LayerNorm, cannot be split"),
        ({"linear": "filter", "again": "single"}, "one module, with two splits"),
    ],
)
def test_a_mapping_that_does_not_fit_the_model_is_refused(mapping, message):
    linear = nn.Linear(4, 4)
    modules = {"linear": linear, "again": linear, "grouped": nn.Conv2d(3, 3, 1, groups=3)}
    with pytest.raises(perfkit.PerfkitError, match=message):
        SplitChoices.from_mapping(mapping, nn.ModuleDict(modules | {"norm": nn.LayerNorm(4)}), 2)


@pytest.mark.parametrize("name", ["LayerParallelStrategy", "PipelineStrategy"])
def test_recovery_overrides_lightnings_own_strategy(name):
    bases = getattr(perfkit, name).__mro__
    assert bases.index(RecoveryMixin) < bases.index(pl.strategies.DDPStrategy)


def test_a_plan_for_another_number_of_ranks_is_refused():
    with pytest.raises(perfkit.PerfkitError, match="for 2 devices, and the trainer has 4"):
        SplitChoices.from_plan(perfkit.load_plan(SAMPLES / "parallel-plan-v1.json"), Vgg(), 4)
