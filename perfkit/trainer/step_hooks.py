"""The only code that patches Lightning's step. Features subscribe to its points, in a stated order.

    RUN ─ ADVANCE ┬ FETCH_START, FETCH_END
                  ├ TRANSFER
                  ├ BATCH ─ OPTIMIZER ┬ FORWARD ─ FORWARD_PASS ─ MODULE_STEP ─ MODULE_LOG ─ LOG
                  │                   ├ ZERO_GRAD
                  │                   ├ BACKWARD ─ AUTOGRAD
                  │                   └ BEFORE_UPDATE ─ CLIP_BY_NORM, CLIP_BY_VALUE
                  └ BATCH_END
          VALIDATION ─ EVALUATION_STEP, LOADER_END, EVALUATION_END
          EPOCH_END

Under manual optimization, BACKWARD and OPTIMIZER lie inside FORWARD. Callback hooks would not do: none
surrounds the fetch or the optimizer, and `Tuner.scale_batch_size` runs its trials without callbacks.
"""

from __future__ import annotations

import enum
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from perfkit.patches import Patches
from perfkit.trainer.protocols import StepRunner

Subscriber = Callable[..., Any]  # It gets the rest of the chain, then the call's own arguments.


class Point(enum.Enum):
    """A call of Lightning's that a feature can surround or replace."""

    RUN = enum.auto()  # the whole of fit, validate, test or predict, between setup and teardown
    TRAINING_DATA = enum.auto()  # The loaders are made, perhaps early for `estimated_stepping_batches`.
    ADVANCE = enum.auto()  # one turn of the training loop
    FETCH_START = enum.auto()  # The loop reads these two as an epoch begins.
    FETCH_END = enum.auto()
    TRANSFER = enum.auto()
    BATCH = enum.auto()  # forward, backward and the optimizer
    OPTIMIZER = enum.auto()
    FORWARD = enum.auto()
    FORWARD_PASS = enum.auto()  # one call of `training_step`, of which a pipeline makes several a batch
    MODULE_STEP = (
        enum.auto()
    )  # the module's own `training_step`, inside DDP's forward. Patch it only for a while.
    MODULE_LOG = enum.auto()  # While it is patched, the module cannot be copied or pickled.
    LOG = enum.auto()  # where a training step's `self.log` arrives
    EVALUATION_LOG = enum.auto()
    ZERO_GRAD = enum.auto()
    BACKWARD = enum.auto()
    AUTOGRAD = enum.auto()  # the backward pass itself, between the hooks around it
    BEFORE_UPDATE = enum.auto()  # `on_before_optimizer_step` and clipping
    CLIP_BY_NORM = enum.auto()
    CLIP_BY_VALUE = enum.auto()
    UPDATE = enum.auto()  # each optimizer's own `step`
    BATCH_END = enum.auto()  # the last call before Lightning looks for SIGTERM
    SIGTERM_BROADCAST = enum.auto()  # Only recent releases have it.
    VALIDATION = enum.auto()  # within a fit
    EVALUATION_STEP = enum.auto()  # of validate, test or predict
    LOADER_END = enum.auto()  # of validate or test, where the ranks sync that loader's metrics
    EVALUATION_END = enum.auto()
    EPOCH_END = enum.auto()
    SAVE = enum.auto()


class Order(enum.IntEnum):
    """Who surrounds whom at one point, outermost first. Among equals, the later subscriber is outside."""

    DRY_RUN = enum.auto()  # Nobody else may see a step that is undone.
    TUNER = enum.auto()  # It may run a batch twice.
    PROFILER = enum.auto()  # What the others cost is part of the step.
    MEMORY = enum.auto()
    STRATEGY = enum.auto()


def _targets(trainer: Any, point: Point) -> list[tuple[Any, str]]:
    """Returns the methods behind a point, each with its owner."""
    strategy, precision, loop = trainer.strategy, trainer.precision_plugin, trainer.fit_loop.epoch_loop
    evaluations = loop.val_loop, trainer.validate_loop, trainer.test_loop
    owners, name = {
        Point.RUN: ([trainer], "_run_stage"),
        Point.TRAINING_DATA: ([trainer.fit_loop], "setup_data"),
        Point.ADVANCE: ([loop], "advance"),
        Point.FETCH_START: ([loop], "_on_before_fetch"),
        Point.FETCH_END: ([loop], "_on_after_fetch"),
        Point.TRANSFER: ([strategy], "batch_to_device"),
        Point.BATCH: ([loop.automatic_optimization, loop.manual_optimization], "run"),
        Point.OPTIMIZER: ([strategy], "optimizer_step"),
        Point.FORWARD: ([strategy], "training_step"),
        Point.FORWARD_PASS: (
            [strategy],
            "forward_pass" if isinstance(strategy, StepRunner) else "training_step",
        ),
        Point.MODULE_STEP: ([trainer.lightning_module], "training_step"),
        Point.MODULE_LOG: ([trainer.lightning_module], "log"),
        Point.LOG: ([loop._results], "log"),
        Point.EVALUATION_LOG: ([each._results for each in evaluations], "log"),
        Point.ZERO_GRAD: (trainer.optimizers, "zero_grad"),
        Point.BACKWARD: ([strategy], "backward"),
        Point.AUTOGRAD: ([precision], "backward"),
        Point.BEFORE_UPDATE: ([precision], "_after_closure"),
        Point.CLIP_BY_NORM: ([precision], "clip_grad_by_norm"),
        Point.CLIP_BY_VALUE: ([precision], "clip_grad_by_value"),
        Point.UPDATE: (trainer.optimizers, "step"),
        Point.BATCH_END: ([loop], "_save_loggers_on_train_batch_end"),
        Point.SIGTERM_BROADCAST: ([loop], "_broadcast_sigterm_tensor"),
        Point.VALIDATION: ([loop.val_loop], "run"),
        Point.EVALUATION_STEP: (evaluations, "_evaluation_step"),
        Point.LOADER_END: (evaluations, "_store_dataloader_outputs"),
        Point.EVALUATION_END: ([*evaluations, trainer.predict_loop], "on_run_end"),
        Point.EPOCH_END: ([trainer.fit_loop], "on_advance_end"),
        Point.SAVE: ([trainer], "save_checkpoint"),
    }[point]
    predicting = [(trainer.predict_loop, "_predict_step")] if point is Point.EVALUATION_STEP else []
    return [(owner, name) for owner in owners] + predicting


class _Chain:
    """One patched method and its subscribers. The patch goes with the last of them."""

    def __init__(self, owner: Any, name: str) -> None:
        self._key, self._original = (id(owner), name), getattr(owner, name)
        self._owner = owner  # so that its id stays its own
        self._subscribers: list[tuple[Order, StepHooks, Subscriber]] = []  # outermost first
        self._call = self._original
        self._patches = Patches()
        self._patches.wrap(owner, name, self._run)
        _chains[self._key] = self

    def _run(self, _original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def add(self, order: Order, hooks: StepHooks, subscriber: Subscriber) -> None:
        self._link(sorted([(order, hooks, subscriber), *self._subscribers], key=lambda entry: entry[0]))

    def remove(self, hooks: StepHooks) -> None:
        self._link([entry for entry in self._subscribers if entry[1] is not hooks])
        if not self._subscribers:
            self._patches.undo()
            del _chains[self._key]

    def _link(self, subscribers: list[tuple[Order, StepHooks, Subscriber]]) -> None:
        call = self._original
        for *_, subscriber in reversed(subscribers):
            call = functools.partial(subscriber, call)
        self._subscribers, self._call = subscribers, call


_chains: weakref.WeakValueDictionary[tuple[int, str], _Chain] = weakref.WeakValueDictionary()


class StepHooks:
    """One feature's subscriptions to a trainer's step, until `close` or the end of a `with` block."""

    def __init__(self, trainer: Any, order: Order) -> None:
        self._trainer, self._order = trainer, order
        self._chains: set[_Chain] = set()

    def on(self, point: Point, subscriber: Subscriber) -> None:
        """Calls at `point` become `subscriber(proceed, *args, **kwargs)`. It need not call `proceed`."""
        for owner, name in _targets(self._trainer, point):
            chain = _chains.get((id(owner), name)) or _Chain(owner, name)
            chain.add(self._order, self, subscriber)
            self._chains.add(chain)

    def close(self) -> None:
        while self._chains:
            self._chains.pop().remove(self)

    def __enter__(self) -> StepHooks:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def around_module_hooks(trainer: Any, patches: Patches, around: Subscriber) -> None:
    """Surrounds the calls of every module's hooks, as `around(proceed, trainer, name, ...)`."""
    patches.wrap(sys.modules[type(trainer.fit_loop).__module__].call, "_call_lightning_module_hook", around)
