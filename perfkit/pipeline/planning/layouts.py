"""Predicts the step time of each way to divide the ranks into replicas and stages."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perfkit.formats.device_graph import Channel
from perfkit.pipeline.planning.costs import PipelineCosts
from perfkit.pipeline.planning.schedules import BACKWARD, FORWARD, Action


class Layout(NamedTuple):
    """One way to divide the ranks, under its fastest split."""

    replicas: int
    ranks: int  # of each
    ms: float
    fits: bool


def averaging_ms_per_byte(link: Channel, replicas: int) -> float:
    """Of a ring all-reduce. None of it is taken to hide behind backward, so it is an upper bound."""
    return 2 * (replicas - 1) / replicas * 8 / 2**30 / link.bandwidth * 1000


def with_averaging(costs: PipelineCosts, link: Channel, replicas: int) -> PipelineCosts:
    """Returns the costs with the time to average gradients, which grows with a rank's weights."""
    updates = [ms + averaging_ms_per_byte(link, replicas) for ms in costs.machine.update_ms_per_byte]
    return replace(costs, machine=replace(costs.machine, update_ms_per_byte=updates))


def other_layouts(costs: PipelineCosts, replicas: int, link: Channel, is_joined: bool) -> list[Layout]:
    """Returns those that the model has enough cuts for. `costs` include averaging over `link`.

    A step takes as many samples over all replicas as it does now, in micro-batches of about the same size.
    """
    world, machine, layouts = replicas * costs.ranks, costs.machine, []
    update = float(np.mean(machine.update_ms_per_byte)) - averaging_ms_per_byte(link, replicas)
    for count in range(1, world + 1):
        ranks = world // count
        if world % count or count == replicas or ranks > len(costs.cuts) + 1:
            continue
        work = costs.microbatches * replicas / count  # in present micro-batches
        microbatches = max(1, round(work)) if costs.microbatches > 1 else 1
        times = costs.times_ms.mean(axis=1, keepdims=True).repeat(ranks, axis=1) * work / microbatches
        resources = replace(
            machine,
            capacity_bytes=[min(machine.capacity_bytes)] * ranks,
            update_ms_per_byte=[update + averaging_ms_per_byte(link, count)] * ranks,
            link=machine.link if costs.ranks > 1 else link,
        )
        orders = [_order(rank, ranks, microbatches, is_joined) for rank in range(ranks)]
        overflow, ms, _ = replace(costs, times_ms=times, orders=orders, machine=resources).ranked()[0]
        layouts.append(Layout(count, ranks, ms, not overflow))
    return layouts


def _order(rank: int, ranks: int, microbatches: int, is_joined: bool) -> list[Action]:
    """1F1B, or for a joined loss GPipe."""
    ahead = microbatches if is_joined else min(ranks - rank, microbatches)
    order = [Action(rank, FORWARD, index) for index in range(ahead)]
    for index in range(microbatches):
        order.append(Action(rank, BACKWARD, index))
        if index + ahead < microbatches:
            order.append(Action(rank, FORWARD, index + ahead))
    return order
