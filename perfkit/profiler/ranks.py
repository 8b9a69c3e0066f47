"""Brings every rank's measurements to rank 0, every few seconds, over gloo, so that no GPU waits."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from typing import Any, TypeVar

import torch.distributed as dist

from perfkit._torch.distributed import world_timeout
from perfkit.distributed.group import Group
from perfkit.distributed.skeleton import CPU
from perfkit.profiler.steps import MeasuredBatch, keep_highest

Item = TypeVar("Item")
_GATHER_EVERY_S = 2.0
_MOST_BATCHES_BETWEEN = 200


def several_ranks(world_size: int) -> bool:
    return world_size > 1 and dist.is_available() and dist.is_initialized()


class Ranks:
    """Gathers the ranks' measured batches on rank 0, and merges them.

    Gathering is collective, so when it happens depends only on a count of batches that all ranks share.
    """

    def __init__(self, per_batch: int) -> None:
        """`per_batch` neighbouring ranks work on each batch, whose samples count once."""
        self._per_batch = per_batch
        self._group = Group(CPU, world_timeout())
        self._own: list[MeasuredBatch] = []
        self._waiting: list[deque[MeasuredBatch]] = [deque() for _ in range(self._group.size)]
        self._batches = 0
        self._due_after = 1
        self._gathered_at = time.monotonic()

    def add(self, step: MeasuredBatch) -> None:
        self._own.append(step)

    def count_batch(self) -> bool:
        """Counts a batch, and returns whether it is time to gather."""
        self._batches += 1
        return self._batches >= self._due_after

    def gather(self, *, measuring: bool) -> list[MeasuredBatch]:
        """Returns, on rank 0, the steps that all have finished. A rank that stopped measuring calls too."""
        own, self._own = self._own, []
        gathered = self._group.gather_object(own if measuring else None, 0)
        now = time.monotonic()
        due = self._due_after
        if self._batches >= self._due_after:
            pace = self._batches / max(now - self._gathered_at, 1e-6)
            due = max(1, min(int(pace * _GATHER_EVERY_S), 4 * self._due_after, _MOST_BATCHES_BETWEEN))
        self._batches, self._due_after, self._gathered_at = 0, self._group.broadcast(due, 0), now
        if not gathered:
            return []
        present = {rank: self._waiting[rank] for rank, steps in enumerate(gathered) if steps is not None}
        for rank, queue in present.items():
            queue.extend(gathered[rank] or ())
        merged = []
        while 0 in present and all(present.values()):
            steps = {rank: queue.popleft() for rank, queue in present.items()}
            merged.append(self._merge(steps))
        if 0 not in present:
            for queue in present.values():
                queue.clear()
        return merged

    def collect(self, own: Item) -> list[Item]:
        """Returns every rank's item, on rank 0. All ranks must call this together."""
        gathered = self._group.gather_object(own, 0)
        self._group.barrier()
        return gathered

    def remainder(self) -> list[MeasuredBatch]:
        """Ends the gathering, and returns rank 0's steps that were never gathered. It waits for no rank."""
        self._group.close()
        own, self._own = [*self._waiting[0], *self._own], []
        self._waiting[0].clear()
        return [self._merge({0: step}) for step in own] if self._group.rank == 0 else []

    def _merge(self, steps: dict[int, MeasuredBatch]) -> MeasuredBatch:
        """Rank 0's times, all ranks' samples, and the fullest device's memory."""

        def total(counts: list[Any], ranks_each: int = 1) -> Any:
            known = [count for count in counts if count is not None]
            return sum(known) if len(known) == len(self._waiting) // ranks_each else None

        firsts = [step for rank, step in steps.items() if rank % self._per_batch == 0]
        memory: dict[str, float] = {}
        for rank, step in steps.items():
            keep_highest(memory, step.memory)
            if "memory/peak_mib" in step.memory:
                memory[f"memory/rank{rank}/peak_mib"] = step.memory["memory/peak_mib"]
        return dataclasses.replace(
            steps[0],
            steady=all(step.steady for step in steps.values()),
            metered=any(step.metered for step in steps.values()),
            samples=total([step.samples for step in firsts], self._per_batch),
            tokens=total([step.tokens for step in firsts], self._per_batch),
            flops=total([step.flops for step in steps.values()]),
            peak_tflops=total([step.peak_tflops for step in steps.values()]),
            memory=memory,
            rank_parts={rank: step.parts for rank, step in steps.items()},
        )
