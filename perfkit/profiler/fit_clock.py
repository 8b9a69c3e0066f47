"""Where a fit's wall time goes. A save inside a validation counts as saving only."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class FitClock:
    """Divides a fit's wall time among start-up, training, validation and saving."""

    def __init__(self, trainer: Trainer) -> None:
        self._seconds = dict.fromkeys(("startup", "training", "validation", "saving"), 0.0)
        self._part, self._since = "startup", time.perf_counter()
        self._hooks = StepHooks(trainer, Order.PROFILER)
        self._hooks.on(Point.SAVE, functools.partial(self._during, "saving"))
        self._hooks.on(Point.VALIDATION, self._validation)
        self.validations, self.sanity_check_s = 0, 0.0

    def training_begins(self) -> None:
        self._switch("training")
        self.validations, self.sanity_check_s = 0, self._seconds["validation"]

    def stop(self) -> dict[str, float]:
        self._hooks.close()
        self._switch(self._part)
        parts = {f"summary/{part}_s": seconds for part, seconds in self._seconds.items()}
        return {"summary/fit_s": sum(parts.values())} | parts

    def _switch(self, part: str) -> str:
        before, now = self._part, time.perf_counter()
        self._seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    def _validation(self, proceed: Callable[[], Any]) -> Any:
        self.validations += 1
        return self._during("validation", proceed)

    def _during(self, part: str, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._switch(part)
        try:
            return proceed(*args, **kwargs)
        finally:
            self._switch(before)
