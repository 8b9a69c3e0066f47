"""What a comparison comes to: the fastest run, the smallest, and whether each learned the same."""

from __future__ import annotations

from collections.abc import Sequence

from perfkit.comparison.figures import Column, Figures
from perfkit.report.runs import Estimate, number, ratio

FRONTIER = "The frontier holds the runs that no other run beats in both time and memory."
FEW_RUNS = 10  # Of more, each is not described on its own.
_PHRASES = {
    "identical": "identical to",
    "same": "within 2% of",
    "within noise": "within noise of",
    "lower": "lower than",
    "higher": "higher than",
}


def verdict(figures: Figures) -> list[tuple[str, str]]:
    """Returns questions and their answers. A run whose loss is worse than the baseline's wins nothing."""
    if len(figures.runs) < 2:
        return []
    answers = {"Fastest": _fastest(figures), "Smallest": _smallest(figures), "Learning": _learning(figures)}
    return [(question, answer) for question, answer in answers.items() if answer]


def _ranked(figures: Figures, column: Column) -> tuple[list[int], list[int]]:
    """The runs that may win, best first, and those that would be ahead of them but for their loss."""
    order = [at for _, at in sorted((it.value, at) for at, it in enumerate(column.figures) if it)]
    eligible = [at for at in order if not figures.learning[at].is_worse]
    return eligible, order[: order.index(eligible[0])] if eligible else []


def _lead(figures: Figures, column: Column, index: int, unit: str) -> str:
    text = f"{figures.labels[index]}, at {number(column.figures[index])} {unit}"
    found = column.ratio(index)
    return f"{text} ({found.value:.2f}× the baseline's)" if index and found else text


def _passed_over(figures: Figures, ahead: Sequence[int], better: str) -> str:
    if not ahead:
        return ""
    verbs = "is {}, but its loss is" if len(ahead) == 1 else "are {}, but their loss is"
    return f" {figures.some(ahead, 3)} {verbs.format(better)} worse."


def _is_noise(found: Estimate | None) -> bool:
    return bool(found and found.interval and found.interval[0] <= 1 <= found.interval[1])


def _fastest(figures: Figures) -> str | None:
    time = figures.time
    eligible, ahead = _ranked(figures, time)
    if not eligible:
        return None
    best, *others = eligible
    text = _lead(figures, time, best, figures.time_unit) + "."
    if close := [at for at in others if _is_noise(ratio(time.figures[at], time.figures[best]))]:
        text += f" Within noise of it: {figures.some(close, 3)}."
    return text + _passed_over(figures, ahead, "faster")


def _smallest(figures: Figures) -> str | None:
    eligible, ahead = _ranked(figures, figures.memory)
    text = ""
    if eligible:
        text = _lead(figures, figures.memory, eligible[0], "MiB")
        if count := len(figures.runs[eligible[0]].device_peaks):
            text += f" over {count} devices"
        if eligible[0] and (time := figures.time.ratio(eligible[0])):
            text += f", for {time.value:.2f}× the time"
        text += "." + _passed_over(figures, ahead, "smaller")
    fullest = figures.columns["peak_mib"]
    if (by_device := _ranked(figures, fullest)[0]) and by_device[:1] != eligible[:1]:
        text += f" On its fullest device: {_lead(figures, fullest, by_device[0], 'MiB')}."
    return text.strip()


def _learning(figures: Figures) -> str:
    baseline, others = figures.labels[0], range(1, len(figures.runs))
    groups: dict[str, list[int]] = {}
    for index in others:
        groups.setdefault(figures.learning[index].outcome, []).append(index)
    if set(groups) == {"unknown"}:
        return 'Unknown, for want of a loss to compare. Log one, as by self.log("train_loss", loss).'
    if set(groups) <= {"identical", "same"}:
        how = "within 2%" if "same" in groups else "identical"
        return f"Every run learned what {baseline} did: the final loss is {how}."
    sentences = []
    for outcome, phrase in reversed(_PHRASES.items()):
        if own := groups.get(outcome):
            names = _named(figures, own)
            if len(own) == 1 and outcome in ("lower", "higher") and (found := figures.learning[own[0]].ratio):
                names += f" ({found:.2f}×)"
            sentences.append(f"{phrase} the baseline's in {names}")
    for outcome, phrase in (("diverged", "not finite in"), ("unknown", "not known for")):
        if own := groups.get(outcome):
            sentences.append(f"{phrase} {_named(figures, own)}")
    return f"The final loss is {'; '.join(sentences)}."


def _named(figures: Figures, own: Sequence[int]) -> str:
    return figures.some(own) if len(own) <= 3 else f"{len(own)} runs"


def explanations(figures: Figures, order: Sequence[int]) -> list[str]:
    """Where each of a few runs differs from the baseline, and which runs are on the frontier."""
    few = len(order) <= FEW_RUNS
    lines = [text for index in order if index and few and (text := _explanation(figures, index))]
    if figures.has_frontier:
        best = [at for _, at in sorted((figures.costs[at], at) for at in order if figures.on_frontier[at])]
        line = f"On the memory-time frontier, fastest first: {figures.some(best, 10)}."
        if worse := [at for at in best if figures.learning[at].is_worse]:
            line += f" The loss is worse in {figures.some(worse)}."
        lines.append(f"{line} {FRONTIER}")
    return lines


def _explanation(figures: Figures, index: int) -> str | None:
    clauses = []
    if time := figures.time.ratio(index):
        clauses.append(f"{time.value:.2f}× the time{' a sample' * figures.per_sample}")
        changes = [
            (ours.value - theirs.value, part.heading)
            for part in figures.parts
            if (ours := part.figures[index]) and (theirs := part.figures[0])
        ]
        if _is_noise(time):
            clauses[0] += " (within noise)"
        elif changes and abs(time.value - 1) >= 0.005:
            change, part = max(changes) if time.value > 1 else min(changes)
            if change * (time.value - 1) > 0:
                sign = "+" if change > 0 else "−"
                clauses[0] += f" (the largest change is in {part}, {sign}{number(abs(change))} ms)"
    if peak := figures.memory.ratio(index):
        clauses.append(f"{peak.value:.2f}× the peak memory")
        if count := len(figures.runs[index].device_peaks):
            clauses[-1] += f", over {count} devices"
    return f"{figures.labels[index]} takes {' and '.join(clauses)}." if clauses else None
