"""Writes out a finished search. Files that Exprimo also writes have its names and layouts."""

from __future__ import annotations

import json

from perfkit.placement.pictures import search_pictures
from perfkit.placement.pictures.timeline import chrome_trace, timeline_svg
from perfkit.placement.planning.map_elites import MapElites
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.search import Archive, Elite, Optimizer, Search
from perfkit.simulator.simulator import Simulation
from perfkit.trainer.plan_log import Files

_HISTORY_ROWS = 1000  # at most, where no period is asked for


def history_rows(search: Search, period: int | None = None) -> list[tuple[int, float]]:
    """Returns `(step, best_score)` every `period` steps, or at even intervals that end at the last step."""
    if period and period > 0:
        return search.best_after(range(period, search.step + 1, period))
    spacing = search.step // _HISTORY_ROWS + 1
    return search.best_after(range(search.step % spacing, search.step + 1, spacing))


def placed_json(problem: PlacementProblem, elite: Elite) -> str:
    """Returns a placement as JSON: the net with its devices, or a plan for a torch model."""
    placement = problem.placement_of(elite.genes)
    if problem.net is None:
        return problem.plan_of(placement, problem.simulate(placement)).to_json()
    return json.dumps(problem.net.with_devices(placement, elite.score), indent=1) + "\n"


def search_files(
    problem: PlacementProblem, search: Search, outcome: Simulation, optimizer: Optimizer | None = None
) -> Files:
    devices = problem.hardware.names()
    rows = history_rows(search, problem.shared.score_save_period)
    yield "time_history.csv", "step, time\n" + "".join(f"{step}, {score}\n" for step, score in rows)
    for generation, elite in search.generations.items():
        yield f"checkpoints/gen_{generation:04}.json", placed_json(problem, elite)
    yield "history.svg", search_pictures.history_svg(search)
    yield "timeline.svg", timeline_svg(outcome, devices)
    yield "timeline.trace.json", chrome_trace(outcome, devices)
    if isinstance(optimizer, MapElites) and search.archive and search.archive.elites:
        yield from _archive_files(problem, search, search.archive, optimizer)


def _archive_files(problem: PlacementProblem, search: Search, archive: Archive, options: MapElites) -> Files:
    yield "archive.csv", _archive_csv(archive, problem)
    for name, logged in search.archive_logs.items() if options.logs_archives else ():
        yield f"archive_logs/{name}.csv", _archive_csv(logged, problem)
    setting = options.plot_axes, problem.space, problem.hardware.names()
    yield "archive.svg", search_pictures.archive_svg(archive, *setting)
    if options.plot_animation:
        frames = {name: logged for name, logged in search.archive_logs.items() if name.startswith("step")}
        yield (
            "archive.gif",
            search_pictures.archive_gif(frames or {"end": archive}, *setting, options.animation_fps),
        )


def _archive_csv(archive: Archive, problem: PlacementProblem) -> str:
    """Returns the archive as CSV, where a placement lists each layer's device in running order."""
    genes = list(problem.genes.values())
    lines = [
        f"{niche}; {elite.score}; {elite.genes[genes].tolist()}\n" for niche, elite in archive.best_first()
    ]
    return "niche; time; placement\n" + "".join(lines)
