"""Tells the clock what a trainer is doing. Callback hooks cannot: none brackets the fetch or the optimizer.

    advance ──┬ fetch                          data
              ├ transfer and its hooks         transfer
              ├ optimizer_step ┬ closure ┬ training_step    forward
              │                │         └ backward         backward
              │                └ clipping, the update       optimizer
              └ hooks, zero_grad, schedulers, logging       other

Under manual optimization, backward and the optimizer nest inside training_step instead. Either way
the innermost phase is charged.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch

from perfkit._torch.modules import takes_hooks
from perfkit.measure.step_clock import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PAUSED, TRANSFER, StepClock
from perfkit.patches import Patches

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class PhaseListener(Protocol):
    watches_optimizer: bool

    def step_ended(self, completed: bool) -> None: ...
    def optimizer_works(self, works: bool) -> None: ...
    def logged_batch_size(self, size: Any) -> None: ...


class Phases:
    def __init__(self, trainer: Trainer, clock: StepClock[Any], listener: PhaseListener) -> None:
        self._trainer, self._clock, self._listener = trainer, clock, listener
        self._patches, self._fetch_patches = Patches(), Patches()
        self._fetch_hook: object = None
        self._hooks: list[Any] = []
        self._optimizer_depth = 0
        self._bare_optimizer: object = None

    def install(self) -> None:
        trainer, wrap = self._trainer, self._patches.wrap
        loop, strategy = trainer.fit_loop.epoch_loop, trainer.strategy
        wrap(loop, "advance", self._advance)
        wrap(strategy, "batch_to_device", self._batch_to_device)
        wrap(strategy, "training_step", functools.partial(self._during, FORWARD))
        wrap(strategy, "backward", functools.partial(self._during, BACKWARD))
        wrap(strategy, "optimizer_step", self._optimizer_step)
        wrap(trainer, "save_checkpoint", functools.partial(self._during, PAUSED))
        # Not the module's own `log`, which would keep the model from being copied or pickled.
        wrap(loop._results, "log", torch.compiler.disable(self._log))
        if not trainer.lightning_module.automatic_optimization:  # It may step the bare optimizers.
            for optimizer in trainer.optimizers:
                if takes_hooks(optimizer):
                    self._hooks.append(optimizer.register_step_pre_hook(self._before_bare_step))
                    self._hooks.append(optimizer.register_step_post_hook(self._after_bare_step))

    def remove(self) -> None:
        self._patches.undo()
        self._fetch_patches.undo()
        while self._hooks:
            self._hooks.pop().remove()

    def _advance(self, advance: Callable[..., None], fetcher: Any) -> None:
        if fetcher._start_profiler is not self._fetch_hook:  # The loop sets these anew each epoch.
            self._fetch_patches.undo()
            self._fetch_patches.wrap(fetcher, "_start_profiler", self._before_fetch)
            self._fetch_patches.wrap(fetcher, "_stop_profiler", self._after_fetch)
            self._fetch_hook = fetcher._start_profiler
        self._optimizer_depth, self._bare_optimizer = 0, None
        self._clock.begin()
        try:
            advance(fetcher)
        except BaseException:
            self._listener.step_ended(False)
            raise
        self._listener.step_ended(True)

    def _before_fetch(self, original: Callable[[], None]) -> None:
        self._clock.enter(DATA)
        original()

    def _after_fetch(self, original: Callable[[], None]) -> None:
        original()
        # A training_step that takes the loader's iterator fetches, and transfers, by itself.
        self._clock.leave(then=TRANSFER if self._clock.depth == 2 else None)

    def _batch_to_device(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._clock.phase != TRANSFER:
            return self._during(TRANSFER, original, *args, **kwargs)
        batch = original(*args, **kwargs)
        self._clock.leave(then=OTHER)
        return batch

    def _during(self, phase: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._clock.enter(phase)
        try:
            return original(*args, **kwargs)
        finally:
            self._clock.leave()

    def _optimizer_step(
        self, original: Callable[..., Any], /, optimizer: Any, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        closure = self._outside_optimizer(closure)
        self._enter_optimizer()
        try:
            return original(optimizer, closure, *args, **kwargs)
        finally:
            self._leave_optimizer()

    def _before_bare_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._optimizer_depth:
            return None
        if len(args) > 1 and callable(args[1]):
            args = (args[0], self._outside_optimizer(args[1]), *args[2:])
        elif kwargs.get("closure"):
            kwargs = kwargs | {"closure": self._outside_optimizer(kwargs["closure"])}
        self._bare_optimizer = optimizer
        self._enter_optimizer()
        return args, kwargs

    def _after_bare_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._bare_optimizer is optimizer:
            self._bare_optimizer = None
            self._leave_optimizer()

    def _outside_optimizer(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A closure is the work of whoever called the optimizer."""
        phase = self._clock.phase
        during = functools.partial(self._during, OTHER if phase is None else phase, closure)
        if not self._listener.watches_optimizer:
            return during

        def outside() -> Any:
            self._listener.optimizer_works(False)
            try:
                return during()
            finally:
                self._listener.optimizer_works(True)

        return outside

    def _enter_optimizer(self) -> None:
        self._optimizer_depth += 1
        self._clock.enter(OPTIMIZER)
        if self._listener.watches_optimizer:
            self._listener.optimizer_works(True)

    def _leave_optimizer(self) -> None:
        if self._listener.watches_optimizer:
            self._listener.optimizer_works(False)
        self._clock.leave()
        self._optimizer_depth -= 1

    def _log(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if (size := kwargs.get("batch_size")) is not None:
            self._listener.logged_batch_size(size)
        original(*args, **kwargs)
