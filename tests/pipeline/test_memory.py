"""Each rank's memory, the automatic split, and recompute in each stage."""

import weakref
from pathlib import Path

import pytest
from pytorch_lightning import Callback

import perfkit
from perfkit.core.collector import without_collecting
from perfkit.measure.memory import MemoryMeter
from tests.pipeline.models import Gpt2, Mlp, ResNet
from tests.pipeline.support import Launch, assert_close, assert_matches, fit, make, piped, plain, refusal
from tests.support.ranks import on_ranks
from tests.support.tracking import ready_store

pytestmark = pytest.mark.slow
launch = Launch(2)
H = "net.transformer.h."


class Adamic(Gpt2):
    layers, width, vocabulary, length = 6, 32, 50, 16
    samples, batch_size = 8, 4
    configure_optimizers = Mlp.configure_optimizers


class Long(Adamic):
    width, length, samples, batch_size = 16, 48, 16, 8


class Peaks(Callback):
    def __init__(self):
        self.whole, self.activations, self.predicted = [], [], None

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if (pipeline := getattr(trainer.strategy, "pipeline", None)) and pipeline.stages is None:
            pipeline.plan(batch, batch_idx)  # Its link probe is larger than these models.
        self.meter = MemoryMeter(model, trainer.optimizers, batch)
        assert self.meter.start()

    def on_train_batch_end(self, trainer, *_):
        reading = self.meter.stop()
        self.whole.append(reading.peak_bytes["cpu"])
        self.activations.append(reading.activation_bytes["cpu"])

    def on_exception(self, *_):
        if hasattr(self, "meter"):
            self.meter.log.stop()


def measured(kind, split="auto", callbacks=(), **arguments):
    strategy, peaks = perfkit.PipelineStrategy(split, microbatches=4, **arguments), Peaks()
    result = fit(*make(kind), strategy, [peaks, *callbacks], max_epochs=1)
    return result, peaks.whole, peaks.activations, strategy.plan


launch.add("halves", measured, Adamic, [H + "3"])
launch.add("auto", measured, Long)
launch.add("long", measured, Long, [H + "3"])
launch.add("gpipe", measured, Long, [H + "3"], schedule="gpipe")


def test_each_ranks_peak_is_under_two_thirds_of_one_process():
    peaks = Peaks()
    fit(*make(Adamic), callbacks=[peaks], max_epochs=1)
    for _, whole, *_ in launch["halves"]:
        assert max(whole) <= 0.65 * max(peaks.whole)


def test_1f1b_holds_fewer_microbatches_than_gpipe():
    for rank, in_flight in enumerate((2, 1)):
        ratio = launch["long"][rank][2][-1] / launch["gpipe"][rank][2][-1]
        assert ratio == pytest.approx(in_flight / 4, abs=0.1)


def test_auto_predicts_each_ranks_peak():
    (first, *_, plan), (second, *_) = launch["auto"]
    assert_matches([first, second], plain(Long, max_epochs=1))
    assert plan.split == first.split == second.split and plan.predicted_ms > 0
    assert plan.predicted_peak_bytes == pytest.approx(
        [max(whole) for _, whole, *_ in launch["auto"]], rel=0.2
    )


def recomputed(kind, split, schedule="1f1b", **budget):
    callback = perfkit.ActivationCheckpointing(**budget)
    return (
        *measured(kind, split, [callback], schedule=schedule),
        callback.plan,
        callback._results.verification,
    )


launch.add("share", recomputed, Long, [H + "3"], budget=0.6, verify=True)
launch.add(
    "least", recomputed, ResNet, ["net.layer1", "net.layer2", "net.layer3"], "zero-bubble", budget="min"
)


def test_each_stage_gets_its_own_plan_and_keeps_to_the_share():
    for (result, _, activations, _, plan, verification), (plainly, _, plain_activations, _) in zip(
        launch["share"], launch["long"], strict=True
    ):
        assert_close(result.weights, plainly.weights, 0)
        assert activations[-1] <= 0.6 * plain_activations[-1]
        blocks = {key.split(".")[3].partition(":")[0] for key in plan.recompute if key.startswith(H)}
        assert blocks and blocks <= {name.split(".")[3] for name in result.held if name.startswith(H)}
        assert verification.gradient_difference == verification.output_difference == 0
    assert any(plan.recompute for *_, plan, _ in launch["least"])
    assert_matches([result for result, *_ in launch["least"]], plain(ResNet, 4, max_epochs=1))


@launch.case
def limited():
    import torch.distributed as dist

    peaks = [max(measured(Long, [H + "3"], schedule="gpipe")[1])]
    dist.broadcast_object_list(peaks)
    limit = int(0.7 * peaks[0])
    tight = perfkit.ActivationCheckpointing(max_memory="300KiB")
    return limit, recomputed(Long, "auto", "gpipe", max_memory=limit), refusal(piped, Long, callbacks=[tight])


def test_auto_fits_each_ranks_memory_with_recompute_or_says_what_it_needs():
    for limit, (_, whole, _, plan, *_), message in launch[limited]:
        assert max(whole) <= limit and max(plan.predicted_peak_bytes) <= limit
        assert "No split of Long fits in memory" in message
    assert any(outcome[4].recompute for _, outcome, _ in launch[limited])


@launch.case
def live_batches():
    alive, counts = weakref.WeakSet(), []

    class Counts(Callback):
        def on_train_batch_start(self, trainer, model, batch, *_):
            alive.add(batch[0].untyped_storage())
            counts.append(len(alive))

        on_validation_batch_start = on_train_batch_start

    class Validated(Mlp):
        def validation_step(self, batch, batch_idx):
            self.log("held_out", self.loss(batch, batch_idx))

    model, data = make(Validated)
    with without_collecting():
        fit(model, data, perfkit.PipelineStrategy(["blocks.2"]), [Counts()], validation=data)
    return counts


def test_a_batch_is_freed_with_its_step_and_not_by_the_garbage_collector():
    assert [set(counts) for counts in launch[live_batches]] == [{1}, {1}]


class Wordy(Long):
    layers, vocabulary = 2, 1000


@launch.case
def tiled():
    budget = perfkit.MemoryBudget("min", exact=True)
    return measured(Wordy, [H + "1"], [budget]), measured(Wordy, [H + "1"]), budget.plan


def test_memory_budget_tiles_the_last_stages_loss():
    for (result, *_), (plainly, *_), _ in launch[tiled]:
        assert_close(result.weights, plainly.weights, 0)
    (_, whole, *_), (_, plain_whole, *_), plan = launch[tiled][-1]
    assert "tiled_loss" in plan.techniques and whole[-1] < 0.7 * plain_whole[-1]
    assert plan.peak_bytes == pytest.approx(whole[-1], rel=0.2)


def logged(store):
    logger = perfkit.mlflow_logger("pipeline", tracking_uri=store)
    callbacks = [perfkit.StepProfiler(), perfkit.ActivationCheckpointing(budget=0.8)]
    result = piped(Long, [H + "3"], callbacks=callbacks, logger=logger, max_epochs=4, log_every_n_steps=1)
    return result, logger.run_id


def test_one_run_gets_the_plans_and_each_ranks_figures():
    store = ready_store()
    (first, run_id), (second, _) = on_ranks(2, logged, store.uri)
    assert_matches([first, second], plain(Long, max_epochs=4))
    client = store.client()
    (run,) = client.search_runs([client.get_experiment_by_name("pipeline").experiment_id])
    assert run.info.run_id == run_id and run.data.metrics["time/backward_ms"] > 0
    assert {"memory/rank0/peak_mib", "memory/rank1/peak_mib", "summary/step_ms"} < run.data.metrics.keys()
    plans = Path(client.download_artifacts(run_id, "plans"))
    assert perfkit.PipelineStrategy(plans / "placement.json")._request.split == (H + "3",)
    stages = [perfkit.load_plan(plans / f"checkpoint-stage{stage}.json").recompute for stage in (0, 1)]
    assert all(stages) and perfkit.load_plan(plans / "checkpoint.json").recompute == stages[0] | stages[1]
