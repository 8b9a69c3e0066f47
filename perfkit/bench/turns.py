"""Times several cases in turns, so that a drift in the machine's speed affects them all equally."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from perfkit.bench.case_runner import WarmUpResult
from perfkit.bench.rank_runner import CaseFailure, Maker
from perfkit.bench.worker_pool import WorkerPool
from perfkit.formats.bench_config import Settings
from perfkit.formats.bench_results import BenchmarkResult, Times
from perfkit.measure.timing import repeats_to_fill

RUN_MS = 10.0
_CACHE_SENSITIVE_MS = 100.0  # A shorter step is slowed by the cold caches that another case leaves.
_MEMORY_READINGS = 3  # where there is a ratio to give an interval for


class _PoolEnded(Exception):
    """A case took the workers down with it, so the remaining cases must start again."""

    pass


def take_turns(
    pool: WorkerPool, makers: Mapping[str, Maker], settings: Settings
) -> dict[str, BenchmarkResult | CaseFailure]:
    """Returns each case's result or failure. Run `n` of every result was timed in round `n`."""
    rounds = _Rounds(pool, makers, settings)
    while True:
        try:
            outcomes = rounds.run() | rounds.failures
        except _PoolEnded:
            continue
        return {name: outcomes[name] for name in makers}


def orders(names: list[str], seed: int) -> Iterator[list[str]]:
    """Yields a shuffled order, then its reverse, and so on. A steady drift cancels out over each pair."""
    shuffler = random.Random(seed)
    while True:
        order = shuffler.sample(names, len(names))
        yield order
        yield order[::-1]


class _Rounds:
    """Warms up, times and measures the cases, and remembers which have failed."""

    def __init__(self, pool: WorkerPool, makers: Mapping[str, Maker], settings: Settings) -> None:
        self._pool, self._makers, self._settings = pool, makers, settings
        self.failures: dict[str, CaseFailure] = {}

    def run(self) -> dict[str, BenchmarkResult | CaseFailure]:
        makers, settings = self._makers, self._settings
        if len(self.failures) == len(makers):
            return {}
        self._pool.ask("clear")
        warmed_up: dict[str, list[WarmUpResult]] = {}
        for name, make in makers.items():
            self._ask("add", name, make, settings)
            if by_rank := self._ask("warm_up", name):
                warmed_up[name] = by_rank
        step_ms = {name: max(result.step_ms for result in by_rank) for name, by_rank in warmed_up.items()}
        repeats = {name: settings.repeats or repeats_to_fill(RUN_MS, ms) for name, ms in step_ms.items()}
        is_comparison = len(warmed_up) > 1
        runs, readings = defaultdict(list), defaultdict(list)
        for number, order in zip(range(settings.runs), orders(list(warmed_up), settings.seed), strict=False):
            for name in order:
                settle = is_comparison and step_ms[name] < _CACHE_SENSITIVE_MS
                if by_rank := self._ask("run", name, number, repeats[name], settle):
                    runs[name].append(max(by_rank))  # A step takes as long as its slowest rank.
        for name in list(warmed_up) * (_MEMORY_READINGS if is_comparison else 1):
            if (by_rank := self._ask("memory", name)) and all(by_rank):
                readings[name].append(max(by_rank))
        return {
            name: self._result(warmed_up[name], repeats[name], runs[name], readings[name])
            for name in warmed_up
            if name not in self.failures
        }

    def _ask(self, method: str, name: str, *arguments: Any) -> list[Any]:
        """Returns each rank's answer for one case, or an empty list if that case has failed."""
        if name in self.failures:
            return []
        try:
            return self._pool.ask(method, name, *arguments)
        except CaseFailure as failure:
            self.failures[name] = failure
            if failure.ended_pool:
                raise _PoolEnded from None
        if len(self.failures) < len(self._makers):
            self._pool.ask("drop", name)
        return []

    def _result(
        self, warmed_up: list[WarmUpResult], repeats: int, runs: list[Any], readings: list[Any]
    ) -> BenchmarkResult:
        wall, forward, backward = (Times(runs_ms=list(column)) for column in zip(*runs, strict=True))
        return BenchmarkResult(
            module=warmed_up[0].module,
            input_shapes=[result.input_shapes for result in warmed_up],
            device=warmed_up[0].device,
            threads=warmed_up[0].threads,
            seed=self._settings.seed,
            warmup=self._settings.warmup,
            repeats=repeats,
            wall=wall,
            forward=forward,
            backward=None if self._settings.forward_only else backward,
            peaks_bytes=[peak for peak, _ in readings],
            activation_bytes=max((activations for _, activations in readings), default=None),
        )
