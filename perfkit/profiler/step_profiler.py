"""The time and memory of each training step."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.step_profile import StepProfile
from perfkit.profiler.fit_profiler import FitProfiler, ProfilerOptions
from perfkit.profiler.fit_report import FitReport
from perfkit.profiler.report.profile_tables import profile_text
from perfkit.report.runs import summary_line
from perfkit.report.tables import printable
from perfkit.trainer.run_log import LightCallback, RunLog
from perfkit.trainer.spawned import ReturnsResults

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_MOST_TFLOPS = 1e6  # A larger figure was surely meant as FLOP/s.


class StepProfiler(ReturnsResults, LightCallback):
    """Logs each training batch's time and its parts, throughput and peak memory. At the end it logs a
    summary, each module's costs, and what to do about them.

    Args:
        log_every: Log one point for this many batches: their median batch, and their maxima. By default
            each of the first 1,000 batches is logged, and then windows of up to 100.
        batch_size_fn: Gives the number of samples in a batch. Without it, that is taken from
            `self.log(batch_size=)`, else from a batch that leaves no doubt.
        length_fn: Gives the number of tokens in a whole batch, for tokens a second.
        peak_tflops: The most that one device can compute, for MFU. Common GPUs need none.

    Attributes:
        summary: The `summary/*` metrics of the last fit, on rank 0, whatever the logger.
    """

    _returned = ("summary", "_profile")

    def __init__(
        self,
        log_every: int | None = None,
        *,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
        peak_tflops: float | None = None,
    ) -> None:
        if log_every is not None and (
            not isinstance(log_every, Integral) or isinstance(log_every, bool) or log_every < 1
        ):
            raise PerfkitError(
                f"log_every={log_every!r} is not a number of batches. Give 1 or more, or None."
            )
        for name, function in (("batch_size_fn", batch_size_fn), ("length_fn", length_fn)):
            if function is not None and not callable(function):
                raise PerfkitError(
                    f"{name}={function!r} is not a function. Give one such as `lambda batch: len(batch[0])`."
                )
        if peak_tflops is not None:
            is_number = isinstance(peak_tflops, Real) and not isinstance(peak_tflops, bool)
            if not 0 < (float(peak_tflops) if is_number else math.nan) < _MOST_TFLOPS:
                raise PerfkitError(
                    f"peak_tflops={peak_tflops!r} is not a device's peak in TFLOP/s. "
                    "Give a number such as 312, which is an A100's at bf16."
                )
            peak_tflops = float(peak_tflops)
        require("StepProfiler")
        self._options = ProfilerOptions(log_every, batch_size_fn, length_fn, peak_tflops)
        self._profiler: FitProfiler | None = None
        self._report: FitReport | None = None
        self._profile: StepProfile | None = None
        self.summary: dict[str, float] = {}

    def report(self) -> str:
        """Returns the last fit's tables and findings as text, on rank 0, whatever the logger."""
        return profile_text(self._profile) if self._profile else "StepProfiler has measured no fit here."

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_profiler": None, "_report": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(callback, StepProfiler) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise PerfkitError("The trainer has two StepProfilers, which would log the same keys. Keep one.")
        RunLog(trainer)  # Now, so that a checkpoint about to be loaded can name the run to continue.
        if stage == "fit":
            self._end_fit()
            self._report = FitReport(trainer)
            self._return_results(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_training(together=False)
        self._report = self._report or FitReport(trainer)
        self._report.clock.training_begins()
        self._profiler = FitProfiler(trainer, self._options)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._profiler:
            self._profiler.batch_started(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._profiler:
            self._profiler.batch_ended(batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._profiler:
            self._profiler.validation_started()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._profiler:
            self._profiler.validation_batch_started(batch, dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._profiler:
            self._profiler.validation_batch_ended()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._profiler:
            self._profiler.validation_ended()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_training(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_training(together=False)
        if self._report:
            self._report.note_error(exception)
        self._end_fit()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if profile := self._end_fit():  # Not sooner, or it would land inside the progress bar.
            findings = "".join(f"\n  - {finding}" for finding in profile.findings)
            rank_zero_info(printable(f"StepProfiler: {summary_line(profile.summary)}{findings}"))

    def _end_training(self, *, together: bool) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler and self._report:
            self._report.results = profiler.finish(together=together)
            self.summary = dict(self._report.results.summary)

    def _end_fit(self) -> StepProfile | None:
        self._end_training(together=False)
        report, self._report = self._report, None
        profile = report.finish() if report else None
        if profile:
            self._profile, self.summary = profile, dict(profile.summary)
        return profile
