"""Lets ranks that Lightning spawns or forks behave as those of a script do: stop on SIGTERM, and save.

Lightning handles their exceptions only in the process that started them, whose model has not been trained.
"""

from __future__ import annotations

import functools
import itertools
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from perfkit.patches import Patches
from perfkit.trainer.signals import sigterm_exception

_KEY = "perfkit_results"


class SavesInRanks:
    """A mixin for `_MultiProcessingLauncher` whose ranks save after an exception or SIGTERM.

    It also brings `strategy.plan` back from rank 0.
    """

    def launch(
        self: Any, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any
    ) -> Any:
        try:
            with ExitStack() as stack:
                if threading.current_thread() is threading.main_thread():
                    before = signal.signal(
                        signal.SIGTERM, _Forwarding(self.kill, signal.getsignal(signal.SIGTERM))
                    )
                    stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
                result = super().launch(function, *args, trainer=trainer, **kwargs)  # type: ignore[misc]
            if trainer.received_sigterm:
                raise sigterm_exception(trainer)
        except BaseException:
            for callback in trainer.checkpoint_callbacks:  # This process would overwrite the ranks' file.
                _skip_once(callback, "on_exception")
            raise
        return result

    def _wrapping_function(self, index: int, trainer: Any, function: Callable[..., Any], *rest: Any) -> None:
        if isinstance(inherited := signal.getsignal(signal.SIGTERM), _Forwarding):
            signal.signal(signal.SIGTERM, inherited.replaced or signal.SIG_DFL)
        super()._wrapping_function(index, trainer, functools.partial(_in_rank, trainer, function), *rest)  # type: ignore[misc]

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        return super().get_extra_results(trainer) | {_KEY: (trainer.received_sigterm, trainer.strategy.plan)}  # type: ignore[misc]

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)  # type: ignore[misc]
        trainer._signal_connector.received_sigterm, trainer.strategy.plan = extra[_KEY]


class _Forwarding:
    """A SIGTERM handler that passes the signal on to the ranks."""

    def __init__(self, kill_ranks: Callable[[int], None], replaced: Any) -> None:
        self._kill_ranks, self.replaced = kill_ranks, replaced

    def __call__(self, number: int, frame: Any) -> None:
        self._kill_ranks(number)
        if callable(self.replaced):
            self.replaced(number, frame)


def _in_rank(trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        for callback in trainer.checkpoint_callbacks if trainer.strategy.has_failed else ():
            callback.on_exception(trainer, trainer.lightning_module, error)
        if not (isinstance(error, SystemExit) and trainer.received_sigterm):
            raise
        trainer._teardown()  # The launcher takes the whole model back from rank 0.
        return None


def _skip_once(owner: Any, name: str) -> None:
    patches = Patches()
    patches.wrap(owner, name, lambda *_: patches.undo())


def unshare_weights(module: nn.Module | None, start_method: str) -> None:
    """Gives this rank its own copy of weights that reached it through shared memory.

    Lightning copies them only for "spawn". Call it before the first collective, so that all ranks have
    copied before one writes.
    """
    if module is not None and start_method == "forkserver":
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            if tensor.is_cpu and not nn.parameter.is_lazy(tensor):
                tensor.data = tensor.data.clone()
