"""When batches enter the simulator, and what a job waits for besides its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from perfkit.simulator.layer_graph import BACKWARD, FORWARD


class Job(NamedTuple):
    """One layer's forward or backward pass for one batch."""

    batch: int
    direction: int
    layer: int


@dataclass(frozen=True)
class Schedule:
    """The order in which batches enter the simulator, and any extra waits between their jobs.

    By default it follows Exprimo's rule: a batch enters when the input's device is idle and fewer than
    `in_flight` are under way. With `in_flight=None` all enter at once, and `waits` can state a fixed schedule
    such as 1F1B: in each pair, the second job waits for the first.
    """

    batches: int = 1
    in_flight: int | None = 1
    waits: Sequence[tuple[Job, Job]] = ()


def one_job_at_a_time(layers: int) -> Schedule:
    """Returns a schedule with no overlap between layers, for devices that run synchronously."""
    jobs = [Job(0, FORWARD, layer) for layer in range(layers)]
    jobs += [Job(0, BACKWARD, layer) for layer in reversed(range(layers))]
    return Schedule(waits=list(pairwise(jobs)))
