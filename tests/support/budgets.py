"""Trains a task twice from one seed, and shows both halves of a plan's promise: equal bits, less memory."""

import warnings
import zlib
from dataclasses import dataclass, field
from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn

from perfkit import ActivationCheckpointing
from perfkit.measure.memory import MemoryMeter

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
WIDTH, ROWS = 32, 1024


def block(width=WIDTH):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1))


class Block(nn.Sequential):
    def forward(self, x):  # Before torch 2.13, `Module.compile` passes over torch's own modules.
        return super().forward(x)


def stack(make=block, depth=8):
    return nn.Sequential(*(make() for _ in range(depth)))


def rows(steps=4, size=ROWS):
    generator = torch.Generator().manual_seed(1)
    sizes = [size] * steps if isinstance(size, int) else size
    return [torch.randn(count, WIDTH, generator=generator) for count in sizes]


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=_same)


def _same(batch):
    return batch


def mean_square(model, batch):
    return model(batch).float().square().mean()


class Task(pl.LightningModule):
    def __init__(self, model=None, loss=mean_square):
        super().__init__()
        self.model, self.loss = stack() if model is None else model, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class Fused(Task):
    def configure_optimizers(self):  # Its few allocations keep the metering of many steps short.
        return torch.optim.AdamW(self.parameters(), lr=1e-2, fused=True)


@dataclass(eq=False)
class Run(pl.Callback):
    """Each step's gradients, state, random state and memory."""

    measure: bool = True
    states: list = field(default_factory=list)
    activations: list = field(default_factory=list)
    peaks: list = field(default_factory=list)
    plans: list = field(default_factory=list)
    callback: ActivationCheckpointing | None = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.meter = MemoryMeter(module, trainer.optimizers, batch)
        if self.measure:
            assert self.meter.start()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if module.automatic_optimization:
            self.meter.begin_optimizer()

    def on_exception(self, trainer, module, exception):
        self.meter.stop_for_trace()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        reading = self.meter.stop_for_trace().reading()
        self.activations.append(max(reading.activation_bytes.values(), default=0))
        self.peaks.append(max(reading.peak_bytes.values(), default=0))
        state = {**module.state_dict(), "random state": torch.get_rng_state()}
        state |= {f"{name}.grad": p.grad for name, p in module.named_parameters() if p.grad is not None}
        if isinstance(outputs, dict) and "loss" in outputs:
            state["loss"] = outputs["loss"]
        self.states.append({name: _remembered(value) for name, value in state.items()})
        if self.callback is not None and not any(self.callback.plan is plan for plan in self.plans):
            self.plans.append(self.callback.plan)


def _remembered(tensor):
    """A copy or, since copies of a pretrained model for each step would take gigabytes, a digest."""
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
    if tensor.numel() < 2**18 or tensor.layout is not torch.strided:
        return tensor.clone()
    return torch.tensor([zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy())])


def train(make_task, batches, callback=None, *, measure=True, ckpt_path=None, extra=(), **options):
    torch.manual_seed(0)
    run = Run(measure, callback=callback)
    run.task = make_task()
    options = {**QUIET, "accelerator": "cpu", "max_epochs": 1, **options}
    run.trainer = pl.Trainer(callbacks=[run, *extra, *([callback] if callback else [])], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        run.trainer.fit(run.task, loader(batches), ckpt_path=ckpt_path)
    return run


unmeasured = partial(train, measure=False)  # The meter takes longer than the step.


def assert_same_training(planned, plain):
    assert len(planned.states) == len(plain.states) > 0
    for step, (ours, theirs) in enumerate(zip(planned.states, plain.states, strict=True)):
        assert list(ours) == list(theirs)
        different = [name for name in ours if not torch.equal(ours[name], theirs[name])]
        assert not different, f"step {step}: {different}"


def assert_exact_within(budget, make_task=Fused, batches=None, **options):
    """From the second step on, the measured peak is within the budget's share of plain training's."""
    batches = rows() if batches is None else batches
    plain = train(make_task, batches, **options)
    planned = train(make_task, batches, ActivationCheckpointing(budget), **options)
    assert_same_training(planned, plain)
    assert planned.callback.plan.recompute
    assert max(planned.activations[1:]) <= budget * max(plain.activations)
    return planned, plain
