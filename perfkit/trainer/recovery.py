"""How a strategy whose ranks each hold a part of the model stops, on a signal or when one rank raises."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from perfkit.distributed.control_group import ControlGroup
from perfkit.distributed.lost_weights import WeightsLost
from perfkit.distributed.process_groups import is_lost_contact, is_timeout
from perfkit.patches import Patches
from perfkit.trainer.signals import DeferredSignals
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object


class RecoveryMixin(_Strategy):
    """The part of a strategy that stops all ranks when one raises.

    It makes the weights whole before callbacks hear of the error, so that they can save a checkpoint.
    List it first among the bases: after an abstract one, it would fall behind Lightning's strategy.
    """

    _spawner: Any  # its package's launcher of "spawn" and "fork", with `SavesInRanks`
    _control: ControlGroup | None = None
    _watching: ExitStack | None = None
    has_failed = _is_alone = _weights_are_lost = False

    def _holds_parts(self) -> bool:
        """Whether the weights are divided among the ranks just now. All ranks give one answer."""
        raise NotImplementedError

    def _end_groups(self) -> None:
        """Ends the strategy's process groups, after a failure."""
        raise NotImplementedError

    def _recover_weights(self, first_failed: int | None) -> bool:
        """Makes the weights whole, or returns False. `first_failed` is None if a rank is gone."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_control": None, "_watching": None}

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = self._spawner(self, start_method=self._start_method)

    def _watch_ranks(self, name: str) -> ControlGroup:
        """Handles signals and failures until `_stop_watching`. `name` is new, and the same on all ranks."""
        assert self.lightning_module is not None and self._timeout is not None
        self._stop_watching()
        trainer, backend = self.lightning_module.trainer, self._get_process_group_backend()
        self.has_failed = self._is_alone = self._weights_are_lost = False
        self._control = control = ControlGroup(name, backend, self.root_device, self._timeout)
        self._watching = ExitStack()
        self._watching.callback(control.close)
        self._watching.callback(DeferredSignals(trainer, control.barrier).close)
        hooks = self._watching.enter_context(StepHooks(trainer, Order.STRATEGY))
        hooks.on(Point.RUN, self._run_stage)
        hooks.on(Point.BEFORE_UPDATE, self._before_update)
        return control

    def _stop_watching(self) -> None:
        watching, self._watching, self._control = self._watching, None, None
        if watching is not None:
            watching.close()

    def _wait_for_ranks(self) -> None:
        """Waits for all ranks before weights change, so that they change on all or on none."""
        if self._control is not None and self._holds_parts():
            self._control.barrier()

    def _before_update(self, hooks_and_clipping: Callable[..., None], *args: Any) -> None:
        hooks_and_clipping(*args)
        self._wait_for_ranks()

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except BaseException as error:
            self._recover(error)
            was_freed = is_lost_contact(error) or is_lost_contact(error.__cause__)
            if (
                was_freed
                and not self._is_alone
                and self._control
                and (cause := self._control.others_failure())
            ):
                raise cause from None
            raise

    def _recover(self, error: BaseException) -> None:
        if self._control is None or self._watching is None or self.has_failed:
            return
        self.has_failed = self._is_alone = self._weights_are_lost = True  # Ctrl-C may come again.
        self._is_alone = not self._control.recover(error, self._end_groups, waits=not is_timeout(error))
        first_failed = None if self._is_alone else self._control.first_failure()[0]
        self._weights_are_lost = not self._recover_weights(first_failed)
        if self._weights_are_lost:
            assert self.lightning_module is not None
            patches = Patches()
            self._watching.callback(patches.undo)
            for callback in self.lightning_module.trainer.callbacks:  # type: ignore[attr-defined]
                patches.wrap(callback, "on_exception", _unless_it_saves)

    def on_exception(self, exception: BaseException) -> None:
        self._recover(exception)

    def _check_nothing_is_lost(self) -> None:
        if self._weights_are_lost:
            raise WeightsLost

    # A rank that is left alone with a whole model can still save it, which must wait for no other.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_alone else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_alone else super().reduce_boolean_decision(decision, all)


def _unless_it_saves(on_exception: Callable[..., None], *args: Any) -> None:
    """Runs a callback's `on_exception`, and logs a refusal to save instead of raising it.

    Raising would hide the first error, and keep the trainer from ending its loggers.
    """
    try:
        on_exception(*args)
    except WeightsLost as refusal:
        logging.getLogger("perfkit").error("No checkpoint is written. %s", refusal)
