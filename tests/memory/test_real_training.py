"""What real models do, each bit-identical to plain training and within the budget."""

import copy
import random
from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from perfkit import ActivationCheckpointing
from tests.support.budgets import (
    ROWS,
    WIDTH,
    Fused,
    Task,
    assert_exact_within,
    assert_same_training,
    block,
    rows,
    stack,
    train,
    unmeasured,
)

pytestmark = pytest.mark.slow


def test_batch_norm_and_dropout():
    planned, _ = assert_exact_within(0.4, batches=rows(6))
    assert planned.task.model[0][1].num_batches_tracked == 6


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    assert_exact_within(0.6, precision=precision)


def test_float16_with_a_gradient_scaler():
    def trained(*callback):  # `precision="16-mixed"` would become bfloat16 on a CPU.
        precision = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
        return train(Task, rows(), *callback, plugins=precision)

    plain, planned = trained(), trained(ActivationCheckpointing(0.6))
    assert_same_training(planned, plain)
    assert not torch.equal(*(state["model.0.0.weight"] for state in plain.states[-2:]))
    assert max(planned.activations[1:]) <= 0.6 * max(plain.activations)


def test_gradient_accumulation_and_clipping():
    assert_exact_within(0.5, batches=rows(7), accumulate_grad_batches=3, gradient_clip_val=0.1)


class Wrapped(nn.Module):
    """A block with something unusual around it."""

    def __init__(self):
        super().__init__()
        self.block = block()


class Lora(Wrapped):
    def __init__(self):
        super().__init__()
        self.block.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, x):
        return self.block(x + self.up(self.down(x)))


class CalledTwice(Wrapped):
    def forward(self, x):
        return self.block(self.block(x))


class CountsInPlace(Wrapped):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))

    def forward(self, x):
        x = self.block(x + self.level)
        self.level.add_(x.detach().mean(0))
        return x


class CountsThroughData(CountsInPlace):
    def forward(self, x):
        x = self.block(x + self.level)
        self.level.data.mul_(0.5).add_(x.data.mean(0))
        return x


class CreatesItsCounter(Wrapped):
    def forward(self, x):
        if not hasattr(self, "calls"):
            self.register_buffer("calls", torch.zeros(()))
        x = self.block(x - self.calls)
        self.calls += 1
        return x


class LargeQueue(Wrapped):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(ROWS, WIDTH))

    def forward(self, x):
        x = self.block(x + self.queue)
        self.queue.copy_(x.detach())
        return x


class Indexes(Wrapped):
    def forward(self, x):
        order = x[:, 0].argsort()
        return self.block(x[order] + x.gather(1, x.argmax(1, keepdim=True)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(-1, 1) ** 3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].clamp(-1, 1) ** 2 * gradient


class CustomFunction(Wrapped):
    def forward(self, x):
        return self.block(Cube.apply(x))


class OwnGenerator(Wrapped):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator)
        return self.block(x * noise * torch.empty_like(x).bernoulli_(0.8, generator=self.generator))


class Checkpointed(Wrapped):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = block(), reentrant

    def forward(self, x):
        return checkpoint(self.inner, self.block(x), use_reentrant=self.reentrant)


class Recurrent(Wrapped):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRUCell(WIDTH, WIDTH)

    def forward(self, x):
        return self.block(self.block(self.gru(x, x)))


def normalised(kind):
    made = block()
    kind(made[0])
    return made


BLOCKS = {
    "lora": Lora,
    "called twice": CalledTwice,
    "buffer written in place": CountsInPlace,
    "buffer written through .data": CountsThroughData,
    "buffer made on the first call": CreatesItsCounter,
    "large buffer overwritten": LargeQueue,
    "integer indices": Indexes,
    "custom function": CustomFunction,
    "explicit generator": OwnGenerator,
    "torch checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant torch checkpoint": lambda: Checkpointed(reentrant=True),
    "recurrent cell": Recurrent,
    "spectral norm": lambda: normalised(parametrizations.spectral_norm),
    "hook-based spectral norm": lambda: normalised(nn.utils.spectral_norm),
    "weight norm": lambda: normalised(parametrizations.weight_norm),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    assert_exact_within(0.65, lambda: Fused(stack(BLOCKS[name], depth=6)))


def test_tied_weights_and_an_auxiliary_loss():
    def make():
        model = stack()
        model[5][0].weight = model[1][0].weight
        return Task(model, lambda m, x: m[4:](middle := m[:4](x)).square().mean() + middle.abs().mean())

    assert_exact_within(0.5, make)


def test_layers_frozen_and_thawed_during_training():
    class Thaw(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx in (0, 4, 8):
                module.model[:6].requires_grad_(batch_idx == 4)

    def make():
        return Task(stack(depth=12))

    plain = train(make, rows(12), extra=[Thaw()])
    planned = train(make, rows(12), ActivationCheckpointing(0.5), extra=[Thaw()])
    assert_same_training(planned, plain)
    for step in (1, 2, 3, 5, 6, 7, 9, 10, 11):
        assert planned.activations[step] <= 0.5 * plain.activations[step]
    assert planned.activations[4] <= 0.5 * plain.activations[4]


class Distilling(Task):
    def __init__(self, when):
        super().__init__()
        self.teacher, self.when = copy.deepcopy(self.model).requires_grad_(False), when

    def follow(self, when):
        if when == self.when:
            teacher, student = ([p.data for p in m.parameters()] for m in (self.teacher, self.model))
            torch._foreach_lerp_(teacher, student, 0.3)

    def training_step(self, batch, batch_idx):
        self.follow("before the loss")
        loss = (self.model(batch) * self.teacher(batch).tanh()).mean()
        self.follow("after the loss")
        return loss

    def on_before_zero_grad(self, optimizer):
        self.follow("in a hook")


@pytest.mark.parametrize("when", ["before the loss", "after the loss", "in a hook"])
def test_teacher_follows_student(when):
    assert_exact_within(0.5, lambda: Distilling(when))


class TwoBackwardPasses(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.model(batch).square().mean())
        output = self.model(batch.flip(0))
        self.manual_backward(output[:, 0].mean())
        self.optimizers().step()


def test_two_backward_passes():
    assert_exact_within(0.5, TwoBackwardPasses)


def test_retained_graph():
    def loss(model, batch):
        middle = model[:6](batch)
        output = model[6:](middle)
        (size,) = torch.autograd.grad(output.abs().mean(), middle, retain_graph=True)
        return output.square().mean() * size.norm()

    assert_exact_within(0.7, lambda: Task(loss=loss))


def test_gradient_penalty_with_create_graph():
    def loss(model, batch):
        middle = model[:10](batch)
        (slope,) = torch.autograd.grad(model[10:](middle).sum(), middle, create_graph=True)
        return slope.square().mean() + middle.square().mean()

    assert_exact_within(0.7, lambda: Task(stack(depth=12), loss))


class Gan(pl.LightningModule):
    def __init__(self, closures):
        super().__init__()
        self.automatic_optimization, self.closures = False, closures
        self.generator, self.critic = stack(depth=6), stack(depth=4)

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn_like(batch))
        self.update(for_critic, lambda: self.critic(fake.detach()).mean() - self.critic(batch).mean())
        self.update(for_generator, lambda: -self.critic(fake).mean())

    def update(self, optimizer, loss):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss())

        if self.closures:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("closures", [False, True])
def test_gan(closures):
    assert_exact_within(0.5, lambda: Gan(closures))


def test_lbfgs_calls_the_step_several_times():
    class Searching(Task):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, lr=0.1)

    plain, planned = (
        unmeasured(Searching, rows(3)),
        unmeasured(Searching, rows(3), ActivationCheckpointing(0.5)),
    )
    assert_same_training(planned, plain)
    assert planned.callback.plan.share <= 0.5


def test_steps_that_return_no_loss():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (0, 3) else loss

    plain, planned = train(Skipping, rows(6)), train(Skipping, rows(6), ActivationCheckpointing(0.5))
    assert_same_training(planned, plain)
    assert planned.activations[-1] <= 0.5 * plain.activations[-1]


def test_short_last_batch():
    planned, _ = assert_exact_within(0.4, batches=rows(size=[ROWS, ROWS, ROWS, 100]), max_epochs=2)
    assert len(planned.plans) == 1


def test_layers_skipped_at_random():
    def make():
        dice = random.Random(3)

        def loss(model, x):
            for layer in model:
                x = x + layer(x) if dice.random() < 0.7 else x
            return x.square().mean()

        return Fused(stack(depth=14), loss)

    plain, planned = train(make, rows(30)), train(make, rows(30), ActivationCheckpointing(0.5))
    assert_same_training(planned, plain)
    assert max(planned.activations[10:]) <= 0.5 * max(plain.activations)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
    return Fused(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def sequences(lengths):
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(8, length, WIDTH, generator=generator) for length in lengths]


@dataclass
class GraphBatch:
    nodes: torch.Tensor
    edges: torch.Tensor


def graphs(count):
    generator, dice = torch.Generator().manual_seed(2), random.Random(2)
    sizes = [(dice.randint(100, 300), dice.randint(150, 750)) for _ in range(count)]
    return [
        GraphBatch(torch.randn(n, WIDTH, generator=generator), torch.randint(n, (2, e), generator=generator))
        for n, e in sizes
    ]


def message_passing():
    def loss(model, graph):
        x, (senders, receivers) = graph.nodes, graph.edges
        for layer in model:
            x = x.index_add(
                0, receivers, layer(x.index_select(0, senders) * x.index_select(0, receivers))
            ).tanh()
        return x.square().mean()

    return Fused(stack(depth=4), loss)


RAGGED = {
    "random lengths": (encoder, lambda: sequences(random.Random(0).choices(range(24, 97), k=24))),
    "growing lengths": (encoder, lambda: sequences(24 + step * 14 // 5 for step in range(24))),
    "graphs": (message_passing, lambda: graphs(24)),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_batches_hold_the_budget_with_three_plans(name):
    make, batches = RAGGED[name][0], RAGGED[name][1]()
    plain = train(make, batches)
    shared = train(make, batches, ActivationCheckpointing(0.5))
    for step in range(1, len(batches)):
        assert shared.activations[step] <= 0.5 * max(plain.activations[: step + 1]), step
    limit = max(plain.peaks) - max(plain.activations) // 2
    capped = train(make, batches, ActivationCheckpointing(max_memory=limit))
    assert max(capped.peaks) <= limit
    for planned in (shared, capped):
        assert_same_training(planned, plain)
        assert len(planned.plans) <= 3
