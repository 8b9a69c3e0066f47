"""Brings every rank's measurements to rank 0, every few seconds, over gloo, so that no GPU waits."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from perfkit.distributed.groups import everyone
from perfkit.profiler.steps import MeasuredBatch, keep_highest

if TYPE_CHECKING:
    pass

Item = TypeVar("Item")
_GATHER_EVERY_S = 2.0
_MOST_BATCHES_BETWEEN = 200


def several_ranks(world_size: int) -> bool:
    return world_size > 1 and dist.is_available() and dist.is_initialized()


class Ranks:
    """Gathering is collective, so when it happens depends only on a count of batches that all ranks share."""

    def __init__(self, share_batch: bool) -> None:
        self._share_batch = share_batch
        self._group = everyone("measurements")
        self._own: list[MeasuredBatch] = []
        self._waiting: list[deque[MeasuredBatch]] = [deque() for _ in range(dist.get_world_size())]
        self._batches = 0
        self._due_after = 1
        self._gathered_at = time.monotonic()

    def add(self, step: MeasuredBatch) -> None:
        self._own.append(step)

    def count_batch(self) -> bool:
        """Whether it is time to gather."""
        self._batches += 1
        return self._batches >= self._due_after

    def gather(self, *, measuring: bool) -> list[MeasuredBatch]:
        """On rank 0, the steps that all ranks have finished. One that gave up measuring still takes part."""
        own, self._own = self._own, []
        everyones = self.collect(own if measuring else None)
        now = time.monotonic()
        due = [self._due_after]
        if self._batches >= self._due_after:
            pace = self._batches / max(now - self._gathered_at, 1e-6)
            due = [max(1, min(int(pace * _GATHER_EVERY_S), 4 * self._due_after, _MOST_BATCHES_BETWEEN))]
        dist.broadcast_object_list(due, src=0, group=self._group)
        self._batches, self._due_after, self._gathered_at = 0, due[0], now
        if not everyones:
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

    def collect(self, own: Item) -> list[Item]:
        """Every rank's item, on rank 0. All ranks must call this together."""
        everyones: list[Any] | None = [None] * len(self._waiting) if dist.get_rank() == 0 else None
        dist.gather_object(own, everyones, dst=0, group=self._group)
        return everyones or []

    def remainder(self) -> list[MeasuredBatch]:
        """Rank 0's own steps that were never gathered. After an exception, the others may not answer."""
        own, self._own = [*self._waiting[0], *self._own], []
        self._waiting[0].clear()
        return [self._merge({0: step}) for step in own] if dist.get_rank() == 0 else []

    def _merge(self, steps: dict[int, MeasuredBatch]) -> MeasuredBatch:
        """Rank 0's times, all ranks' samples, and the fullest device's memory."""

        def total(counts: list[Any]) -> Any:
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
            samples=steps[0].samples
            if self._share_batch
            else total([step.samples for step in steps.values()]),
            tokens=steps[0].tokens if self._share_batch else total([step.tokens for step in steps.values()]),
            flops=total([step.flops for step in steps.values()]),
            peak_tflops=total([step.peak_tflops for step in steps.values()]),
            memory=memory,
            rank_parts={rank: step.parts for rank, step in steps.items()},
        )
