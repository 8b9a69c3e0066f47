"""Memory against time for perfkit and its peers, at the memory that OptimalGradCheckpointing reaches.

    python benchmarks/checkpoint_frontier.py [MODEL ...] [--methods perfkit per-block] [--picture F.svg]

With MLflow, each method becomes a run in the experiment `checkpoint-frontier`. Results gather in a JSON
file, so that models can be run apart, and the table and the picture cover all that it holds.
"""

import argparse
import dataclasses
import gc
import json
import math
from pathlib import Path

from checkpoint_methods import INSTALLED, METHODS, compare, keep_freed_memory
from checkpoint_workloads import ROWS, workload

from perfkit.formats.sizes import MIB
from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.tracking.installed import has_mlflow
from perfkit.tracking.run import TrackedRun

EXPERIMENT = "checkpoint-frontier"


def measure(name: str, methods: list[str], rounds: int) -> dict:
    row = ROWS[name]
    results, ran = compare(workload(name, row.batch_size), row.share, methods, rounds)
    figures = {method: dataclasses.asdict(result) for method, result in results.items()}
    if "perfkit" in ran:
        controller = ran["perfkit"].controller
        figures["perfkit"]["predicted_bytes"] = controller.plan.activation_bytes
        figures["perfkit"]["solve_s"] = controller.replanner.solve_seconds
    if "torch_remat" in ran:
        figures["torch_remat"]["marking"] = ran["torch_remat"].marking
    return figures


def log(name: str, figures: dict) -> None:
    for method, result in figures.items():
        with TrackedRun(EXPERIMENT, run_name=f"{name} {method}") as run:
            run.log_params({"model": name, "method": method, "batch_size": ROWS[name].batch_size})
            summary = {
                "summary/step_ms": result["step_ms"],
                "summary/activation_mib": result["activation_bytes"] / MIB,
            }
            run.log_metrics(
                summary | {f"ratio/{key}": float(result[key]) for key in ("memory", "time", "exact")}
            )


def table(results: dict) -> str:
    def cell(result: dict | None) -> str:
        return (
            f"{result['memory']:.2f} at {result['time']:.2f}{'' if result['exact'] else '*'}"
            if result
            else ""
        )

    lines = [f"| Model, batch | OGC (GPU) | {' | '.join(METHODS)} |", "|---" * (2 + len(METHODS)) + "|"]
    for name, row in ROWS.items():
        if name in results:
            ogc = f"{row.share:.2f} at {row.ogc_time:.2f}" if row.ogc_time else ""
            cells = [cell(results[name].get(method)) for method in METHODS]
            lines.append(f"| {name}, {row.batch_size} | {ogc} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", "Memory at time, as ratios to plain training. * Not bit-identical to it."])


def picture(results: dict) -> str:
    names = [name for name in ROWS if name in results]
    columns = min(6, len(names))
    with figure(2 * columns, 1.9 * math.ceil(len(names) / columns) + 0.8) as drawing:
        grid = drawing.subplots(math.ceil(len(names) / columns), columns, sharex=True, squeeze=False)
        legend = {}
        for axes, name in zip(grid.flat, names, strict=False):
            for (method, marker), colour in zip(zip(METHODS, "*osD^", strict=True), PALETTE, strict=False):
                if result := results[name].get(method):
                    size = 13 if marker == "*" else 6
                    (legend[method],) = axes.plot(
                        result["memory"], result["time"], marker, color=colour, ms=size
                    )
            if ROWS[name].ogc_time:
                (legend["OGC, as published on a GPU"],) = axes.plot(
                    ROWS[name].share, ROWS[name].ogc_time, "kx"
                )
            axes.axhline(1, color="0.8", linewidth=0.8, zorder=0)
            axes.set(title=name, xlim=(0, 1.1))
            axes.margins(y=0.15)
        drawing.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=6)
        drawing.supxlabel("activation peak, as a share of plain training's")
        drawing.supylabel("step time on a CPU, as a multiple")
        return to_svg(drawing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--methods", nargs="+", choices=INSTALLED, default=INSTALLED)
    parser.add_argument("--rounds", type=int, default=9, help="timed steps for each method")
    parser.add_argument("--results", type=Path, default=Path("mlruns/checkpoint-frontier.json"))
    parser.add_argument("--picture", type=Path, default=Path("mlruns/checkpoint-frontier.svg"))
    parser.add_argument("--only", choices=["measure", "report"], help="one half of the work")
    options = parser.parse_args()
    if unknown := set(options.models) - set(ROWS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    keep_freed_memory()
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in () if options.only == "report" else options.models or ROWS:
        results[name] = measure(name, options.methods, options.rounds)
        options.results.write_text(json.dumps(results, indent=1))
        gc.collect()
    print(table(results))
    if results and options.only != "measure":  # Only now, so that the writer never runs beside a timing.
        options.picture.write_text(drawn := picture(results), encoding="utf-8")
        if not has_mlflow():
            return
        for name in set(options.models or ROWS) & set(results):
            log(name, results[name])
        with TrackedRun(EXPERIMENT, run_name="frontier") as run:
            run.log_artifact("frontier.svg", drawn)


if __name__ == "__main__":
    main()
