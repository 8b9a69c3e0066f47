"""The time and memory of each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.step_profile import StepProfile
from perfkit.profiler.batch_sizes import ProfilerOptions
from perfkit.profiler.evaluation import EvaluationProfiler
from perfkit.profiler.fit_profiler import FitProfiler
from perfkit.profiler.fit_report import FitReport
from perfkit.profiler.report.profile_tables import evaluated, evaluation_line, profile_text
from perfkit.profiler.step_log import latest_batch
from perfkit.report.notebook import TextWithPage
from perfkit.report.pages import Page
from perfkit.report.runs import summary_line
from perfkit.report.tables import printable
from perfkit.trainer.run_log import LightCallback, RunLog
from perfkit.trainer.spawned import ReturnsResults

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_MOST_TFLOPS = 1e6  # A larger figure was surely meant as FLOP/s.
_STAGES = {"validate": "validation", "test": "test", "predict": "predict"}  # by the trainer's method


class StepProfiler(ReturnsResults, LightCallback):
    """Logs each training batch's time and its parts, throughput and peak memory. At the end it logs a
    summary, each module's costs, and what to do about them. It also measures validation, test and predict.

    Args:
        log_every: Log one point for this many batches: their median batch, and their maxima. By default
            each of the first 1,000 batches is logged, and then windows of up to 100.
        batch_size_fn: Gives the number of samples in a batch. Without it, that is taken from
            `self.log(batch_size=)`, else from a batch that leaves no doubt.
        length_fn: Gives the number of tokens in a whole batch, for tokens a second.
        peak_tflops: The most that one device can compute, for MFU. Common GPUs need none.
        output_length_fn: Takes a batch and the output of its validation, test or predict step, and gives the
            number of tokens that were generated.

    Attributes:
        summary: The `summary/*` metrics of the last fit and the stages since, on rank 0, whatever the logger.
    """

    _returned = ("summary", "_profile")
    _shown = ("summary",)

    def __init__(
        self,
        log_every: int | None = None,
        *,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
        peak_tflops: float | None = None,
        output_length_fn: Callable[[Any, Any], int] | None = None,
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
        if output_length_fn is not None and not callable(output_length_fn):
            raise PerfkitError(
                f"output_length_fn={output_length_fn!r} is not a function. "
                "Give one such as `lambda batch, output: output.numel()`."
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
        self._options = ProfilerOptions(log_every, batch_size_fn, length_fn, peak_tflops, output_length_fn)
        self._evaluation: EvaluationProfiler | None = None  # of the pass that is under way
        self._profiler: FitProfiler | None = None
        self._report: FitReport | None = None
        self._profile: StepProfile | None = None
        self.summary: dict[str, float] = {}

    def report(self) -> str:
        """Returns the tables and findings as text, on rank 0. A notebook shows it as a page."""
        profile = None if (where := self._where_results_are("report()")) else self._profile
        text = (
            profile_text(profile)
            if profile
            else where or "StepProfiler has measured nothing in this process."
        )

        def page() -> Page:
            from perfkit.profiler.report.run_page import profile_page

            return profile_page(profile) if profile else Page("StepProfiler", notes=[text])

        return TextWithPage(text, page)

    def __repr__(self) -> str:
        """Holds no results, because a library may keep its callbacks among a model's hyperparameters."""
        given = {name: value for name, value in vars(self._options).items() if value is not None}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.report())

    def _repr_html_(self) -> str:
        return cast(TextWithPage, self.report())._repr_html_()

    def __str__(self) -> str:
        return str(self.report()) if self._profile or self.last_copy else repr(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_profiler": None, "_report": None, "_evaluation": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(callback, StepProfiler) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise PerfkitError("The trainer has two StepProfilers, which would log the same keys. Keep one.")
        RunLog(trainer)  # Now, so that a checkpoint about to be loaded can name the run to continue.
        self._return_results(trainer)
        if stage == "fit":
            self._end_fit()
            self._report = FitReport(trainer)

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
            self._evaluation = self._profiler.validation
            self._profiler.validation_started()
        else:
            self._begin_alone(trainer, pl_module)

    def _begin_alone(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if stage := _STAGES.get(trainer.state.fn or ""):  # A fit's sanity check is only warm-up.
            self._evaluation = EvaluationProfiler(trainer, stage, self._options)
            self._evaluation.begin()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation:
            self._evaluation.batch_started(batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation:
            self._evaluation.batch_ended(outputs, batch, batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_evaluation(trainer, together=True)

    on_test_start = on_predict_start = _begin_alone
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_training(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_evaluation(trainer, together=False)
        self._end_training(together=False)
        if self._report:
            self._report.note_error(exception)
        self._end_fit()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Not sooner, or it would land inside the progress bar.
        if profile := self._end_fit():
            lines = [summary_line(profile.summary), *(f"- {finding}" for finding in profile.findings)]
            lines[1:1] = [evaluation_line(profile.summary, name) for name in evaluated(profile.summary)]
            rank_zero_info(printable("StepProfiler: " + "\n  ".join(lines)))
        elif (name := _STAGES.get(stage)) and name in evaluated(self.summary):
            rank_zero_info(f"StepProfiler: {evaluation_line(self.summary, name)}")

    def _end_evaluation(self, trainer: Trainer, *, together: bool) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None:
            return
        if self._profiler:
            self._profiler.validation_ended(together=together)
            return
        evaluation.end(step := latest_batch(trainer), together=together)
        if evaluation.summary and trainer.is_global_zero:
            RunLog(trainer).log_metrics(evaluation.summary, step)
            own = f"summary/{_STAGES[trainer.state.fn or '']}_"
            # `summary/validation_s` is a part of the fit's time.
            kept = {key: n for key, n in self.summary.items() if not key.startswith(own) or key == f"{own}s"}
            self.summary = kept | evaluation.summary
            profile = self._profile or StepProfile(model=type(trainer.lightning_module).__name__)
            self._profile = profile.model_copy(update={"summary": dict(self.summary)})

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
