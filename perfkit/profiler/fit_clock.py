"""Divides a fit's wall time among start-up, training, validation and saving. The innermost is charged."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perfkit.patches import Patches

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class FitClock:
    def __init__(self, trainer: Trainer) -> None:
        self._seconds = dict.fromkeys(("startup", "training", "validation", "saving"), 0.0)
        self._part, self._since = "startup", time.perf_counter()
        self._patches = Patches()
        self._patches.wrap(trainer, "save_checkpoint", functools.partial(self._during, "saving"))
        validation = trainer.fit_loop.epoch_loop.val_loop
        self._patches.wrap(validation, "run", functools.partial(self._during, "validation"))

    def training_begins(self) -> None:
        self._switch("training")

    def stop(self) -> dict[str, float]:
        self._patches.undo()
        self._switch(self._part)
        parts = {f"summary/{part}_s": seconds for part, seconds in self._seconds.items()}
        return {"summary/fit_s": sum(parts.values())} | parts

    def _switch(self, part: str) -> str:
        before, now = self._part, time.perf_counter()
        self._seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    def _during(self, part: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._switch(part)
        try:
            return original(*args, **kwargs)
        finally:
            self._switch(before)
