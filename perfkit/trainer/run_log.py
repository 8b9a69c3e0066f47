"""How perfkit's callbacks and strategies log, whatever loggers the trainer has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from perfkit.tracking.run import Point
from perfkit.tracking.spool import now_ms
from perfkit.trainer.run_keeper import RunKeeper

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class RunLog:
    """Logs to each of the trainer's loggers. It acts on rank 0 only, never waits for MLflow and never raises.

    Make one in `setup`. Callers need call nothing at the end: it adds a small callback to the trainer,
    after all others, which flushes when the trainer ends, also by an exception or a signal.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._keeper = RunKeeper.of(trainer)

    @property
    def keeps_artifacts(self) -> bool:
        """False where an artifact would go nowhere, so that drawing it can be skipped."""
        return any(destination.keeps_artifacts for destination in self._keeper.destinations)

    @property
    def run_name(self) -> str | None:
        return self._keeper.run_name

    @property
    def params(self) -> Mapping[str, str]:
        """Those that perfkit has logged with this trainer."""
        return self._keeper.params

    @property
    def pictures(self) -> Mapping[str, str]:
        """The latest SVG logged at each path."""
        return self._keeper.pictures

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_points([(now_ms(), step or 0, metrics)])

    def log_points(self, points: Sequence[Point]) -> None:
        """Many steps' metrics at once, each with the time at which it was measured."""
        self._keeper.send("log_points", points)

    def log_params(self, params: Mapping[str, object]) -> None:
        """MLflow keeps a parameter's first value; a later one becomes the tag `perfkit.changed.<key>`."""
        self._keeper.log_params(params)

    def log_artifact(self, path: str, content: str | bytes) -> None:
        """`path` is such as "plans/a.json". Logging it again replaces it; a run keeps both versions."""
        self._keeper.log_artifact(path, content)
