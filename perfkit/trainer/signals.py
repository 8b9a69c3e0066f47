"""Puts SIGTERM and SLURM's requeue signal off until a step's end, where all ranks act on them together.

Lightning's handlers run a collective or save a checkpoint wherever the signal lands. In a step, that pairs
the wrong messages, or saves weights that are half updated or half moved.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from perfkit.distributed.control_group import Status
from perfkit.trainer.step_hooks import Order, Point, StepHooks


def sigterm_exception(trainer: Any) -> SystemExit:
    """Returns the `SIGTERMException` of the trainer's own Lightning package."""
    return sys.modules[type(trainer.fit_loop).__module__].SIGTERMException()


class DeferredSignals:
    """Signal handlers that only note a signal, with step hooks that act on it between steps.

    Make it before the trainer registers its handlers. `barrier` returns the union of the ranks' statuses.
    """

    def __init__(self, trainer: Any, barrier: Callable[[Status], Status] = lambda status: status) -> None:
        self._trainer, self._barrier = trainer, barrier
        self._received: dict[Status, int] = {}  # with the signals' numbers
        connector = trainer._signal_connector
        self._requeue = connector._slurm_sigusr_handler_fn
        # Not through `Patches`, whose wrappers fall back on Lightning's handlers while they are registered.
        connector._sigterm_notifier_fn = functools.partial(self._note, Status.TERMINATE)
        connector._slurm_sigusr_handler_fn = functools.partial(self._note, Status.REQUEUE)
        self._hooks = hooks = StepHooks(trainer, Order.STRATEGY)
        hooks.on(Point.BATCH_END, self._then_act)
        hooks.on(Point.EPOCH_END, self._end_epoch)
        hooks.on(Point.RUN, self._then_act)
        hooks.on(Point.EVALUATION_STEP, self._evaluate)
        hooks.on(Point.LOADER_END, self._end_evaluation)
        hooks.on(Point.EVALUATION_END, self._end_evaluation)
        if hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):  # It tells only of rank 0's.
            hooks.on(Point.SIGTERM_BROADCAST, lambda _: None)

    def close(self) -> None:
        self._hooks.close()
        for name in ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"):
            vars(self._trainer._signal_connector).pop(name, None)

    def _note(self, status: Status, number: int, _frame: Any) -> None:
        self._received[status] = number

    def _agree(self, status: Status = Status.NONE) -> Status:
        return self._barrier(Status(status | sum(self._received.copy())))

    def _act(self, union: Status) -> None:
        if Status.REQUEUE in union:
            self._requeue(self._received.get(Status.REQUEUE, "from another rank"), None)
            self._received.pop(Status.REQUEUE, None)
        if Status.TERMINATE in union and not self._trainer.received_sigterm:
            self._trainer._signal_connector.received_sigterm = True
            if self._trainer.is_global_zero:
                logging.getLogger("perfkit").info("Received SIGTERM.")

    def _stop_if_told(self) -> None:
        if self._trainer.received_sigterm and not self._trainer.predicting:  # Lightning lets that finish.
            raise sigterm_exception(self._trainer)

    def _then_act(self, action: Callable[..., Any], *args: Any) -> Any:
        result = action(*args)
        self._act(self._after_evaluation())
        return result

    def _end_epoch(self, end: Callable[[], None]) -> None:
        self._then_act(end)
        self._stop_if_told()

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        step(*args, **kwargs)
        if self._trainer.predicting or not self._trainer._active_loop.batch_progress.is_last_batch:
            self._act(self._agree(Status.EVALUATING))
            self._stop_if_told()

    def _end_evaluation(self, end: Callable[[], Any]) -> Any:
        self._after_evaluation()
        return end()

    def _after_evaluation(self) -> Status:
        """Waits for ranks that have more batches to evaluate, and acts on signals along with them."""
        while Status.EVALUATING in (union := self._agree()):
            self._act(union)
            self._stop_if_told()
        return union
