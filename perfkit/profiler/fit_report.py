"""What StepProfiler says and logs once a fit is over. A fault in here never changes the fit's outcome."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from perfkit.core.oom import is_out_of_memory
from perfkit.core.warn import warn, warn_on_error
from perfkit.errors import PerfkitWarning
from perfkit.formats.sizes import MIB
from perfkit.formats.step_profile import Finding, OutOfMemory, StepProfile
from perfkit.profiler.advice.catalogue import with_advice
from perfkit.profiler.advice.facts import FitFacts
from perfkit.profiler.advice.on_memory import can_take_a_budget
from perfkit.profiler.fit_clock import FitClock
from perfkit.profiler.memory_census import KEPT, take_census
from perfkit.profiler.memory_plans import memory_plan
from perfkit.profiler.report import profile_tables
from perfkit.profiler.report.findings import find, out_of_memory_finding
from perfkit.profiler.step_log import FitResults
from perfkit.report.documents import memory_tables
from perfkit.tracking.trouble import short_error
from perfkit.trainer.protocols import memory_policy, ranks_share_batch
from perfkit.trainer.remedies import memory_remedies, narrowed_bytes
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
            urgent = [self._out_of_memory_finding(self._out_of_memory)] if self._out_of_memory else []
            profile = StepProfile(
                model=type(self._trainer.lightning_module).__name__,
                summary=summary,
                sampled_steps=results.sampled_steps,
                modules=results.modules,
                findings=[*urgent, *results.warnings, *self._findings(summary)],
                out_of_memory=self._out_of_memory,
            )
            if self._log.keeps_artifacts:
                self._log_artifacts(profile)
        return profile

    def _out_of_memory_finding(self, census: OutOfMemory) -> Finding:
        trainer, remedies = self._trainer, []
        kept = max((h.nbytes for held in census.held.values() for h in held if h.what == KEPT), default=0)
        if not memory_policy(trainer) and can_take_a_budget(trainer):
            remedies.append("`perfkit.MemoryBudget()` makes the step fit, or says what it lacks.")
        size = getattr(trainer.train_dataloader, "batch_size", None)
        return out_of_memory_finding(
            census, " ".join([*remedies, memory_remedies(trainer, size, kept)]).strip()
        )

    def _findings(self, summary: dict[str, float]) -> list[Finding]:
        results, trainer, details = self.results, self._trainer, self.results.details
        figures = {key.removeprefix("summary/"): value for key, value in summary.items()}
        if details and not ranks_share_batch(trainer):
            figures["frozen_mib"] = 2 * narrowed_bytes(details.frozen) / MIB
            if not memory_policy(trainer):  # Under one, they may never exist all at once.
                figures["gradients_mib"] = details.gradient_bytes / MIB
        found = find(figures, results.mean_parts, results.modules, ranks_share_batch(trainer))
        if details is None:  # After an error or a signal, there is no time for probes.
            return found
        clock = self.clock
        facts = FitFacts(
            trainer,
            figures,
            results.mean_parts,
            results.modules,
            details,
            clock.validations,
            clock.sanity_check_s,
        )
        for place, finding in enumerate(found):
            with _trying_to(f"work out its advice on {finding.topic}"):
                found[place] = with_advice(finding, facts)
        return found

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
        plan = memory_plan(self._trainer)
        page = run_page(
            name,
            logged_scalars(self._trainer) | profile.summary,
            params=log.params,
            findings=findings,
            pictures=log.pictures,
            tables=[*(memory_tables(plan) if plan else ()), *profile_tables.tables(profile)],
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
