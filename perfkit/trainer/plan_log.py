"""Logs a plan and its picture. Every feature's plans go through here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from perfkit.core.warn import warn_on_error
from perfkit.formats.placement_plan import PlacementPlan

Files = Iterable[tuple[str, str | bytes]]  # paths and contents


class ArtifactLog(Protocol):
    """A trainer's `RunLog`, or a command's run."""

    @property
    def keeps_artifacts(self) -> bool: ...
    def log_artifact(self, path: str, content: str | bytes) -> None: ...


def log_files(log: ArtifactLog, what: str, make_files: Callable[[], Files]) -> None:
    """Makes the files only if they have somewhere to go, since drawing is slow. A fault gives a warning."""
    if log.keeps_artifacts:
        with warn_on_error(lambda error: f"perfkit could not log {what}: {error!r}"):
            for path, content in make_files():
                log.log_artifact(path, content)


def log_placement(log: ArtifactLog, plan: PlacementPlan) -> None:
    def files() -> Files:
        yield "plans/placement.json", plan.to_json()
        from perfkit.report.placement_picture import placement_svg  # matplotlib is slow to import

        yield "plans/placement.svg", placement_svg(plan)

    log_files(log, "the placement", files)
