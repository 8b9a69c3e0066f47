"""Tells a step's clock which phase the trainer is in, from the step hooks.

    ADVANCE ──┬ FETCH_START to FETCH_END       data
              ├ from there through TRANSFER    transfer
              ├ OPTIMIZER ┬ closure ┬ FORWARD  forward
              │           │         └ BACKWARD backward
              │           └ clipping, update   optimizer
              └ hooks, zero_grad, schedulers   other

Under manual optimization, backward and the optimizer nest inside forward instead. `MemoryBudget` may run
its micro-batches' backward inside forward, and the update inside backward. The innermost phase is charged.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from perfkit._torch.autograd import wrap_backward
from perfkit._torch.modules import takes_hooks
from perfkit.measure.listeners import EARLY_UPDATES
from perfkit.measure.step_clock import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PAUSED, TRANSFER, StepClock
from perfkit.patches import Patches
from perfkit.trainer.protocols import memory_policy, ranks_share_batch
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class PhaseTimer:
    """Marks each change of phase on a clock, whose owner begins and ends the steps.

    Attributes:
        on_optimizer: If set, it is called with True as the optimizer's own work begins, and with False
            as that ends or gives way to a closure.
    """

    def __init__(self, clock: StepClock[Any]) -> None:
        self._clock = clock
        self.on_optimizer: Callable[[bool], None] | None = None
        self._installed = ExitStack()
        self._thread = threading.get_ident()
        self._stepping: object = None  # the optimizer whose bare step is running

    def install(self, trainer: Trainer) -> None:
        hooks = self._installed.enter_context(StepHooks(trainer, Order.PROFILER))
        hooks.on(Point.FETCH_START, self._before_fetch)
        hooks.on(Point.FETCH_END, self._after_fetch)
        hooks.on(Point.TRANSFER, self._transfer)
        hooks.on(Point.FORWARD, functools.partial(self._during, FORWARD))
        hooks.on(Point.BACKWARD, functools.partial(self._during, BACKWARD))
        hooks.on(Point.OPTIMIZER, self._optimizer_step)
        hooks.on(Point.SAVE, functools.partial(self._during, PAUSED))
        if not trainer.lightning_module.automatic_optimization:
            self._follow_bare_steps(trainer)
        has_budget = memory_policy(trainer) and not ranks_share_batch(trainer)
        if has_budget or not trainer.lightning_module.automatic_optimization:
            patches = Patches()
            self._installed.callback(patches.undo)
            wrap_backward(patches, torch.compiler.disable(self._bare_backward))
        self._installed.enter_context(EARLY_UPDATES.adding(self._updating))

    def remove(self) -> None:
        self._installed.close()

    def _before_fetch(self, proceed: Callable[[], None]) -> None:
        self._clock.enter(DATA)
        proceed()

    def _after_fetch(self, proceed: Callable[[], None]) -> None:
        proceed()
        # A training_step that takes the loader's iterator fetches, and transfers, by itself.
        self._clock.leave(TRANSFER if len(self._clock.phases) == 2 else None)

    def _transfer(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (phases := self._clock.phases) or phases[-1] != TRANSFER:
            return self._during(TRANSFER, proceed, *args, **kwargs)
        batch = proceed(*args, **kwargs)
        self._clock.leave(OTHER)
        return batch

    def _during(self, phase: int, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._clock.enter(phase)
        try:
            return proceed(*args, **kwargs)
        finally:
            self._clock.leave()

    def _optimizer_step(
        self, proceed: Callable[..., Any], /, optimizer: Any, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        closure = self._outside_optimizer(closure)
        self._stepping = None  # A bare step that raised never ended.
        with self._updating():
            return proceed(optimizer, closure, *args, **kwargs)

    def _outside_optimizer(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Returns the closure, charged to the phase that called the optimizer."""
        phases, on_optimizer = self._clock.phases, self.on_optimizer
        during = functools.partial(self._during, phases[-1] if phases else OTHER, closure)
        if on_optimizer is None:
            return during

        def outside() -> Any:
            on_optimizer(False)
            try:
                return during()
            finally:
                on_optimizer(True)

        return outside

    @contextmanager
    def _updating(self) -> Iterator[None]:
        self._clock.enter(OPTIMIZER)
        if self.on_optimizer:
            self.on_optimizer(True)
        try:
            yield
        finally:
            if self.on_optimizer:
                self.on_optimizer(False)
            self._clock.leave()

    # Under manual optimization, a step may call `loss.backward()` and `optimizer.step()` past Lightning.

    def _follow_bare_steps(self, trainer: Trainer) -> None:
        for optimizer in filter(takes_hooks, trainer.optimizers):
            self._installed.callback(optimizer.register_step_pre_hook(self._before_bare_step).remove)
            self._installed.callback(optimizer.register_step_post_hook(self._after_bare_step).remove)

    def _bare_backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # `autograd.grad`, as in a gradient penalty, is part of forward under automatic optimization too.
        if (
            self._clock.phase != FORWARD
            or not kwargs.get("accumulate_grad")
            or threading.get_ident() != self._thread
        ):
            return run(*args, **kwargs)
        return self._during(BACKWARD, run, *args, **kwargs)

    def _before_bare_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if OPTIMIZER in self._clock.phases or not self._clock.phases:
            return None
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._outside_optimizer(args[1]), *args[2:])
        elif kwargs.get("closure"):
            kwargs = kwargs | {"closure": self._outside_optimizer(kwargs["closure"])}
        self._stepping = optimizer
        self._clock.enter(OPTIMIZER)
        if self.on_optimizer:
            self.on_optimizer(True)
        return args, kwargs

    def _after_bare_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._stepping is optimizer:
            self._stepping = None
            if self.on_optimizer:
                self.on_optimizer(False)
            self._clock.leave()
