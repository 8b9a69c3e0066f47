"""Measures validation, test and predict. A fault in here stops the measuring, never the stage."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from perfkit.core.warn import WarnOnce, warn_on_error
from perfkit.measure.step_clock import DATA, FORWARD, PAUSED, StepClock
from perfkit.profiler.batch_sizes import BatchSizes, ProfilerOptions
from perfkit.profiler.memory import EvaluationMemory
from perfkit.profiler.ranks import Ranks, several_ranks
from perfkit.profiler.steps import keep_highest
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import evaluation_batch_size, takes_iterator
from perfkit.trainer.packages import has_torch_profiler
from perfkit.trainer.protocols import ranks_per_batch
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.run_params import devices_in_use
from perfkit.trainer.step_hooks import Order, Point, StepHooks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_COUNTS = ("samples", "tokens", "output_tokens")
_READ_EVERY = 256  # batches, so that the clock's marks do not pile up
_FIRST, _METERED, _STEADY = range(3)


@dataclass
class _Sums:
    """Some batches' times and counts. A count has a time of its own, since a batch may lack it."""

    batches: int = 0
    ms: float = 0.0
    data_ms: float = 0.0
    counts: dict[str, tuple[int, float]] = field(default_factory=dict)

    def add(self, counts: dict[str, int], ms: float, data_ms: float) -> None:
        self.batches, self.ms, self.data_ms = self.batches + 1, self.ms + ms, self.data_ms + data_ms
        for name, count in counts.items():
            total, total_ms = self.counts.get(name, (0, 0.0))
            self.counts[name] = total + count, total_ms + ms


class _Tally:
    """Adds up one rank's batches. Times are means, since a generated batch may take any time."""

    def __init__(self) -> None:
        self._all, self._kinds = _Sums(), [_Sums() for _ in (_FIRST, _METERED, _STEADY)]
        self._has_all_sizes = True
        self.peak_mib: float | None = None

    def add(self, kind: int, counts: dict[str, int], ms: float, data_ms: float) -> None:
        self._has_all_sizes &= "samples" in counts
        for sums in (self._all, self._kinds[kind]):
            sums.add(counts, ms, data_ms)

    def figures(self) -> dict[str, float]:
        """Returns the figures of the steady batches, or else of the least disturbed ones."""
        timed = next((sums for sums in reversed(self._kinds) if sums.batches), None)
        if timed is None:
            return {}
        figures = {"step_ms": timed.ms / timed.batches, "data_ms": timed.data_ms / timed.batches}
        figures |= {f"{name}_per_s": 1000 * count / ms for name, (count, ms) in timed.counts.items() if ms}
        figures |= {"batches": self._all.batches, "total_s": self._all.ms / 1000}
        if self._has_all_sizes:
            figures["samples"] = self._all.counts["samples"][0]
        return figures | ({"peak_mib": self.peak_mib} if self.peak_mib else {})


class EvaluationProfiler:
    """Measures each pass over a stage's loaders: a fit's validations, or one `validate`, `test` or `predict`.

    With several ranks, all call `begin` and `end` together.

    Attributes:
        summary: The `summary/<stage>_*` metrics of all passes so far, on rank 0.
    """

    def __init__(
        self,
        trainer: Trainer,
        stage: str,
        options: ProfilerOptions,
        from_each_rank: Callable[[Any], list[Any]] | None = None,
    ) -> None:
        """Without `from_each_rank`, it reaches the other ranks by itself."""
        self._trainer, self._stage, self._options = trainer, stage, options
        self._warn_once, self._hooks = WarnOnce(), StepHooks(trainer, Order.PROFILER)
        self._from_each_rank, self._ranks = from_each_rank, list[Ranks]()
        self._memory: EvaluationMemory | None = None
        self._measuring, self._is_running = True, False
        self._whole, self._pass = _Tally(), _Tally()
        self._batches = 0
        self.summary: dict[str, float] = {}

    def begin(self) -> None:
        trainer, self._pass, self._is_running = self._trainer, _Tally(), True
        with self._giving_up_on_error():
            if self._from_each_rank is None and several_ranks(trainer.world_size) and not _may_skip(trainer):
                self._ranks.append(Ranks(ranks_per_batch(trainer)))
            if not self._measuring:
                return
            devices = devices_in_use(trainer)
            self._memory = self._memory or EvaluationMemory(
                trainer, devices, blocked=has_torch_profiler(trainer)
            )
            self._memory.begin()
            self._sizes = BatchSizes(self._options, self._evident_size, self._warn_on_rank_0)
            self._sizes.trusts_the_loader = self._stage == "predict"
            self._takes_iterator = takes_iterator(trainer.lightning_module, self._stage)
            self._counts: dict[str, int] = {}
            self._place, self._kind = (0, 0), _FIRST
            self._clock: StepClock[tuple[int, dict[str, int]]] = StepClock(devices)
            self._hooks.on(Point.EVALUATION_STEP, self._run_step)
            self._hooks.on(Point.EVALUATION_LOG, torch.compiler.disable(self._sizes.on_log))
            self._clock.begin(DATA)

    # A batch.

    def _run_step(self, proceed: Callable[..., None], *args: Any) -> None:
        """Times a batch from the end of the one before, so that its fetch is included."""
        clock, self._counts = self._clock, {}
        clock.leave(then=FORWARD)
        proceed(*args)
        clock.end((self._kind if self._batches else _FIRST, self._counts))
        self._batches += 1
        if self._batches % _READ_EVERY == 0:
            with self._giving_up_on_error():
                self._read_clock(wait=False)
        clock.begin(DATA)

    def batch_started(self, batch: Any, index: int, loader: int) -> None:
        if not self._measuring or self._memory is None:
            return
        with self._giving_up_on_error():
            self._place, self._kind = (index or 0, loader or 0), _STEADY
            if not self._takes_iterator:
                self._sizes.forget_shapes()
                self._sizes.count(batch)
            if self._memory.is_due(self._sizes.elements, loader):
                self._clock.enter(PAUSED)
                self._kind = _METERED if self._memory.start_meter(batch) else _STEADY
                self._clock.leave()

    def batch_ended(self, output: Any, batch: Any, index: int, loader: int) -> None:
        if not self._measuring or self._memory is None:
            return
        with self._giving_up_on_error():
            sizes = self._sizes
            if self._kind == _METERED:
                self._clock.enter(PAUSED)
                self._memory.stop_meter()
                self._clock.leave()
            if self._takes_iterator:
                self._place = index or 0, loader or 0
                sizes.forget_shapes()
                sizes.count(batch)
            counts = sizes.samples(), sizes.tokens, sizes.output_tokens(batch, output)
            self._counts = {name: n for name, n in zip(_COUNTS, counts, strict=True) if n is not None}
            sizes.end_step()

    def _evident_size(self, batch: Any, shapes: list[tuple[int, ...]]) -> int | None:
        return evaluation_batch_size(self._trainer, shapes, *self._place)

    def _read_clock(self, *, wait: bool) -> None:
        for (kind, counts), parts in self._clock.finished(wait=wait):
            for tally in (self._pass, self._whole):
                tally.add(kind, counts, sum(parts), parts[DATA])

    # The end of a pass.

    def end(self, step: int, *, together: bool) -> None:
        """Logs the pass at `step`, if one is under way. Unless `together`, it does without other ranks."""
        if not self._is_running:
            return
        self._is_running = False
        self._hooks.close()
        with self._giving_up_on_error():
            if self._measuring and self._memory is not None:
                self._memory.stop_meter()
                self._read_clock(wait=True)
                self._pass.peak_mib = peak = self._memory.peak_mib()
                self._whole.peak_mib = max(peak or 0, self._whole.peak_mib or 0)
        with self._giving_up_on_error(), contextlib.ExitStack() as stack:
            own = self._pass.figures(), self._whole.figures()
            gather = self._from_each_rank
            if self._ranks:
                stack.callback((ranks := self._ranks.pop()).remainder)
                gather = ranks.collect
            if shares := gather(own) if together and gather else [own]:
                latest, whole = map(self._merged, zip(*shares, strict=True))
                self._log(latest, whole, step)

    def _merged(self, ranks: Sequence[dict[str, float]]) -> dict[str, float]:
        """Returns the slowest and fullest rank's figures, with all ranks' samples and throughput."""
        merged: dict[str, float] = {}
        for figures in ranks:
            keep_highest(merged, figures)
        firsts = list(filter(None, ranks[:: ranks_per_batch(self._trainer)]))
        for key in [key for key in merged if key.startswith(_COUNTS)]:
            if all(key in figures for figures in firsts):
                merged[key] = sum(figures[key] for figures in firsts)
            else:
                del merged[key]
        return merged

    def _log(self, latest: dict[str, float], whole: dict[str, float], step: int) -> None:
        groups = {"_ms": "time", "_per_s": "throughput", "_mib": "memory"}
        metrics = {
            f"{group}/{self._stage}_{key}": value
            for key, value in latest.items()
            for ending, group in groups.items()
            if key.endswith(ending)
        }
        self.summary = {f"summary/{self._stage}_{key}": float(value) for key, value in whole.items()}
        if metrics and self._trainer.is_global_zero:
            RunLog(self._trainer).log_metrics(metrics, step)

    # Faults.

    def _giving_up_on_error(self) -> contextlib.AbstractContextManager[None]:
        return warn_on_error(self._give_up, functools.partial(self._warn_once, topic="fault"))

    def _give_up(self, error: Exception) -> str:
        self._measuring = False
        with contextlib.suppress(Exception):
            if self._memory is not None:
                self._memory.stop_meter()
        return f"StepProfiler stopped measuring {self._stage} ({short_error(error)}). It goes on."

    def _warn_on_rank_0(self, message: str, topic: str) -> None:
        if self._trainer.is_global_zero:
            self._warn_once(f"In {self._stage}, {message}", topic)


def _may_skip(trainer: Any) -> bool:
    """Whether a rank may have no batch. Lightning then calls none of its hooks, and the others would wait."""
    owners = [it for it in (trainer.lightning_module, trainer.datamodule) if it is not None]
    return any(owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners)
