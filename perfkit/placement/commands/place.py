"""What `perfkit place` does once its input is read: search, report, save and log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from perfkit.errors import PerfkitError
from perfkit.formats.files import write_atomically
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.run_config import BenchmarkOptions
from perfkit.formats.sizes import format_size
from perfkit.placement.commands.sources import ProblemSource
from perfkit.placement.planning.optimizers import make_optimizer, optimizer_name
from perfkit.placement.planning.search import Optimizer, Search
from perfkit.report.tables import printable
from perfkit.simulator.simulator import Simulation
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import now_ms
from perfkit.tracking.store import Store
from perfkit.tracking.values import as_bytes
from perfkit.trainer.plan_log import log_placement

if TYPE_CHECKING:
    from perfkit.placement.exprimo.net_benchmark import NetBenchmark

EXPERIMENT = "perfkit-place"
_REDRAW_S, _LINKS_NAMED = 0.1, 4


@dataclass(frozen=True)
class Destinations:
    """Where `perfkit place` writes its results."""

    plan: Path | None
    net: Path | None
    folder: Path | None
    store: Store


def run_search(source: ProblemSource, replacement: str | None, seed: int | None, to: Destinations) -> None:
    config, problem = source.config, source.problem
    name = (
        optimizer_name(replacement, "--optimizer")
        if replacement
        else optimizer_name(config.optimizer, config.source)
    )
    optimizer = make_optimizer(name, {} if replacement else config.search_options or {}, config.source)
    steps, seed = optimizer.planned_steps(problem.space), config.seed if seed is None else seed
    if to.net and problem.net is None:
        raise PerfkitError(f"--output-net needs a net, but {config.source} is a torch model. Use --output.")
    benchmark = _benchmark(source) if optimizer.needs_real_evaluator or config.benchmark_solution else None
    _note_what_is_ignored(source)

    with TrackedRun(EXPERIMENT, run_name=f"{Path(config.source).stem} {name}", store=to.store) as run:
        described = {"model": problem.graph.model, "source": config.source, "optimizer": name, "seed": seed}
        settings = config.simulator.model_dump() | config.shared.model_dump() | optimizer.model_dump()
        run.log_params(settings | described | {"devices": ", ".join(problem.hardware.names())})
        started = time.perf_counter()
        with _progress(name, steps) as on_progress:
            search = Search(
                problem.space, problem.evaluate, seed=seed, real_evaluator=benchmark, on_progress=on_progress
            )
            interruption = _run_until_interrupted(optimizer, search)
        figures = {"search/seconds": time.perf_counter() - started, "search/evaluations": search.evaluations}
        placement = problem.placement_of(search.best.genes)
        outcome = problem.simulate(placement)
        if source.step is not None and outcome.overflow_bytes:
            from perfkit.placement.planning.fitting import shortfall

            raise shortfall(
                problem,
                search,
                source.step,
                "plan with --budget {0:g}, and train with ActivationCheckpointing(budget={0:g})".format,
            )
        plan = problem.plan_of(placement, outcome)
        typer.echo(printable(str(plan)))
        if outcome.overflow_bytes:
            _note(f"This placement does not fit: it is {format_size(outcome.overflow_bytes)} over.")
        run.log_metrics(
            figures
            | {
                "placement/predicted_ms": outcome.makespan_ms,
                "placement/overflow_bytes": outcome.overflow_bytes,
            }
        )
        _save(source, optimizer, search, outcome, plan, run, to)
        if interruption:
            raise interruption
        if benchmark and config.benchmark_solution:
            ms, overflow = benchmark.measure(placement)
            run.log_metrics({"placement/measured_ms": ms, "placement/measured_overflow_bytes": overflow})
            typer.echo("Benchmarked: out of memory" if overflow else f"Benchmarked: {ms:.2f} ms a step")
    typer.echo(f"The search is logged in the MLflow experiment {EXPERIMENT}: see `perfkit ui`.")


def _run_until_interrupted(optimizer: Optimizer, search: Search) -> KeyboardInterrupt | None:
    try:
        optimizer.run(search)
    except KeyboardInterrupt as interruption:
        if not search.history:
            raise
        _note("Interrupted. This is the best placement so far.")
        return interruption
    return None


def _save(
    source: ProblemSource,
    optimizer: Optimizer,
    search: Search,
    outcome: Simulation,
    plan: PlacementPlan,
    run: TrackedRun,
    to: Destinations,
) -> None:
    """Writes the plan and the search's files to the MLflow run, and to each path that was asked for."""
    try:
        if to.plan:
            plan.save(to.plan)
            typer.echo(printable(f"Saved as {to.plan}"))
    finally:  # A path that cannot be written must not cost the search.
        log_placement(run, plan)

    from perfkit.placement.pictures.search_files import history_rows, placed_json, search_files
    from perfkit.report.placement_picture import placement_svg  # matplotlib is slow to import

    problem = source.problem
    run.log_points([(now_ms(), step, {"search/best_score": score}) for step, score in history_rows(search)])
    files = dict(search_files(problem, search, outcome, optimizer))
    if problem.net is not None:
        files["net.json"] = placed_json(problem, search.best)
    for path, content in files.items():
        run.log_artifact(f"search/{path}", content)
    if source.step is not None:
        files["graph.json"] = source.step.model_dump_json()
        run.log_artifact("plans/graph.json", files["graph.json"])

    if to.net:
        write_atomically(to.net, as_bytes(files["net.json"]))
    if to.folder:
        files |= {"placement.json": plan.to_json(), "placement.svg": placement_svg(plan)}
        for path, content in files.items():
            write_atomically(to.folder / path, as_bytes(content))
        typer.echo(printable(f"The history and pictures are in {to.folder}"))


def _benchmark(source: ProblemSource) -> NetBenchmark:
    config, problem = source.config, source.problem
    if problem.net is None:
        raise PerfkitError(
            f"{config.source}: benchmarking builds its model from a net, but net_path is a traced graph. "
            "Leave the benchmarking options out."
        )
    from perfkit.placement.exprimo.net_benchmark import NetBenchmark  # Only this needs torch.

    options = config.shared.benchmarking_function or BenchmarkOptions()
    benchmark = NetBenchmark(problem, problem.net, options, config.source)
    if options.model_type:
        _note(f"The model to benchmark is built from {problem.net.source}, so model_type is ignored.")
    return benchmark


def _note_what_is_ignored(source: ProblemSource) -> None:
    if shown := source.config.display_options:
        _note(f"These display options are ignored, as the pictures are always drawn: {', '.join(shown)}.")
    allowed = source.problem.space.allowed
    if missing := [
        (a, b) for a, b in source.problem.hardware.missing_links() if a in allowed and b in allowed
    ]:
        links = ", ".join(f"from device {a} to device {b}" for a, b in missing[:_LINKS_NAMED])
        more = f", and {len(missing) - _LINKS_NAMED} more" if missing[_LINKS_NAMED:] else ""
        _note(f"The search avoids each missing link: {links}{more}.")


def _note(text: str) -> None:
    typer.echo(printable(f"note: {text}"), err=True)


@contextmanager
def _progress(name: str, steps: int | None) -> Iterator[Callable[[Search], None]]:
    columns = (
        TextColumn(name),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task, drawn_at = progress.add_task("", total=steps), 0.0
        latest: list[Search] = []

        def draw() -> None:
            for search in latest:
                progress.update(
                    task, completed=search.step, description=f"best {search.best.score:.2f}", refresh=True
                )

        def on_progress(search: Search) -> None:
            nonlocal drawn_at
            if time.monotonic() > drawn_at + _REDRAW_S:
                latest[:], drawn_at = [search], time.monotonic()
                draw()

        yield on_progress
        draw()
