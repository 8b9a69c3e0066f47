"""Micro-batches on one device give the weights, logs, state and random state of plain training."""

import contextlib
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import Callback
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfkit.core.trees import tensors_in
from perfkit.measure.memory import MemoryMeter
from perfkit.microbatch.one_device import MicrobatchRunner
from perfkit.microbatch.rules import NotExact
from perfkit.patches import Patches
from perfkit.recompute.checked import ReplayChecks
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tracer import TracingTape
from tests.microbatch import steps
from tests.microbatch.steps import WIDTH, Tokens
from tests.pipeline import models
from tests.pipeline.support import Launch, assert_close, fit, make

pytestmark = pytest.mark.slow


class Divided(Callback):
    """Drives the runner as a planner would, and trains plainly once micro-batches cannot be exact."""

    def __init__(self, count=4):
        self.count, self.runner, self.reason, self.patches = count, None, None, Patches()

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.pieces, self.first_passes = [], []
        if self.runner is None:
            self.runner = MicrobatchRunner(trainer)
            self.findings = self.runner.analyse(lambda piece: model.training_step(piece, batch_idx), batch)
            self.reason = self.findings.reason
        self.patches.wrap(model, "training_step", self.step)

    def step(self, step, batch, batch_idx):
        if self.reason is None:
            try:
                return self.runner.run(lambda piece: step(piece, batch_idx), batch, self.count, self.around)
            except NotExact as error:
                self.reason = error.reason
        return step(batch, batch_idx)

    def around(self, piece, with_backward=True):
        (self.pieces if with_backward else self.first_passes).append(len(tensors_in(piece)[0]))
        return contextlib.nullcontext()

    def on_train_batch_end(self, *_):
        self.patches.undo()


def trained(kind, *callbacks, **options):
    result = fit(*make(kind), callbacks=callbacks, **{"max_epochs": 1, **options})
    result.random_state = torch.get_rng_state()
    return result


def assert_as_plain(kind, divided=None, tolerance=1e-9, **options):
    divided = divided or Divided()
    found, expected = trained(kind, divided, **options), trained(kind, **options)
    assert_close(found.weights, expected.weights, tolerance)
    assert_close(found.gradients, expected.gradients, tolerance)
    torch.testing.assert_close(found.metrics, expected.metrics, check_dtype=False)
    assert torch.equal(found.random_state, expected.random_state)
    return divided


@pytest.mark.parametrize("kind", steps.EXACT, ids=lambda kind: kind.__name__)
def test_four_microbatches_give_the_whole_batchs_result(kind):
    is_late = kind in (steps.LateTerm, steps.LateCoupling)
    divided = assert_as_plain(kind, max_epochs=1 + is_late, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert divided.reason is None and not divided.findings.draws
    assert divided.pieces == [2] * 4 and divided.first_passes == [2] * 4 * kind.is_joined
    assert divided.runner.findings.is_joined == kind.is_joined


@pytest.mark.parametrize("kind", steps.INSIDE, ids=lambda kind: kind.__name__)
def test_samples_that_meet_inside_the_model_are_a_reason(kind):
    assert kind.cause in assert_as_plain(kind, max_epochs=1 + (kind is steps.ThawsBatchNorm)).reason


class Forecaster(Tokens):
    def build(self):
        self.lstm, self.head = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), nn.Linear(WIDTH, 1)

    def loss(self, batch, batch_idx):
        return F.mse_loss(self.head(self.lstm(batch[0])[1][0][-1]), batch[0][:, 0, :1])


class Checkpointed(Tokens):
    def forward(self, x):
        hidden = checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=True)
        return self.head(checkpoint(self.blocks[2:], hidden, use_reentrant=False))


class SavesItsState(Tokens):
    def build(self):
        super().build()
        self.register_buffer("gain", torch.ones(WIDTH))

    def forward(self, x):
        return self.head(self.blocks(x) * self.gain.mul_(1.1))


class Positions(nn.Embedding):
    def forward(self, x):
        return super().forward(torch.arange(x.size(1)))


class GetsTheBatchForItsShape(Tokens):
    def build(self):
        super().build()
        self.positions = Positions(64, WIDTH)

    def forward(self, x):
        return self.head(self.blocks(x + self.positions(x)))


class SkipsABatch(Tokens):
    def loss(self, batch, batch_idx):
        loss = super().loss(batch, batch_idx)
        return None if batch_idx == 1 else loss


@pytest.mark.parametrize(
    "kind",
    [
        Forecaster,
        Checkpointed,
        SavesItsState,
        GetsTheBatchForItsShape,
        SkipsABatch,
        models.UNet,
        models.Llama,
    ],
)
def test_other_models(kind):
    divided = assert_as_plain(
        kind, Divided(2), 1e-5 if kind is models.Llama else 1e-9
    )  # Its norms are in float32.
    assert divided.reason is None and divided.pieces == [kind.batch_size // 2] * 2


def variant(base=Tokens, **members):
    return type("Variant", (base,), members)


def untouched(self, batch, dataloader_idx):
    return batch


@pytest.mark.parametrize(
    ("batch_size", "samples", "pieces"),
    [(8, 11, [1, 1, 1]), (8, 9, [1]), (2, 4, [1, 1]), (7, 14, [2, 2, 2, 1])],
)
def test_small_and_uneven_batches(batch_size, samples, pieces):
    kind = variant(steps.Logs, batch_size=batch_size, samples=samples, on_before_batch_transfer=untouched)
    divided = assert_as_plain(kind)
    assert divided.reason is None and divided.pieces == pieces and divided.findings.rows == batch_size


def test_a_step_that_squeezes_gets_two_rows_at_least():
    divided = assert_as_plain(
        variant(forward=lambda self, x: self.head(self.blocks(x).squeeze())), Divided(8)
    )
    assert divided.findings.least_rows == 2 and divided.pieces == [2] * 4


# Reasons.


def gradient_penalty(self, logits, y):
    loss = logits.square().mean()
    return loss + torch.autograd.grad(loss, self.head.weight, create_graph=True)[0].square().sum()


def registers_a_hook(self, logits, y):
    self.head.weight.register_hook(lambda gradient: gradient * 0.5)
    return logits.square().mean()


def reads_a_gradient(self, logits, y):
    self.log("last", 0.0 if self.head.bias.grad is None else self.head.bias.grad.norm())
    return logits.square().mean()


def by_hand(self, batch, batch_idx):
    self.manual_backward(self.loss(batch, batch_idx))
    self.optimizers().step()


def hooks_a_node(self):
    self.node = torch.autograd.graph.get_gradient_edge(self.head.weight).node
    self.node.register_prehook(lambda gradients: (gradients[0].clamp(max=0.01),))


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


def hooked_by(hook):
    def forward(self, x):
        hidden = self.blocks(x)
        if hidden.requires_grad:
            hidden.register_hook(partial(hook, self))
        return self.head(hidden)

    return variant(forward=forward)


def test_a_hook_that_treats_each_sample_alone_is_exact():
    assert assert_as_plain(hooked_by(lambda self, gradient: -gradient.clamp(-0.01, 0.01))).reason is None


REASONS = {
    "needs the whole batch's gradient": hooked_by(lambda self, gradient: gradient / gradient.norm()),
    "writes the step's state": hooked_by(lambda self, gradient: setattr(self, "seen", gradient.clone())),
    "TorchScript": variant(
        on_train_start=lambda self: vars(self).update(
            mean=torch.jit.trace(lambda x: x.mean(), torch.ones(2))
        ),
        score=lambda self, logits, y: self.mean(logits),
    ),
    "backward pass of its own": steps.scored_by(gradient_penalty),
    "registers a hook": steps.scored_by(registers_a_hook),
    "a weight's gradient": steps.scored_by(reads_a_gradient),
    "manual optimization": variant(automatic_optimization=False, training_step=by_hand),
    "AccumulateGrad": variant(on_train_start=hooks_a_node),
    "overrides backward": variant(backward=lambda self, loss: (2 * loss).backward()),
    "writes its own weights": variant(block=lambda self: Shrinking(WIDTH, WIDTH)),
    "cannot plainly be sliced": variant(
        on_before_batch_transfer=lambda self, batch, _: [*batch, torch.ones(3)]
    ),
    "only one row": variant(batch_size=1, samples=2, on_before_batch_transfer=untouched),
}


@pytest.mark.parametrize("words", REASONS)
def test_analysis_gives_a_reason_and_changes_nothing(words):
    assert words in assert_as_plain(REASONS[words], tolerance=0).findings.reason


def test_compiled_code_is_a_reason():
    kind = variant(on_train_start=lambda self: self.head.compile(backend="eager"))
    trained(kind, divided := Divided(), max_steps=1)
    assert "compiled" in divided.reason


class LateCentring(steps.Counts):
    def forward(self, x):
        hidden = self.blocks(x)
        return self.head(hidden - hidden.mean(0) if self.global_step else hidden)


class CarriesItsState(Forecaster):
    state = None

    def loss(self, batch, batch_idx):
        hidden, state = self.lstm(batch[0], self.state)
        self.state = [part.detach() for part in state]
        return self.head(hidden).square().mean()


class CarriesItsStateIfItFits(CarriesItsState):
    def loss(self, batch, batch_idx):
        if self.state is not None and self.state[0].size(1) != len(batch[0]):
            self.state = None
        return super().loss(batch, batch_idx)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (LateCentring, "depends on the whole batch"),
        (CarriesItsState, "fails on a part"),
        (CarriesItsStateIfItFits, "depends on the whole batch"),
    ],
)
def test_a_batch_that_stops_being_exact_is_undone(kind, words):
    divided = assert_as_plain(kind)
    assert divided.findings.reason is None and words in divided.reason


class FailsOnce(Divided):
    """Each batch runs out of memory as its last backward pass ends, and runs again."""

    def step(self, step, batch, batch_idx):
        self.fails = True
        with pytest.raises(torch.OutOfMemoryError):
            super().step(step, batch, batch_idx)
        self.fails = False
        return super().step(step, batch, batch_idx)

    @contextlib.contextmanager
    def around(self, piece, with_backward=True):
        with super().around(piece, with_backward):
            yield
        if self.fails and len(self.pieces) == self.count:
            raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "kind", [steps.Counts, steps.WritesState, steps.Logs, steps.Teacher, steps.SecondBatch]
)
def test_a_batch_that_runs_out_of_memory_can_run_again(kind):
    assert assert_as_plain(kind, FailsOnce(), accumulate_grad_batches=2).pieces == [2] * 8


# Gradients.


class Hooked(Tokens):
    def on_train_start(self):
        self.calls = []
        self.head.weight.register_hook(lambda gradient: gradient / gradient.norm())
        self.head.bias.register_post_accumulate_grad_hook(lambda bias: self.calls.append(bias.grad.norm()))

    def on_before_backward(self, loss):
        loss.mul_(3)

    def on_before_zero_grad(self, optimizer):
        self.log("old", 0.0 if self.head.bias.grad is None else self.head.bias.grad.norm())

    def on_after_backward(self):
        self.log_dict({"calls": float(len(self.calls)), "seen": self.calls[-1]})


def test_hooks_see_the_whole_gradient_once():
    assert assert_as_plain(Hooked, accumulate_grad_batches=2).reason is None


class SameMemory(Divided):
    @contextlib.contextmanager
    def around(self, piece, with_backward=True):
        yield
        self.made = [weight.grad.data_ptr() for weight in self.model.parameters()]

    def on_train_start(self, trainer, model):
        self.model = model

    def on_after_backward(self, trainer, model):
        self.handed = [weight.grad.data_ptr() for weight in model.parameters()]


def test_gradients_are_handed_over_without_a_copy():
    trained(Tokens, divided := SameMemory())
    assert divided.handed == divided.made


def single(kind, **members):
    def to_float(self, batch, dataloader_idx):
        return [batch[0].float(), batch[1]]

    return variant(kind, on_after_batch_transfer=to_float, **members)


@pytest.mark.parametrize("kind", [steps.SeveralTerms, steps.Contrastive])
def test_bf16_mixed(kind):
    divided = assert_as_plain(single(kind), tolerance=5e-2, precision="bf16-mixed")
    assert divided.reason is None and divided.findings.is_joined == kind.is_joined


@pytest.mark.parametrize(("factor", "scale"), [(1e-6, 2.0**24), (1.0, 2.0**30)], ids=["tiny", "overflows"])
def test_a_gradient_scaler_scales_and_skips_as_in_plain_training(factor, scale):
    kind = single(Tokens, score=lambda self, logits, y: Tokens.score(self, logits, y) * factor)
    scalers, divided = [torch.amp.GradScaler("cpu", scale) for _ in range(2)], Divided()
    found, expected = (
        trained(
            kind, *callbacks, precision=None, plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=2
        )
        for scaler, callbacks in zip(scalers, ([divided], []), strict=True)
    )
    assert divided.reason is None and scalers[0].get_scale() == scalers[1].get_scale()
    assert (scalers[0].get_scale() < scale) == (factor == 1)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-7)
    if factor < 1:  # Without the scale they would be zero in fp16.
        assert_close(found.gradients, expected.gradients, 1e-2)


# Dropout.


class Dropping(nn.Linear):
    def forward(self, x):
        mask = F.dropout(torch.ones_like(x))
        MASKS.append(mask.flatten().tolist())
        return super().forward(x * mask)


MASKS = []


def test_every_microbatch_has_masks_of_its_own_which_a_second_pass_draws_again():
    def build(self):
        steps.Contrastive.build(self)
        self.blocks[0] = Dropping(WIDTH, WIDTH)

    trained(variant(steps.Contrastive, build=build), divided := Divided(), max_steps=2)
    assert divided.findings.draws and divided.findings.is_joined and divided.reason is None
    masks = list(map(tuple, MASKS[-16:]))
    assert masks[:4] == masks[4:8] and masks[8:12] == masks[12:] and len(set(masks)) == 8


def test_dropout_that_begins_later_is_not_exact():
    def switch(self, batch, batch_idx):
        self.blocks.train(batch_idx > 0)

    block = lambda self: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout())  # noqa: E731
    kind = variant(block=block, on_train_start=lambda self: self.blocks.eval(), on_train_batch_start=switch)
    assert "begun to draw" in assert_as_plain(kind).reason


# Memory.


class Peak(Callback):
    """Of the last batch, and of the analysis. The collector is off, so a cycle would count."""

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        gc.disable()
        self.meter, self.peaks = MemoryMeter(model, trainer.optimizers, batch), getattr(self, "peaks", [])
        assert self.meter.start()

    def on_train_batch_end(self, *_):
        self.peaks.append(self.meter.stop().peak_bytes["cpu"])
        gc.enable()


@pytest.mark.parametrize("is_joined", [False, True])
def test_the_peak_falls_from_the_analysis_on(is_joined):
    class Deep(Tokens):
        samples = 16

        def block(self):
            return nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

        def loss(self, batch, batch_idx):
            pooled = self(batch[0].repeat(1, 100, 1)).mean(1)
            return (pooled @ pooled.T if is_joined else pooled).square().mean()

    trained(Deep, whole := Peak())
    trained(Deep, parts := Peak(), divided := Divided())
    assert divided.findings.is_joined == is_joined and 0 < divided.findings.tail_bytes < 0.1 * whole.peaks[0]
    assert max(parts.peaks) < 0.33 * min(whole.peaks)


class Recomputed(Divided):
    """Each micro-batch runs under a tape that drops all that it can, and under a meter."""

    def on_train_start(self, trainer, model):
        self.model, self.checks = model, ReplayChecks()

    def around(self, piece, with_backward=True):
        meter = MemoryMeter(self.model, [], piece)
        policy = FirstStepPolicy(0, 0.0)
        tape = TracingTape(self.model, piece, meter, self.checks, policy) if with_backward else None
        return RecordedStep(tape, meter)


@pytest.mark.parametrize("kind", [steps.SeveralTerms, steps.WritesState, steps.Noise, SavesItsState])
def test_under_a_recompute_tape(kind):
    assert assert_as_plain(kind, Recomputed(2), max_steps=2).reason is None


# DDP.

launch = Launch(2)


class Unused(steps.Logs):
    """One rank alone uses the last block, and none the one before."""

    def forward(self, x):
        return self.head(self.blocks[3](self.blocks[0](x)) if self.global_rank else self.blocks[:2](x))


class LateCollective(Tokens):
    def score(self, logits, y):
        count = (y >= 0).sum()
        if self.global_step:
            dist.all_reduce(count)
        return self.each(logits, y).sum() / count


def under_ddp(kind, **settings):
    results, divided = [], Divided(2 + dist.get_rank() if dist.is_initialized() else 2)
    for callbacks in ([divided], []):
        options = {"strategy": DDPStrategy(**settings), "gradient_clip_val": 0.1}
        accumulated = 1 if settings.get("static_graph") else 2
        results.append(
            trained(kind, *callbacks, accumulate_grad_batches=accumulated, max_epochs=2, **options)
        )
    return *results, divided.reason, divided.pieces


UNDER_DDP = {
    "linear": (steps.SeveralTerms, {}, None),
    "joined": (steps.Contrastive, {"gradient_as_bucket_view": True}, None),
    "unused": (Unused, {"find_unused_parameters": True}, None),
    "collective": (LateCollective, {}, "collective"),
    "static": (Tokens, {"static_graph": True}, "static_graph"),
}
for name, (kind, settings, _) in UNDER_DDP.items():
    launch.add(name, under_ddp, kind, **settings)


@pytest.mark.parametrize("name", UNDER_DDP)
def test_under_ddp(name):
    words = UNDER_DDP[name][2]
    for found, expected, reason, pieces in launch[name]:
        assert_close(found.weights, expected.weights)
        assert_close(found.gradients, expected.gradients)
        assert words in reason if words else reason is None and len(pieces) > 1
