"""The pipeline schedules, by name, and a rank's order of work under one."""

from __future__ import annotations

from typing import NamedTuple

from perfkit.errors import PerfkitError

# Zero-bubble does backward in two halves: for the inputs at once, and for the weights when there is time.
FORWARD, BACKWARD, INPUTS, WEIGHTS = range(4)
STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero-bubble": 1}  # that split="auto" makes
_SPELLINGS = {name.replace("-", ""): name for name in STAGES_PER_RANK} | {
    "interleaved1f1b": "interleaved",
    "interleavedzerobubble": "zero-bubble",
}


OTHER_SCHEDULES = {  # that run the same stages in another order
    "gpipe": ("1f1b", "zero-bubble"),
    "1f1b": ("zero-bubble", "gpipe"),
    "interleaved": ("zero-bubble", "gpipe"),
    "zero-bubble": ("1f1b", "gpipe"),
}


class Variant(NamedTuple):
    """A way to run a split."""

    microbatches: int
    schedule: str


class Action(NamedTuple):
    """One piece of a rank's work."""

    stage: int
    kind: int
    microbatch: int


def parse_schedule(schedule: object) -> str:
    name = _SPELLINGS.get("".join(filter(str.isalnum, str(schedule))).lower())
    if name is None:
        known = ", ".join(map(repr, STAGES_PER_RANK))
        raise PerfkitError(f"schedule={schedule!r:.60} is not a pipeline schedule. Give one of {known}.")
    return name


def most_in_flight(order: list[Action]) -> int:
    """How many forward passes a rank holds the activations of, at the most."""
    most = held = 0
    for action in order:
        held += (action.kind == FORWARD) - (action.kind in (BACKWARD, WEIGHTS))
        most = max(most, held)
    return most
