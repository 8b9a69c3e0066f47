"""A regression gate: whether any run is slower or larger than the baseline by more than a limit."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from perfkit.comparison.comparison import Comparison
from perfkit.errors import PerfkitError
from perfkit.report.runs import Estimate, RunRecord, batches_differ, ratio, ratio_text
from perfkit.report.statistics import LEAST_VALUES

_ROUNDING = 1e-9  # So that 105 against 100 is within 5%.
_PEAK = "peak memory"
_MARGIN = 1.5  # With just enough steps, half of all repeats would be undecided again.
_FEW_STEPS = 20


def parse_limit(text: str | None, option: str) -> float | None:
    """Returns a share of 0 or more, from "5%" or "0.05", or None for no text."""
    if text is None:
        return None
    match = re.fullmatch(r"\+?(\d{1,6}(?:\.\d*)?|\.\d+)\s*(%?)", text.strip())
    if not match or (not match[2] and float(match[1]) >= 1):
        problem = "is ambiguous" if match else "is not a limit"
        raise PerfkitError(f"{option} {text!r} {problem}. Give a percentage of 0 or more, such as 5%.")
    return float(match[1]) / (100 if match[2] else 1)


@dataclass
class Gate:
    """Checks runs against limits on time and memory. Each is a share of the baseline's figure, or None."""

    slower: float | None
    larger: float | None
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def is_set(self) -> bool:
        return self.slower is not None or self.larger is not None

    def judge(self, comparison: Comparison) -> None:
        """Records each failure and doubt. A run without the figure raises, as it might be a regression."""
        (base_label, baseline), *others = zip(comparison.labels, comparison.runs, strict=True)
        if self.is_set and not others:
            raise PerfkitError(
                f"The gate has only the run {base_label!r}. Name another run to compare with it."
            )
        for label, run in others:
            for limit, what, theirs, ours in self._figures(baseline, run):
                if (found := ratio(ours, theirs)) is None:
                    raise PerfkitError(
                        f"The gate cannot judge the {what} of {base_label if ours else label!r}, which "
                        "logged none. Train it with perfkit.StepProfiler(), or leave it out."
                    )
                text = f"{label} takes {ratio_text(found)} the {what} of {base_label}"
                is_over = found.value > 1 + limit + _ROUNDING
                if is_over:
                    text += f", which is {100 * (found.value - 1):.1f}% more"
                text += f", against a limit of {100 * limit:g}%"
                if what == _PEAK:
                    doubt = None if is_over else _doubt_of_peak(label, run)
                else:
                    doubt = _doubt_of_time({base_label: baseline, label: run}, found, is_over)
                if doubt:
                    self.doubts.append(f"{text}, but {doubt}")
                elif is_over:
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
            figures.append((self.larger, _PEAK, baseline.figure("peak_mib"), run.figure("peak_mib")))
        return figures

    def lines(self) -> list[str]:
        lines = [f"Gate undecided: {doubt}" for doubt in self.doubts]
        lines += [f"Gate failed: {failure}" for failure in self.failures]
        return ["Gate passed."] if self.is_set and not lines else lines


def _doubt_of_peak(label: str, run: RunRecord) -> str | None:
    if run.has_summary or "summary/peak_mib" in run.metrics:
        return None
    return f"{label} has no summary, so its peak may be higher. Let it finish."


def _doubt_of_time(runs: dict[str, RunRecord], found: Estimate, is_over: bool) -> str | None:
    """Why the ratio of two step times decides nothing, and how many more steps would."""
    counts = {label: run.timed_steps for label, run in runs.items() if run.timed_steps is not None}
    for label, count in counts.items():
        if count < LEAST_VALUES:
            return f"{label} has too few steady steps ({count}). About {_FEW_STEPS} more steps would tell."
    if not (is_over and found.interval and found.interval[0] <= 1):
        return None
    # An interval narrows with the square root of the number of steps.
    times = _MARGIN * (math.log(found.value / max(found.interval[0], 1e-9)) / math.log(found.value)) ** 2
    if not counts:
        return f"that is within noise. About {math.ceil(times)} times as many steps in each run would tell."
    more = math.ceil(max(counts.values()) * (times - 1))
    return f"that is within noise. About {more} more steps in each run would tell."
