"""`perfkit bench`: runs or resumes a sweep, then prints, saves and logs its results."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from perfkit.bench.report import BenchmarkReport
from perfkit.bench.runs import EXPERIMENT, log_sweep
from perfkit.errors import PerfkitError
from perfkit.formats.bench_config import CONTROL, SweepConfig
from perfkit.formats.bench_results import SweepResults
from perfkit.formats.files import format_of, read_json, validate, write_atomically
from perfkit.report.tables import one_line
from perfkit.tracking.spool import now_ms
from perfkit.tracking.store import Store

if TYPE_CHECKING:
    from perfkit.bench.sweep import Sweep

INTERRUPTED = 130


class BenchPaths(NamedTuple):
    """The files named on the command line."""

    config: Path | None
    output: Path | None
    csv: Path | None
    svg: Path | None


def run_bench(files: BenchPaths, changes: dict[str, Any], restart: bool, tracking_uri: str | None) -> None:
    _check_paths(files)
    source = str(files.config or "perfkit bench")
    data = read_json(files.config) if files.config else {}
    if format_of(data) == SweepResults.format_name():
        if changes or restart or files.output:
            raise PerfkitError(f"{source} holds results, not a config, so only --csv and --svg apply.")
        _deliver(BenchmarkReport(SweepResults.from_data(data, source)), files)
        return
    if not isinstance(data, dict):
        raise PerfkitError(
            f'{source}: the top level is not an object. Give one such as {{"layers": ["linear"]}}.'
        )
    config = _changed(SweepConfig.from_data(data, source), changes, source)
    store = Store.chosen(tracking_uri)

    from perfkit.bench.sweep import Sweep  # Only this needs torch.

    if str(Path.cwd()) not in sys.path:  # As `python -m` would.
        sys.path.insert(0, str(Path.cwd()))
    sweep = Sweep(config, source)
    # Named by its config, so that the same command finds it again and no other does.
    digest = hashlib.sha256(sweep.config.to_json().encode()).hexdigest()[:8]
    output = files.output or Path(f"perfkit-bench-{digest}.json")
    try:
        results = _measure(sweep, _results_so_far(sweep, output, restart), output)
        report = BenchmarkReport(results.model_copy(update={"finished": True}))
        _deliver(report, files)
        log_sweep(report, store)
    except KeyboardInterrupt:
        _note(f"Interrupted. The results so far are in {output}. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None
    report.results.save(output)  # Marked as finished last, so that an error above can be resumed.
    typer.echo(one_line(f"The raw results are in {output}, and in the MLflow experiment {EXPERIMENT}."))


def _check_paths(files: BenchPaths) -> None:
    seen: dict[str, str] = {}
    for option, path in zip(("CONFIG", "--output", "--csv", "--svg"), files, strict=True):
        if path is None:
            continue
        if (other := seen.setdefault(os.path.realpath(path.expanduser()), option)) != option:
            raise PerfkitError(f"{other} and {option} both name {path}. Use two different files.")
        if os.path.isdir(path.expanduser()):
            raise PerfkitError(f"{option}: {path} is a folder. Give a file.")


def _changed(config: SweepConfig, changes: dict[str, Any], source: str) -> SweepConfig:
    """Applies the command line's options. A layer or variant name selects the config's entry, if any."""
    fields = config.model_dump()
    for field in {"layers", "variants"} & changes.keys():
        entries = fields[field] or {}
        spelled = {name.casefold(): name for name in entries}
        typed = [name.strip() for name in ([CONTROL] if field == "variants" else []) + changes[field]]
        names = [name if name in entries else spelled.get(name.casefold(), name) for name in typed]
        changes = changes | {field: {name: entries.get(name, name) for name in names}}
    return validate(SweepConfig, fields | changes, source)


def _results_so_far(sweep: Sweep, output: Path, restart: bool) -> SweepResults:
    """Returns the unfinished sweep in `output` if it can be resumed, and otherwise empty results."""
    fresh = SweepResults(
        started_ms=now_ms(), key=uuid.uuid4().hex, config=sweep.config, machine=_machine(sweep)
    )
    if not os.path.isfile(output.expanduser()) or not output.expanduser().stat().st_size:
        return fresh
    try:
        saved = SweepResults.load(output)
    except PerfkitError as error:
        raise PerfkitError(
            f"{output} exists but is not a readable results file, so it was left as it is. "
            f"Remove it, or give another --output. ({error})"
        ) from None
    if saved.finished or restart:
        return fresh
    before, now = (json.loads(results.config.to_json()) | results.machine for results in (saved, fresh))
    if different := [name for name in now if before.get(name) != now[name]]:
        raise PerfkitError(
            f"{output} holds an unfinished sweep that differs in {', '.join(different)}. "
            "Give another --output, or discard it with --restart."
        )
    _note(f"Resuming the sweep in {output}, where {len(saved.cases)} cases are done.")
    return saved


def _machine(sweep: Sweep) -> dict[str, str]:
    import torch

    from perfkit.core.devices import hardware_name

    config = sweep.config
    described = {"hardware": hardware_name(sweep.device), "threads": config.threads, "ranks": config.ranks}
    return {name: str(value) for name, value in described.items()} | {"torch": str(torch.__version__)}


def _measure(sweep: Sweep, results: SweepResults, output: Path) -> SweepResults:
    """Measures the cases that are left, and saves the results after each layer and batch size.

    The variants of one layer can be compared only if they were measured together.
    """
    done = {(case.layer, case.batch_size) for case in results.cases}
    groups = sweep.groups()
    with sweep.workers() as pool:
        results.save(output)
        for number, (layer, batch_size) in enumerate(groups, start=1):
            if (layer, batch_size) not in done:
                _note(f"{number}/{len(groups)} {layer}, batch {batch_size}")
                cases = [*results.cases, *sweep.measure(pool, layer, batch_size)]
                results = results.model_copy(update={"cases": cases})
                results.save(output)
    return results


def _deliver(report: BenchmarkReport, files: BenchPaths) -> None:
    report.print()
    if files.csv:
        write_atomically(files.csv, report.to_csv().encode())
    if files.svg:
        write_atomically(files.svg, report.to_svg().encode())


def _note(text: str) -> None:
    typer.echo(one_line(text), err=True)
