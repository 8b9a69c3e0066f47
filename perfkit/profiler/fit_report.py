"""What StepProfiler says and logs once a fit is over. A fault in here never changes the fit's outcome."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from perfkit.core.oom import is_out_of_memory
from perfkit.core.warn import warn, warn_on_error
from perfkit.errors import PerfkitWarning
from perfkit.formats.step_profile import OutOfMemory, StepProfile
from perfkit.profiler.fit_clock import FitClock
from perfkit.profiler.memory_census import take_census
from perfkit.profiler.report import profile_tables
from perfkit.profiler.report.findings import find, out_of_memory_finding
from perfkit.profiler.step_log import FitResults
from perfkit.tracking.trouble import short_error
from perfkit.trainer.protocols import ranks_share_batch
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.run_params import logged_scalars

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class FitReport:
    """Builds and logs the report of one fit, also of one that ran out of memory."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._log = trainer, RunLog(trainer)
        self.clock = FitClock(trainer)
        self.results = FitResults()
        self._out_of_memory: OutOfMemory | None = None

    def note_error(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            with _trying_to("tell what held the memory"):
                trainer = self._trainer
                self._out_of_memory = take_census(trainer.lightning_module, trainer.optimizers, error)
                text = profile_tables.out_of_memory_text(self._out_of_memory)
                self._log.log_artifact("profile/out_of_memory.txt", text)
                _warn(text)  # On any rank, though only rank 0 logs.

    def finish(self) -> StepProfile | None:
        """Logs the report, and returns the profile. None if this process has measured nothing."""
        results, seconds = self.results, self.clock.stop()
        if not results.summary and self._out_of_memory is None:
            return None
        self._log.log_metrics(seconds, results.last_batch)
        summary, profile = results.summary | seconds, None
        with _trying_to("write its report"):
            urgent = [out_of_memory_finding(self._out_of_memory)] if self._out_of_memory else []
            advice = find(summary, results.mean_parts, results.modules, ranks_share_batch(self._trainer))
            profile = StepProfile(
                model=type(self._trainer.lightning_module).__name__,
                summary=summary,
                sampled_steps=results.sampled_steps,
                modules=results.modules,
                findings=[*urgent, *results.warnings, *advice],
                out_of_memory=self._out_of_memory,
            )
            if self._log.keeps_artifacts:
                self._log_artifacts(profile)
        return profile

    def _log_artifacts(self, profile: StepProfile) -> None:
        from perfkit.profiler.report.module_picture import module_picture
        from perfkit.profiler.report.run_page import run_page
        from perfkit.profiler.report.sheets import PLAN_SHEET, SUMMARY_SHEET, plan_sheet, summary_sheet

        log, findings = self._log, [str(finding) for finding in profile.findings]
        log.log_artifact("profile/profile.json", profile.to_json())
        log.log_artifact("profile/findings.txt", "".join(f"{finding}\n" for finding in findings))
        if profile.modules:
            log.log_artifact("profile/modules.csv", profile_tables.modules_csv(profile.modules))
            log.log_artifact("profile/modules.svg", module_picture(profile))
        name = log.run_name or profile.model
        log.log_artifact(SUMMARY_SHEET, summary_sheet(name, profile.summary, log.pictures))
        log.log_artifact(PLAN_SHEET, plan_sheet(name, log.pictures))
        page = run_page(
            name,
            logged_scalars(self._trainer) | profile.summary,
            params=log.params,
            findings=findings,
            pictures=log.pictures,
            tables=profile_tables.tables(profile),
            steps=self.results.history,
        )
        if page:
            log.log_artifact("report.html", page)


def _warn(message: str) -> None:
    """Warns without replacing the fit's own error."""
    with contextlib.suppress(PerfkitWarning):  # Where warnings are errors.
        warn(message)


def _trying_to(job: str) -> contextlib.AbstractContextManager[None]:
    def message(error: Exception) -> str:
        error.__suppress_context__ = True  # Its context is the fit's own error.
        return f"StepProfiler could not {job} ({short_error(error)})."

    return warn_on_error(message, _warn)
