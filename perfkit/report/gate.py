"""A regression gate: whether any run is slower or larger than the baseline by more than a limit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from perfkit.errors import PerfkitError
from perfkit.report.comparison import Comparison
from perfkit.report.runs import Estimate, RunRecord, batches_differ, ratio, ratio_text

_ROUNDING = 1e-9  # So that 105 against 100 is within 5%.


def parse_limit(text: str | None, option: str) -> float | None:
    """A share of 0 or more, from "5%" or "0.05"."""
    if text is None:
        return None
    match = re.fullmatch(r"\+?(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)", text.strip())
    if not match or (not match[2] and float(match[1]) >= 1):
        problem = "is ambiguous" if match else "is not a limit"
        raise PerfkitError(f"{option} {text!r} {problem}. Give a percentage of 0 or more, such as 5%.")
    return float(match[1]) / (100 if match[2] else 1)


@dataclass
class Gate:
    """Each limit is a share of the baseline's figure, or None for no limit."""

    slower: float | None
    larger: float | None
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def is_set(self) -> bool:
        return self.slower is not None or self.larger is not None

    def judge(self, comparison: Comparison) -> None:
        """Refuses runs that cannot be judged, since passing them would hide a regression."""
        (base_label, baseline), *others = zip(comparison.labels, comparison.runs, strict=True)
        if self.is_set and not others:
            raise PerfkitError(f"The gate has only the run {base_label!r}. Name one to hold against it.")
        for label, run in others:
            for limit, what, theirs, ours in self._figures(baseline, run):
                if (found := ratio(ours, theirs)) is None:
                    raise PerfkitError(
                        f"The gate cannot judge the {what} of {base_label if ours else label!r}, which "
                        "logged none. Train it with perfkit.StepProfiler(), or leave it out."
                    )
                if found.value <= 1 + limit + _ROUNDING:
                    continue
                text = (
                    f"{label} takes {ratio_text(found)} the {what} of {base_label}, which is "
                    f"{100 * (found.value - 1):.1f}% more, against a limit of {100 * limit:g}%"
                )
                if found.interval and found.interval[0] <= 1:
                    self.doubts.append(f"{text}, but that is within noise. More steps would tell.")
                else:
                    self.failures.append(f"{text}.")

    def _figures(
        self, baseline: RunRecord, run: RunRecord
    ) -> list[tuple[float, str, Estimate | None, Estimate | None]]:
        figures = []
        if self.slower is not None:
            per_sample = batches_differ(run, baseline)
            what = "time per sample" if per_sample else "step time"
            read = RunRecord.per_sample if per_sample else RunRecord.figure
            figures.append((self.slower, what, read(baseline, "step_ms"), read(run, "step_ms")))
        if self.larger is not None:
            figures.append((self.larger, "peak memory", baseline.figure("peak_mib"), run.figure("peak_mib")))
        return figures

    def lines(self) -> list[str]:
        lines = [f"Gate undecided: {doubt}" for doubt in self.doubts]
        lines += [f"Gate failed: {failure}" for failure in self.failures]
        return [*lines, "Gate passed."] if self.is_set and not self.failures else lines
