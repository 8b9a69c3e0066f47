"""Plans and benchmark results as pages, for a notebook."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from perfkit.formats.bench_results import FIGURES, PARTS, BenchmarkResult
from perfkit.formats.checkpoint_plan import CheckpointPlan, split_key
from perfkit.formats.files import Document
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import MIB
from perfkit.report.pages import Page
from perfkit.report.runs import number
from perfkit.report.tables import Table, one_line


def document_html(document: Document, picture: Callable[[Any], str] | None) -> str:
    page = _page(document)
    page.pictures = [("", picture(document))] if picture else []
    return page.render(inline=True)


@functools.singledispatch
def _page(document: Document) -> Page:
    return _described(document)


def _described(document: Document, *tables: Table) -> Page:
    """The document's own text, above its tables."""
    title, *lines = str(document).split("\n")
    findings = [line.strip() for line in lines]
    return Page(title, findings=findings, tables=[table for table in tables if table.rows], rows_shown=10)


def _recomputed(plan: CheckpointPlan) -> Table:
    values = Counter((*split_key(key)[0][:2], hold) for key, hold in plan.drops.items())
    rows = [
        [one_line(module) or "(root)", op, hold, str(count)] for (module, op, hold), count in values.items()
    ]
    return Table(
        "Recomputed" + " or offloaded" * bool(plan.offloaded),
        ["module", "op", "held", "values"],
        rows,
        text_columns=3,
    )


@_page.register
def _checkpoint_page(plan: CheckpointPlan) -> Page:
    return _described(plan, _recomputed(plan))


@_page.register
def _memory_page(plan: MemoryPlan) -> Page:
    return _described(plan, _other_limits(plan), _recomputed(plan.checkpointing))


def _other_limits(plan: MemoryPlan) -> Table:
    """Of the points with the same techniques, it lists the leanest."""
    points = sorted(plan.curve, key=lambda point: -point.peak_bytes)
    leanest = {(", ".join(point.techniques) or "none", point.exactness): point for point in points}
    rows = [
        [*words, number(point.peak_bytes / MIB), number(point.added_ms)]
        for words, point in sorted(leanest.items(), key=lambda item: -item[1].peak_bytes)
    ]
    header = ["techniques", "results", "least peak MiB", "added ms"]
    return Table("What other limits would cost", header, rows, text_columns=2)


def memory_tables(plan: MemoryPlan) -> list[Table]:
    """Returns what a run's report says of its memory plan, beside the picture."""
    notes = [[one_line(note)] for note in plan.notes]
    return [Table("Notes on the memory plan", ["note"], notes, text_columns=1), _other_limits(plan)]


@_page.register
def _placement_page(plan: PlacementPlan) -> Page:
    rows = [
        [one_line(layer) or "(root)", " + ".join(plan.devices[at] for at in plan.shards.get(layer, [first]))]
        for layer, first in plan.placement.items()
    ]
    return _described(plan, Table("Layers", ["layer", "device"], rows, text_columns=2))


@_page.register
def _parallel_page(plan: ParallelPlan) -> Page:
    times = ("transfer_ms", "compute_ms", "sync_ms") if plan.predicted_ms is not None else ()
    rows = [
        [one_line(layer.name), str(layer.split), *(number(getattr(layer, time)) for time in times)]
        for layer in plan.layers
    ]
    header = ["layer", "split", *(time.replace("_", " ") for time in times)]
    return _described(plan, Table("Layers", header, rows, text_columns=2))


@_page.register
def _benchmark_page(result: BenchmarkResult) -> Page:
    title, *_, memory = str(result).split("\n")
    rows = [
        [part, *(f"{getattr(times, figure):.4f}" for figure in FIGURES)]
        for part in PARTS
        if (times := getattr(result, part))
    ]
    header = ["part", *(figure.removesuffix("_ms") for figure in FIGURES)]
    return Page(title, findings=[memory], tables=[Table("Milliseconds a step", header, rows)])
