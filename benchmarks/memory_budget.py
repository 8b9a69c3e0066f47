"""The whole peak against the step time under `MemoryBudget`, beside a model that is rewritten to save memory.

    python benchmarks/memory_budget.py [WORKLOAD ...] [--budgets 0.5-exact 0.33 min] [--peers blocks expert]
    python benchmarks/memory_budget.py --tiny       # toy sizes, which show only that it runs
    python benchmarks/memory_budget.py --report     # only the table and the picture

A budget is a share of plain training's whole peak, or `min`. `-exact` after it adds `exact=True`.
Results gather in a JSON file, so that rows can be run apart, and the table and the picture cover all of it.
The pretrained models are downloaded from Hugging Face, and LoRA needs peft.
"""

import argparse
import json
import math
import re
import sys
from pathlib import Path

import torch
from checkpoint_methods import keep_freed_memory
from memory_budget_methods import PEERS, Comparison, can_run, cells
from memory_budget_workloads import ROWS

from perfkit.formats.sizes import format_size
from perfkit.report.pictures import PALETTE, figure, to_svg

LABELS = {
    "blocks": "block checkpoints",
    "expert": "the model, rewritten",
    "compile": "torch.compile's budget",
}
FOOTNOTE = (
    "Memory and time are ratios to plain training. Drift is the distance from its weights, over the distance "
    "that they travelled. Planning is what the first three steps took beyond three later ones."
)


def budget(text: str) -> str:
    if not re.fullmatch(r"(min|\d*\.?\d+)(-exact)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a budget. Give one such as 0.4, 0.5-exact or min.")
    return text


def label(method: str) -> str:
    return LABELS.get(method, method) if method in PEERS else f"**MemoryBudget** {method.replace('-', ', ')}"


def table(results: dict) -> str:
    columns = (
        "Workload | Method | Whole peak at step time | Result | Techniques | Planning | Prediction's error"
    )
    lines = [f"| {columns} |", "|---" * 7 + "|"]
    for name in filter(results.__contains__, ROWS):
        plain, methods = results[name]["plain"], results[name]["methods"]
        title = f"{name} ({format_size(plain['peak_bytes'])}, {plain['step_s']:.2f} s)"
        for method in sorted(methods, key=lambda m: (m in PEERS, -methods[m].get("memory", 0))):
            lines.append(f"| {' | '.join([title, label(method), *cells(methods[method])])} |")
            title = ""
    return "\n".join([*lines, "", FOOTNOTE])


def picture(results: dict) -> str:
    names = list(filter(results.__contains__, ROWS))
    columns, legend = min(4, len(names)), {}
    rows = math.ceil(len(names) / columns)
    with figure(max(6, 2.7 * columns), 2.3 * rows + 0.8) as drawing:
        for at, name in enumerate(names):
            axes = drawing.add_subplot(rows, columns, at + 1, title=name, xlim=(0, 1.05))
            methods = results[name]["methods"]
            points = {m: (each["memory"], each["time"]) for m, each in methods.items() if "memory" in each}
            exact = [point for method, point in points.items() if method.endswith("-exact")]
            curve = sorted({point for method, point in points.items() if method not in PEERS} - set(exact))
            (legend["MemoryBudget"],) = axes.plot(*zip(*curve, (1, 1), strict=True), "o-", color=PALETTE[0])
            if exact:
                (legend["with exact=True"],) = axes.plot(
                    *zip(*exact, strict=True), "o", color=PALETTE[0], fillstyle="none"
                )
            for peer, marker, colour in zip(PEERS, "xsD^v", (PALETTE[-1], *PALETTE[1:]), strict=False):
                if peer in points:
                    (legend[label(peer)],) = axes.plot(*points[peer], marker, color=colour)
            axes.axhline(1, color="0.8", linewidth=0.8, zorder=0)
            axes.margins(y=0.15)
        drawing.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4)
        drawing.supxlabel("whole peak, as a share of plain training's")
        drawing.supylabel("step time on a CPU, as a multiple")
        return to_svg(drawing)


def measure(name: str, options: argparse.Namespace, results: dict) -> None:
    row = ROWS[name]
    torch.manual_seed(0)
    work = row.make("tiny" if options.tiny else "cpu")
    comparison = Comparison(work, options.rounds)
    saved = results.setdefault(name, {"methods": {}})
    saved["plain"] = {"peak_bytes": comparison.peak_bytes, "step_s": comparison.step_s}
    budgets = row.budgets if options.budgets is None else options.budgets
    peers = row.by_hand if options.peers is None else options.peers
    for method in (*budgets, *(peer for peer in peers if can_run(peer, work))):
        saved["methods"][method] = figures = comparison.measure(method)
        options.results.write_text(json.dumps(results, indent=1), "utf-8")
        print(name, method, *filter(None, cells(figures)), sep="; ", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--budgets", nargs="*", type=budget, help="each workload has a few by default")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), help="blocks and expert by default")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each method")
    parser.add_argument("--results", type=Path, help="mlruns/memory-budget.json by default")
    parser.add_argument("--picture", type=Path, help="an SVG, beside the results by default")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(ROWS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.results = options.results or Path(f"mlruns/memory-budget{'-tiny' * options.tiny}.json")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    keep_freed_memory()
    usual = [name for name, row in ROWS.items() if row.by_default and not (options.tiny and row.download)]
    for name in () if options.report else options.workloads or usual:
        measure(name, options, results)
    print(table(results))
    if results:
        (options.picture or options.results.with_suffix(".svg")).write_text(picture(results), "utf-8")


if __name__ == "__main__":
    main()
