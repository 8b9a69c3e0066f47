"""`placement="auto"`, from the trace to the trained model."""

import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from perfkit import ActivationCheckpointing, BudgetError, PlacementStrategy, StepProfiler, load_plan
from perfkit.formats.run_config import BenchmarkOptions
from perfkit.placement.commands.sources import load_source
from perfkit.placement.exprimo.net_benchmark import OUT_OF_MEMORY_BYTES, NetBenchmark
from tests.support import nets
from tests.support.placement import Task, assert_same_training, fit, loader, make, residual_net, trainer_for

MIB = 2**20


def wide_net():
    """2 MiB of weights, whose first and last hidden layers are tied."""
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Flatten()) for _ in range(9)]
    blocks[-1][0].weight = blocks[0][0].weight
    return nn.Sequential(nn.Linear(8, 256), *blocks, nn.Linear(256, 4))


def test_a_model_that_fits_stays_on_one_device_and_its_search_is_logged(devices):
    plain, placed, logger = make(), make(), CSVLogger("logs")
    strategy = PlacementStrategy(devices=devices[:2])
    fit(plain, validation=loader(1))
    random_state = torch.get_rng_state()
    trainer = fit(placed, strategy, validation=loader(1), logger=logger, callbacks=[StepProfiler()])

    assert_same_training(placed, plain)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len(set(placed.weight_devices.values())) == 1 and strategy.plan.predicted_ms > 0
    folder, plan = Path(logger.log_dir), strategy.plan
    assert load_plan(folder / "plans/placement.json") == plan
    assert json.loads((folder / "search/timeline.trace.json").read_text())["traceEvents"]
    source = load_source(str(folder / "plans/graph.json"), folder / "plans/devices.json", None, None)
    assert source.problem.simulate(plan.placement).peak_bytes == plan.predicted_peak_bytes
    trainer.test(placed, loader(1), verbose=False)
    assert strategy.plan == plan


def test_a_model_too_large_for_one_device_is_never_whole_on_one(devices, simulated):
    plain, placed, strategy = (
        make(wide_net),
        make(wide_net).watch_outputs(),
        PlacementStrategy(devices=devices),
    )
    simulated.memory.reset(capacity=5 * MIB)
    fit(plain)
    fit(placed, strategy, validation=loader(1), num_sanity_val_steps=0)

    assert_same_training(placed, plain)
    assert len(set(placed.weight_devices.values())) >= 2
    homes = placed.output_devices
    assert homes["net.1.0"] == homes["net.9.0"] == placed.weight_devices["net.1.0.weight"]
    assert all(homes[f"net.{at}.0"] == homes[f"net.{at}.1"] == homes[f"net.{at}.2"] for at in range(1, 10))
    fullest = max(range(4), key=strategy.plan.predicted_peak_bytes.__getitem__)
    assert strategy.plan.predicted_peak_bytes[fullest] == pytest.approx(
        simulated.memory.peak[fullest], rel=0.25
    )


def test_when_nothing_fits_it_names_a_budget_that_does(devices, simulated):
    def model():
        return make(lambda: residual_net(32, 14))

    data, plain, refused = loader(3, (1536, 8)), model(), model()
    simulated.memory.reset(capacity=5 * MIB)
    with pytest.raises(
        BudgetError, match=r"MiB over\. sim:\d would need .*ActivationCheckpointing\(budget=0\."
    ) as error:
        fit(refused, PlacementStrategy(devices=devices[:2]), data)
    assert not refused.losses
    share = error.value.least_share
    del error
    placed, callback = model(), ActivationCheckpointing(budget=share)
    fit(plain, data=data)
    fit(placed, PlacementStrategy(devices=devices[:2]), data, callbacks=[callback])
    assert_same_training(placed, plain)
    assert callback.plan.recompute and len(set(placed.weight_devices.values())) == 2


def test_weights_that_fit_nowhere_are_traced_on_the_host_and_refused(devices, simulated):
    simulated.memory.reset(capacity=MIB)
    with pytest.raises(BudgetError, match="No checkpoint budget would fit"):
        fit(make(wide_net), PlacementStrategy(devices=devices[:2]))
    assert max(simulated.memory.peak.values()) < MIB / 2


def test_without_training_the_weights_alone_decide(devices, simulated):
    simulated.memory.reset(capacity=3 * MIB // 2)
    model = make(wide_net).watch_outputs()
    found = trainer_for(PlacementStrategy(devices=devices)).predict(model, loader(1))
    assert len(set(model.output_devices.values())) > 1
    assert torch.equal(found[0], trainer_for().predict(model, loader(1))[0])
    with pytest.raises(BudgetError, match=r"take 2\.0 MiB, and do not fit"):
        trainer_for(PlacementStrategy(devices=devices[:1])).predict(model, loader(1))


def test_tracing_leaves_no_sign_under_manual_optimization(devices):
    class Manual(Task):
        def __init__(self, net):
            super().__init__(net)
            self.automatic_optimization, self.calls = False, 0

        def training_step(self, batch):
            self.calls += 1
            self.zero_grad()
            self.manual_backward(super().training_step(batch, 0) * self.calls)
            self.optimizers().step()

    plain, placed = make(task=Manual), make(task=Manual)
    fit(plain)
    assert fit(placed, PlacementStrategy(devices=devices[:2])).global_step == placed.calls == 4
    assert_same_training(placed, plain)


def test_a_nets_real_steps_run_on_the_mapped_devices(devices, simulated):
    problem = nets.problem(nets.BRANCHY, batch_size=4)
    options = BenchmarkOptions(batches=2, device_map=["cpu", *devices[:2]])
    benchmark = NetBenchmark(problem, problem.net, options, "test")
    placement = dict.fromkeys(problem.genes, 1) | {"stem": [1, 2], "mix/right": 0}
    ms, overflow = benchmark.measure(placement)
    assert ms > 0 and overflow == 0
    assert {("sim:0", "sim:1"), ("sim:1", "cpu")} <= {copy[:2] for copy in simulated.copies}
    simulated.memory.reset(capacity=1000)
    assert benchmark.measure(placement)[1] == OUT_OF_MEMORY_BYTES
