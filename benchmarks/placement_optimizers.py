"""Runs every optimizer on Exprimo's nine scenarios, and plots the best score against evaluations.

    python benchmarks/placement_optimizers.py [--repeats 5] [--optimizers auto ga ...] [--plot F]

The classic optimizers get 20,000 evaluations and, where Exprimo's experiment has them, its
settings. `auto` runs as it does by default, and is held to its targets.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.ticker import LogFormatter

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import DeviceGraph
from perfkit.placement.exprimo.net import Net
from perfkit.placement.exprimo.run_config import RunConfig
from perfkit.placement.planning.optimizers import OPTIMIZERS, make_optimizer, optimizer_name
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.search import Search
from perfkit.report.pictures import PALETTE, figure
from perfkit.report.tables import Table, print_tables

SHARED = Path(__file__).resolve().parents[2] / "shared" / "exprimo"
EVALUATIONS, LIMIT_S = 20_000, 10
TARGETS = {
    "alexnet": {"normal": 43.41, "limited": 56.22, "pipelined": 199.08},
    "resnet50": {"normal": 203.41, "limited": 739, "pipelined": 1219},
    "inception": {"normal": 291.5, "limited": 455, "pipelined": 1458},
}
SETTINGS = {
    "random_hill_climber": {"steps": EVALUATIONS},
    "simulated_annealing": {
        "steps": EVALUATIONS,
        "temp_schedule": ["exponential_multiplicative_decay", 40, 0.9997],
    },
    "scipy_simulated_annealing": {"steps": EVALUATIONS},
    "particle_swarm": {"steps": EVALUATIONS // 100, "w": 0.7, "l1": 1.5, "l2": 1.5},
}
SETTINGS_FILES = {
    "genetic_algorithm": "e3_ga-resnet50-limited.json",
    "map_elites": "e3_me-inception-pipeline.json",
}
MARKERS = "o.s^vDP*X"


def searches(folder, scenario, name, repeats):
    """Each seed's finished search, and its seconds."""
    config = RunConfig.load(folder / f"{scenario}.json")
    options = SETTINGS.get(name, {})
    if name in SETTINGS_FILES:
        options = RunConfig.load(folder / "configs" / SETTINGS_FILES[name]).search_options
    for seed in range(repeats):
        start = time.perf_counter()
        hardware = DeviceGraph.load(config.device_graph_path)
        problem = PlacementProblem.of_net(
            Net.load(config.net_path), hardware, config.simulator, config.shared
        )
        search = Search(problem.space, problem.evaluate, seed=seed)
        make_optimizer(name, options, name).run(search)
        yield search, time.perf_counter() - start


def draw(axes, name, runs):
    """The median over seeds, within the range of them all."""
    counts = np.unique(np.geomspace(1, max(search.evaluations for search in runs), 120).astype(int))
    curves = []
    for search in runs:
        evaluations, scores = zip(*((point.evaluation, point.score) for point in search.history), strict=True)
        curves.append(np.array(scores)[np.searchsorted(evaluations, counts, side="right") - 1])
    at = list(OPTIMIZERS).index(name)
    colour = PALETTE[(at - 1) % len(PALETTE)] if at else "black"
    style = {
        "color": PALETTE[0] if at == len(PALETTE) else colour,
        "marker": MARKERS[at],
        "markevery": (at, 14),
    }
    axes.plot(counts, np.median(curves, axis=0), label=name, markersize=4, linewidth=1 + (not at), **style)
    axes.fill_between(
        counts, np.min(curves, axis=0), np.max(curves, axis=0), color=style["color"], alpha=0.12, lw=0
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exprimo", type=Path, default=SHARED, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS))
    parser.add_argument("--plot", type=Path, default=Path("placement_optimizers.svg"))
    arguments = parser.parse_args()
    folder, names = arguments.exprimo, [optimizer_name(name, "--optimizers") for name in arguments.optimizers]
    if not folder.is_dir():
        sys.exit(f"{folder} is absent. Give the folder of Exprimo's scenarios with --exprimo.")
    baseline = json.loads((folder / "baseline.json").read_text())["scenarios"]
    rows, missed = [], []
    with figure(13, 10) as picture:
        for net, plots in zip(TARGETS, picture.subplots(3, 3), strict=True):
            for (kind, target), axes in zip(TARGETS[net].items(), plots, strict=True):
                scenario = f"{net}-{kind}"
                print(scenario, file=sys.stderr, flush=True)
                theirs = baseline[scenario]["best"]["score"]
                rows.append([scenario, "Exprimo's best of 20", f"{theirs:.2f}", "", "", "", ""])
                for name in names:
                    try:
                        runs, seconds = zip(*searches(folder, scenario, name, arguments.repeats), strict=True)
                    except PerfkitError:
                        rows.append(["", name, "too large", "", "", "", ""])
                        continue
                    scores = [search.best.score for search in runs]
                    spread = [f"{pick(scores):.2f}" for pick in (min, statistics.median, max)]
                    rows.append(["", name, *spread, f"{runs[0].evaluations:,}", f"{max(seconds):.1f}"])
                    draw(axes, name, runs)
                    if name == "auto" and (round(max(scores), 2) > target or max(seconds) > LIMIT_S):
                        missed.append(scenario)
                axes.axhline(theirs, color="0.4", linestyle=":", label="Exprimo's best of 20")
                axes.set(title=scenario, xscale="log", yscale="log", ylim=(0.9 * target, 12 * target))
                axes.xaxis.set_major_formatter("{x:,.0f}")
                axes.yaxis.set_major_formatter("{x:,.0f}")
                axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        picture.supxlabel("evaluations")
        picture.supylabel("best score (ms)")
        picture.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
        picture.savefig(arguments.plot)
    header = ["scenario", "optimizer", "best", "median", "worst", "evaluations", "slowest (s)"]
    verdict = f"auto missed its target in: {', '.join(missed)}" if missed else "auto met every target."
    print_tables(
        [Table(f"Scores over {arguments.repeats} seeds", header, rows)], [verdict] * ("auto" in names)
    )
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
