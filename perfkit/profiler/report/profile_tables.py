"""A step profile as tables, as a spreadsheet and as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from perfkit.formats.sizes import format_size
from perfkit.formats.step_profile import ModuleCost, OutOfMemory, StepProfile
from perfkit.profiler.report.module_groups import OUTSIDE, grouped
from perfkit.report.runs import number, summary_line
from perfkit.report.tables import Table, as_csv, printable

_FIT_PARTS = {"startup": "start-up", "training": "training", "validation": "validation", "saving": "saving"}
_OF_EVALUATION = {
    "batches": "batches",
    "total_s": "s in all",
    "step_ms": "ms a step",
    "data_ms": "ms of that for data",
    "samples_per_s": "samples/s",
    "tokens_per_s": "tokens/s",
    "output_tokens_per_s": "output tokens/s",
    "peak_mib": "MiB at the peak",
}


def evaluated(summary: Mapping[str, float]) -> list[str]:
    """Returns the stages other than training that have figures."""
    return [stage for stage in ("validation", "test", "predict") if f"summary/{stage}_step_ms" in summary]


def evaluation_line(summary: Mapping[str, float], stage: str) -> str:
    """Returns a stage's figures in a sentence."""
    named = zip(_evaluation_row(summary, stage)[1:], _OF_EVALUATION.values(), strict=True)
    line = f"{stage}: " + ", ".join(f"{figure} {name}" for figure, name in named if figure != "-")
    return line + ". For its throughput, give batch_size_fn=." * (
        f"summary/{stage}_samples_per_s" not in summary
    )


def _evaluation_row(summary: Mapping[str, float], stage: str) -> list[str]:
    batches, *others = (summary.get(f"summary/{stage}_{key}") for key in _OF_EVALUATION)
    return [stage, f"{batches:,.0f}", *map(number, others)]


def tables(profile: StepProfile, most_rows: int = 100) -> list[Table]:
    found = _out_of_memory_tables(profile.out_of_memory) if profile.out_of_memory else []
    if fit_s := profile.summary.get("summary/fit_s"):
        seconds = {name: profile.summary[f"summary/{key}_s"] for key, name in _FIT_PARTS.items()}
        rows = [[name, f"{value:,.2f}", f"{value / fit_s:.0%}"] for name, value in seconds.items()]
        found.append(Table("Where the fit goes", ["Part", "Seconds", "Share"], rows))
    if rows := [_evaluation_row(profile.summary, stage) for stage in evaluated(profile.summary)]:
        columns = zip(["Stage", *_OF_EVALUATION.values()], *rows, strict=True)
        header, *rows = map(
            list, zip(*(column for column in columns if set(column[1:]) != {"-"}), strict=True)
        )
        found.append(Table("Evaluation", header, rows))
    if profile.modules:
        total_ms = sum(cost.ms for cost in profile.modules) or 1
        header = [
            "Module",
            "Class",
            "Forward ms",
            "Backward ms",
            "Recompute ms",
            "Share of all rows",
            "Kept for backward",
        ]
        rows = [
            [
                cost.name,
                cost.kind,
                *(f"{ms:,.2f}" for ms in (cost.forward_ms, cost.backward_ms, cost.recompute_ms)),
                f"{cost.ms / total_ms:.0%}",
                format_size(cost.kept_bytes),
            ]
            for cost in grouped(profile.modules, most_rows)
        ]
        title = "Each module, without its children"
        title += f", in the median of {profile.sampled_steps} sampled steps" * (profile.sampled_steps > 1)
        if "summary/waiting_mean_ms" in profile.summary:
            title += ". Stages run at the same time, so the rows add up to more than a step"
        found.append(Table(title, header, rows, text_columns=2))
    return found


def modules_csv(modules: Sequence[ModuleCost]) -> str:
    ms: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    for cost in modules:
        steps = cost.name.split(".") if cost.name else []
        for depth in range(len(steps) + 1):
            ms[".".join(steps[:depth])] += cost.ms  # type: ignore[assignment]
            kept[".".join(steps[:depth])] += cost.kept_bytes
    header = ["module", "class", "calls", "forward_ms", "backward_ms", "recompute_ms", "kept_bytes"]
    rows: list[list[str | float]] = [
        [
            cost.name or OUTSIDE,
            cost.kind,
            cost.calls,
            *(round(each, 4) for each in (cost.forward_ms, cost.backward_ms, cost.recompute_ms)),
            cost.kept_bytes,
            round(ms[cost.name], 4),
            kept[cost.name],
        ]
        for cost in modules
    ]
    return as_csv([[*header, "ms_with_children", "kept_bytes_with_children"], *rows])


def out_of_memory_text(census: OutOfMemory) -> str:
    where = f" in {census.module}" if census.module else ""
    opening = printable(f"Out of memory{where}: {census.error}")
    return "\n\n".join([opening, *map(_as_text, _out_of_memory_tables(census))]) + "\n"


def profile_text(profile: StepProfile) -> str:
    findings = "\n".join(printable(f"- {finding}") for finding in profile.findings)
    step = [f"Training: {summary_line(profile.summary)}"] if "summary/step_ms" in profile.summary else []
    return "\n\n".join([*step, *map(_as_text, tables(profile, most_rows=20)), findings]).rstrip()


def _out_of_memory_tables(census: OutOfMemory) -> list[Table]:
    titled = {f"What held the memory on {device}": holders for device, holders in census.held.items()}
    return [
        Table(title, ["What", "Size"], [[holder.what, format_size(holder.nbytes)] for holder in holders])
        for title, holders in (titled | {"The largest among those": census.largest}).items()
        if holders
    ]


def _as_text(table: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    columns = [
        [(cell.ljust if place < table.text_columns else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(zip(*rows, strict=True))
    ]
    lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    return "\n  ".join([table.title, *lines])
