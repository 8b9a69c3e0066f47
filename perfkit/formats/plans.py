"""Tells the kinds of plan apart."""

from __future__ import annotations

from typing import Any, get_args

from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.files import format_of
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.formats.placement_plan import PlacementPlan

Plan = CheckpointPlan | MemoryPlan | PlacementPlan | ParallelPlan
_KINDS: dict[str | None, type[Plan]] = {kind.format_name(): kind for kind in get_args(Plan)}
# By the name under which a run holds it, as in plans/checkpoint.json.
PLAN_KINDS = {str(name).removeprefix("perfkit.").removesuffix("-plan"): kind for name, kind in _KINDS.items()}


def plan_from_data(data: Any, source: str) -> Plan:
    found = format_of(data)
    if found not in _KINDS:
        raise PerfkitError(
            f'{source}: not a perfkit plan: "format" is {found!r}, and should be one of '
            f"{', '.join(map(str, _KINDS))}. Give a file that a plan's save() wrote."
        )
    return _KINDS[found].from_data(data, source)
