"""Notices a step that runs other layers each time, as with LayerDrop, where no one trace bounds the rest."""

from __future__ import annotations

from perfkit.formats.graph import StepGraph

_MANY_PATHS = 3
_QUIET_STEPS = 32
ROOMY_SHARE = 0.85  # of the limit. A plan that needs no more on many paths should hold on the others.


class PathVariety:
    """Has each such step traced before it runs, until many in a row have fitted with room to spare."""

    def __init__(self) -> None:
        self._paths: set[int] = set()
        self._steps_left = _QUIET_STEPS

    @property
    def is_large(self) -> bool:
        return len(self._paths) >= _MANY_PATHS

    @property
    def wants_a_trace(self) -> bool:
        return self.is_large and self._steps_left > 0

    def note_path(self, graph: StepGraph) -> None:
        if not self.is_large:
            self._paths.add(hash(frozenset(op.module for op in graph.ops)))

    def note_fit(self, is_roomy: bool) -> None:
        self._steps_left = self._steps_left - 1 if is_roomy and self.is_large else _QUIET_STEPS
