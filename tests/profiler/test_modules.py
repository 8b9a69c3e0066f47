"""Each module's time and kept bytes, and the step's operations."""

import cProfile
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from perfkit import ActivationCheckpointing, PerfkitError, StepProfiler
from perfkit.measure import step_clock
from perfkit.profiler.flops import BatchShape, FlopModel
from perfkit.profiler.module_profiler import ModuleProfiler
from tests.profiler.test_time import QueuedDevice
from tests.support.budgets import Block
from tests.support.profiling import fit, make_trainer, profile_of, same_weights, topics


class Trained(pl.LightningModule):
    def __init__(self, make, run=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.run = make(), run or (lambda net, x: net(x))

    def training_step(self, batch, batch_idx):
        return self.run(self.net, batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(*shapes):
    generator = torch.Generator().manual_seed(0)
    return DataLoader([torch.randn(shape, generator=generator) for shape in shapes], batch_size=None)


def by_name(profile):
    return {cost.name: cost for cost in profile.modules}


def flops_logged(logger):
    ms = dict(logger.points["time/step_ms"])
    return {step: round(tflops * ms[step] * 1e9) for step, tflops in logger.points["throughput/tflops"]}


class Takes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spend, ms):
        ctx.spend, ctx.ms = spend, ms
        spend(ms)
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.saved_tensors
        ctx.spend(3 * ctx.ms)
        return gradient * 2, None, None


class Slow(nn.Module):
    """Its own work takes `ms` forward and three times that backward, half before its children."""

    def __init__(self, spend, ms, *children):
        super().__init__()
        self.spend, self.ms, self.inner = spend, ms / 2, nn.Sequential(*children)
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return Takes.apply(self.inner(Takes.apply(x * self.weight, self.spend, self.ms)), self.spend, self.ms)


def times(profile):
    return {
        cost.name: tuple(round(ms, 6) for ms in (cost.forward_ms, cost.backward_ms, cost.recompute_ms))
        for cost in profile.modules
        if cost.ms > 1e-6
    }


@pytest.mark.parametrize("manual", [False, True])
def test_each_module_gets_its_own_time_and_the_loss_belongs_to_none(clock, manual):
    class Model(Trained):
        def training_step(self, batch, batch_idx):
            loss = Takes.apply(self.net(self.net(batch)).mean(), clock.spend, 1)
            if not manual:
                return loss
            self.manual_backward(loss)
            self.optimizers().step()

        def on_before_optimizer_step(self, optimizer):
            self.net(torch.ones(1))  # No part of forward or backward.

    model = Model(lambda: Slow(clock.spend, 10, Slow(clock.spend, 4), Slow(clock.spend, 2)))
    model.automatic_optimization = not manual
    _, profile = profile_of(model=model, data=batches(*[(2, 2)] * 8))
    assert times(profile) == {
        "": (1, 3, 0),
        "net": (20, 60, 0),
        "net.inner.0": (8, 24, 0),
        "net.inner.1": (4, 12, 0),
    }
    assert (by_name(profile)["net"].calls, by_name(profile)["net"].kind) == (2, "Slow")
    assert profile.sampled_steps == 3 and profile.summary["summary/steady_batches"] == 2
    assert "net (Slow) takes 61% of forward and backward" in topics(profile)["module"]


def test_queued_work_is_charged_to_the_module_that_queued_it(clock, monkeypatch):
    device = QueuedDevice(clock)
    monkeypatch.setattr(step_clock, "event_recorders", lambda devices: [device.record])
    model = Slow(device.launch, 10, Slow(device.launch, 4))
    profiler = ModuleProfiler(model, [], None)
    profiler.start(count=False)
    profiler.forward(model, torch.ones(1)).backward()
    profiler.stop()
    assert profiler.costs(wait=False) is None and not device.stalls
    costs = {cost.name: (cost.forward_ms, cost.backward_ms) for cost in profiler.costs(wait=True) if cost.ms}
    assert costs == {"": pytest.approx((10, 30)), "inner.0": pytest.approx((4, 12))}


def test_kept_bytes_leave_out_weights_and_the_batch_and_count_a_tensor_once():
    model = Trained(lambda: nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16), nn.GELU()))
    _, profile = profile_of(model=model, data=batches(*[(32, 8)] * 5))
    kept = {cost.name: cost.kept_bytes for cost in profile.modules if cost.kept_bytes and cost.name}
    assert kept == {"net.1": 32 * 64 * 4, "net.3": 32 * 16 * 4}


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_own_checkpoint_shows_as_recompute(clock, reentrant):
    def run(net, x):
        return checkpoint(net[1], net[0](x), use_reentrant=reentrant)

    model = Trained(lambda: nn.Sequential(nn.Linear(8, 8), Slow(clock.spend, 10, nn.Linear(8, 8))), run)
    trainer, profile = profile_of(model=model, data=batches(*[(4, 8)] * 8))
    assert times(profile) == {"net.1": (10, 30, 10)}
    assert profile.summary["summary/recompute_ms"] == pytest.approx(10)
    assert sum(cost.kept_bytes for cost in profile.modules) == 4 * 8 * 4 + 8  # and Lightning's divisor
    assert set(flops_logged(trainer.logger).values()) == {5 * 2 * 4 * 8 * 8}


def deep():
    blocks = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1)) for _ in range(6)]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def test_beside_checkpointing_recompute_is_timed_and_not_counted_and_nothing_changes():
    data = batches(*[(256, 64)] * 9)
    plain_trainer, plain = profile_of(model=Trained(deep), data=data)
    random_state = torch.get_rng_state()
    callback = ActivationCheckpointing(0.4)
    trainer, profile = profile_of(callback, model=Trained(deep), data=data)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert same_weights(trainer.lightning_module, fit(model=Trained(deep), data=data).lightning_module)

    recomputed = {cost.name for cost in profile.modules if cost.recompute_ms}
    assert recomputed and all(
        any(key.startswith(name) for key in callback.plan.recompute) for name in recomputed
    )
    assert "summary/recompute_ms" in profile.summary.keys() - plain.summary.keys()
    kept, plainly_kept = (sum(cost.kept_bytes for cost in each.modules) for each in (profile, plain))
    assert 0 < kept < 0.4 * plainly_kept
    assert plainly_kept == pytest.approx(plain.summary["summary/activation_mib"] * 2**20, rel=0.1)
    expected = {17 * 2 * 256 * 64 * 64}
    assert (
        set(flops_logged(trainer.logger).values())
        == set(flops_logged(plain_trainer.logger).values())
        == expected
    )


def test_the_module_profiler_gives_way_to_a_planner_that_measures_the_same_step(recwarn):
    data = batches(*[(64, 64)] * 3, *[(256, 64)] * 7)  # The larger batch is traced where a count was due.
    fit(alone := ActivationCheckpointing(0.5), model=Trained(deep), data=data)
    _, profile = profile_of(beside := ActivationCheckpointing(0.5), model=Trained(deep), data=data)
    assert beside.plan.plain_activation_bytes == alone.plan.plain_activation_bytes
    assert not [warning for warning in recwarn if "profiler" in str(warning.message).lower()]
    assert profile.modules and sys.getprofile() is None


@pytest.mark.parametrize("whole", [False, True], ids=["a block", "the whole model"])
@pytest.mark.slow
def test_compiled_code_is_one_row_and_is_not_compiled_again(whole):
    def train(*callbacks):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        model = Trained(lambda: nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout())))
        if whole:
            model.training_step = torch.compile(model.training_step, backend=backend)
        else:
            model.net[1] = Block(*model.net[1])
            model.net[1].compile(backend=backend)
        data = batches(*[(4, 8)] * 3, *[(6, 8)] * 5)  # The second size compiles in a sampled step.
        return fit(*callbacks, model=model, data=data), len(graphs)

    (plain, graphs), (trainer, our_graphs) = train(), train(profiler := StepProfiler())
    assert our_graphs == graphs == 2 and same_weights(trainer.lightning_module, plain.lightning_module)
    assert set(by_name(profiler._profile)) == ({""} if whole else {"", "net", "net.0", "net.1"})
    assert flops_logged(trainer.logger)[7] == 5 * 2 * 6 * 8 * 8
    torch.compiler.reset()


def test_a_frozen_transformer_keeps_its_fused_kernel():
    def make():
        teacher = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
        return nn.Sequential(teacher, nn.Linear(16, 1))

    data = batches(*[(2, 5, 16)] * 6)
    trainer, profile = profile_of(model=Trained(make), data=data)
    assert same_weights(trainer.lightning_module, fit(model=Trained(make), data=data).lightning_module)
    assert "net.0" in by_name(profile) and "net.0.linear1" not in by_name(profile)


def test_a_python_profiler_is_left_alone():
    with cProfile.Profile():
        theirs = sys.getprofile()
        _, profile = profile_of()
        assert sys.getprofile() is theirs
    assert profile.summary["summary/batches"] == 10


def attend(net, x):
    heads = net(x).unflatten(-1, (2, -1)).transpose(1, 2)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 3, 2)), (2, 3, 9, 9)),
        (lambda: nn.Sequential(nn.Conv1d(3, 4, 3, dilation=2), nn.Conv1d(4, 4, 2)), (2, 3, 12)),
        (lambda: nn.Sequential(nn.Linear(6, 5).requires_grad_(False), nn.Linear(5, 4)), (2, 3, 6)),
    ],
    ids=["convolutions", "dilated", "frozen"],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_count_is_torchs(make, shape, precision):
    with FlopCounterMode(display=False) as counter:
        make()(torch.randn(shape)).mean().backward()
    logger = fit(StepProfiler(), model=Trained(make), data=batches(*[shape] * 3), precision=precision).logger
    assert flops_logged(logger) == {2: counter.get_total_flops()}


@pytest.mark.parametrize(
    ("make", "run", "expected"),
    [
        (lambda: nn.Linear(8, 8), attend, 2 * 2 * 10 * 8 * 8 + 3 * 4 * 2 * 5 * 5 * 8),
        (lambda: nn.LSTM(8, 4, batch_first=True), lambda net, x: net(x)[0], 3 * 2 * 10 * 16 * 12),
        (lambda: nn.Conv1d(5, 5, 3, groups=5), None, 2 * 2 * 2 * 5 * 6 * 3),
    ],
    ids=["attention", "lstm", "depthwise"],
)
def test_fused_kernels_are_counted(make, run, expected):
    logger = fit(StepProfiler(), model=Trained(make, run), data=batches(*[(2, 5, 8)] * 3)).logger
    assert flops_logged(logger) == {2: expected}


def test_batches_of_many_lengths_get_their_figure_from_a_few_counts():
    lengths = [9, 9, 4, 7, 12, 5, 6, 20, 31, 3, 17, 40]
    data = batches(*[(2, length, 8) for length in lengths], (1, 11, 8))
    trainer, _ = profile_of(model=Trained(lambda: nn.Linear(8, 8), attend), data=data)
    logged = flops_logged(trainer.logger)
    for step, (samples, length) in {9: (2, 3), 11: (2, 40), 12: (1, 11)}.items():
        assert logged[step] == pytest.approx(samples * (256 * length + 96 * length**2), abs=1)


def test_a_formula_that_the_counts_do_not_bear_out_gives_no_figure():
    model = FlopModel()
    model.add(BatchShape(((8, 10),), 8), 800)
    assert model.flops(BatchShape(((3, 10),), 3)) == pytest.approx(300)
    assert model.flops(BatchShape(((8, 20),), 8)) is model.flops(BatchShape(((3, 10),), None)) is None
    for length, flops in ((20, 100), (30, 9000), (40, 200)):
        model.add(BatchShape(((8, length),), 8), flops)
    assert model.flops(BatchShape(((8, 25),), 8)) is None


def test_thawed_layers_are_counted_again():
    class Thaw(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net[0].requires_grad_(trainer.current_epoch == 1)

    model = Trained(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    logged = flops_logged(
        fit(StepProfiler(), Thaw(), model=model, data=batches(*[(1, 8)] * 8), max_epochs=2).logger
    )
    assert (logged[7], logged[15]) == (3 * 128, 5 * 128)


def test_mfu_needs_a_known_or_given_peak():
    assert "summary/mfu" not in profile_of()[1].summary
    trainer, profile = profile_of(profiler=StepProfiler(peak_tflops=0.5))
    tflops = trainer.logger.values("throughput/tflops")
    assert trainer.logger.values("throughput/mfu") == pytest.approx([2 * rate for rate in tflops]) != []
    assert profile.summary["summary/mfu"] == pytest.approx(2 * profile.summary["summary/tflops"])


def test_a_known_gpus_peak_follows_the_precision(monkeypatch):
    from perfkit.trainer.run_params import peak_tflops_of

    names = {0: "NVIDIA A100-SXM4-80GB", 1: "NVIDIA A100-SXM4-80GB", 2: "A card of the future"}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: names[device.index])
    trainer, gpus = make_trainer(precision="bf16-mixed"), [torch.device("cuda", index) for index in names]
    assert peak_tflops_of(trainer, [torch.device("cpu"), *gpus[:2]], None) == 624
    assert peak_tflops_of(trainer, gpus, None) is None and peak_tflops_of(trainer, gpus, 10) == 30


@pytest.mark.parametrize("peak", [0, -1, "312", True, float("nan"), 312e12])
def test_a_peak_that_is_no_tflops_is_refused(peak):
    with pytest.raises(PerfkitError, match="peak_tflops"):
        StepProfiler(peak_tflops=peak)


@pytest.mark.cuda
def test_cuda_modules_and_operations():
    def run(net, x):
        return checkpoint(net[1], net[0](x)[0], use_reentrant=False)

    model = Trained(lambda: nn.Sequential(nn.LSTM(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())), run)
    trainer, profile = profile_of(model=model, data=batches(*[(5, 2, 8)] * 8), accelerator="cuda", devices=1)
    assert by_name(profile)["net.0"].backward_ms > 0 and by_name(profile)["net.1.0"].recompute_ms > 0
    assert flops_logged(trainer.logger)[7] == 3 * 2 * 10 * (16 * 12 + 16)
