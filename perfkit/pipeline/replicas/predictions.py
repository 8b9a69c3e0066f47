"""One cost model for all replicas, and the log's word on the other ways to divide the ranks."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from perfkit.distributed.group import Group
from perfkit.formats.device_graph import Channel
from perfkit.measure.links import probe_link
from perfkit.measure.timing import time_calls
from perfkit.trainer.run_log import RunLog

if TYPE_CHECKING:
    from perfkit.pipeline.planning.costs import PipelineCosts

_SAMPLE_BYTES, _TIMED_RUNS = 4 * 2**20, 3


def shared_costs(column: Group, own: PipelineCosts) -> tuple[PipelineCosts, Channel]:
    """Collective. Returns the first replica's costs, within every replica's memory, and the link between."""
    from perfkit.pipeline.planning.layouts import with_averaging  # numba is slow to import

    if column.size == 1:
        return own, own.machine.link
    sample = torch.zeros(_SAMPLE_BYTES // 4, dtype=torch.float32, device=column.device)
    passes = 2 * (column.size - 1) / column.size  # of the bytes over one link, in an all-reduce

    def send_ms(nbytes: int) -> float:
        part = sample[: nbytes // 4]
        runs = [time_calls(lambda: column.add_up(part), [column.device]).ms for _ in range(_TIMED_RUNS)]
        return min(runs) / passes

    link = probe_link(send_ms, _SAMPLE_BYTES).as_channel()
    capacities = [min(each) for each in zip(*column.all_gather_object(own.capacity_bytes), strict=True)]
    costs = replace(own, machine=replace(own.machine, capacity_bytes=capacities))
    return column.broadcast((with_averaging(costs, link, column.size), link), 0)


def log_other_layouts(
    log: RunLog, costs: PipelineCosts, replicas: int, link: Channel, is_joined: bool
) -> None:
    from perfkit.pipeline.planning.layouts import other_layouts

    for layout in other_layouts(costs, replicas, link, is_joined):
        log.log_metrics({f"placement/replicas{layout.replicas}/predicted_ms": layout.ms})
        logging.getLogger("perfkit").info(
            "  With replicas=%d, on %d rank(s) each, the same samples would take %.2f ms%s.",
            *layout[:3],
            "" if layout.fits else ", but would not fit in memory",
        )
