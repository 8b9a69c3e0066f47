"""Brings every rank's measurements to rank 0, every few seconds."""

from __future__ import annotations

import dataclasses
import time
from collections import deque

import torch.distributed as dist

from perfkit.training.profiling.steps import Step, keep_highest

_GATHER_EVERY_S = 2.0
_MOST_BATCHES_BETWEEN = 200


def several_ranks(world_size: int) -> bool:
    return world_size > 1 and dist.is_available() and dist.is_initialized()


class Ranks:
    """Gathering is collective, so when it happens depends only on a count of batches that all ranks share."""

    def __init__(self) -> None:
        self._own: list[Step] = []
        self._waiting: list[deque[Step]] = [deque() for _ in range(dist.get_world_size())]
        self._batches = 0
        self._due_after = 1
        self._gathered_at = time.monotonic()

    def add(self, step: Step) -> None:
        self._own.append(step)

    def count_batch(self) -> bool:
        """Whether it is time to gather."""
        self._batches += 1
        return self._batches >= self._due_after

    def gather(self, *, measuring: bool) -> list[Step]:
        """On rank 0, the steps that all ranks have finished. One that gave up measuring still takes part."""
        own, self._own = self._own, []
        everyones: list[list[Step] | None] | None = (
            [None] * len(self._waiting) if dist.get_rank() == 0 else None
        )
        dist.gather_object(own if measuring else None, everyones, dst=0)
        now = time.monotonic()
        due = [self._due_after]
        if self._batches >= self._due_after:
            pace = self._batches / max(now - self._gathered_at, 1e-6)
            due = [max(1, min(int(pace * _GATHER_EVERY_S), 4 * self._due_after, _MOST_BATCHES_BETWEEN))]
        dist.broadcast_object_list(due, src=0)
        self._batches, self._due_after, self._gathered_at = 0, due[0], now
        if everyones is None:
            return []
        present = {rank: self._waiting[rank] for rank, steps in enumerate(everyones) if steps is not None}
        for rank, queue in present.items():
            queue.extend(everyones[rank] or ())
        merged = []
        while 0 in present and all(present.values()):
            steps = {rank: queue.popleft() for rank, queue in present.items()}
            merged.append(self._merge(steps))
        if 0 not in present:
            for queue in present.values():
                queue.clear()
        return merged

    def remainder(self) -> list[Step]:
        """Rank 0's own steps that were never gathered. After an exception, the others may not answer."""
        own, self._own = [*self._waiting[0], *self._own], []
        self._waiting[0].clear()
        return [self._merge({0: step}) for step in own] if dist.get_rank() == 0 else []

    def _merge(self, steps: dict[int, Step]) -> Step:
        """Rank 0's times, all ranks' samples, and the fullest device's memory."""

        def total(counts: list[int | None]) -> int | None:
            known = [count for count in counts if count is not None]
            return sum(known) if len(known) == len(self._waiting) else None

        memory: dict[str, float] = {}
        for rank, step in steps.items():
            keep_highest(memory, step.memory)
            if "memory/peak_mib" in step.memory:
                memory[f"memory/rank{rank}/peak_mib"] = step.memory["memory/peak_mib"]
        return dataclasses.replace(
            steps[0],
            steady=all(step.steady for step in steps.values()),
            metered=any(step.metered for step in steps.values()),
            samples=total([step.samples for step in steps.values()]),
            tokens=total([step.tokens for step in steps.values()]),
            memory=memory,
            rank_parts={rank: step.parts for rank, step in steps.items()},
        )
