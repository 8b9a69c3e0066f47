"""Times every callback, strategy and command from start to finish, on a small and a large input.

    python benchmarks/every_interface.py [ROW ...] [--size small] [--cpu-time]

Each fit and command runs once, in new processes with one thread each, and with an empty cache of perfkit's.
A fit is shown beside plain Lightning, DDP or the stock logger. A command is shown beside the imports that
it cannot avoid. `--cpu-time` is for a busy machine. It counts every process, and so all ranks and the writer.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from every_interface_commands import COMMANDS, Skipped, run_to_the_end
from every_interface_fits import FITS, cpu_seconds, time_fit

from perfkit.cli.self_check.processes import ProcessFailed, process_context, run_ranks, torchrun_variables
from perfkit.tracking.installed import has_mlflow
from perfkit.tracking.store import Store

SIZES = ("small", "large")
FIT_COLUMNS = ("Fit", "Model", "Set-up", "First steps add", "Steady step", "Saving", "End of `fit`")
COMMAND_COLUMNS = ("Command", "Small input", "Large input", "Its imports alone")


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def show_header(columns: tuple[str, ...]) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def duration(seconds: float) -> str:
    ms = 1000 * max(0, seconds)
    return f"{seconds:.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"


def show_fits(names: list[str], size: str, cpu_time: bool) -> Iterator[ProcessFailed]:
    """Prints each fit after its peer, and yields the failures."""
    context, steady = process_context(["every_interface_fits"]), {}
    for name, fit in FITS.items():
        is_asked = name in names or any(FITS[other].peer == name for other in names)
        if not is_asked or (fit.needs_mlflow and not has_mlflow()):
            continue
        variables = torchrun_variables(fit.ranks) if fit.ranks > 1 else [{}]
        try:
            ranks = run_ranks(context, variables, os.getcwd(), time_fit, name, size, cpu_time, seconds=600)
        except ProcessFailed as failure:
            yield failure
            continue
        seconds = {phase: (sum if cpu_time else max)(rank[phase] for rank in ranks) for phase in ranks[0]}
        cells, steady[name] = (
            {phase: duration(each) for phase, each in seconds.items()},
            seconds["steady step"],
        )
        if fit.peer in steady:
            cells["steady step"] += f" ({steady[name] / steady[fit.peer]:.2f}×)"
        show(name if fit.peer else f"**{name}**", size, *cells.values())


def timed(run: Callable[[list[str]], None], arguments: list[str], cpu_time: bool) -> str:
    clock = cpu_seconds if cpu_time else time.perf_counter
    start = clock()
    run(arguments)
    return duration(clock() - start)


@functools.cache
def import_time(modules: str, cpu_time: bool) -> str:
    return timed(run_to_the_end, ["-c", f"import {modules}, os; os._exit(0)"], cpu_time)


def show_commands(names: list[str], sizes: list[str], cpu_time: bool) -> Iterator[ProcessFailed]:
    for name in names:
        command, cells = COMMANDS[name], dict.fromkeys(SIZES, "")
        for size in (size for size in sizes if getattr(command, size)):
            try:
                command.prepare(size)
                cells[size] = timed(command.run, ["-m", "perfkit", *command.arguments(size)], cpu_time)
            except Skipped as reason:
                cells[size] = f"skipped: {reason}"
            except subprocess.CalledProcessError as error:
                cells[size] = "failed"
                yield ProcessFailed(str(error), error.stderr)
        show(f"`{command.small.split()[0]}`", *cells.values(), import_time(command.imports, cpu_time))


@contextlib.contextmanager
def in_a_scratch_folder() -> Iterator[None]:
    """Gives the processes that are started a store and caches of their own, and the models to import."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        paths = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(
            PYTHONPATH=os.pathsep.join(paths),
            MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlruns/mlflow.db",
            MLFLOW_DISABLE_TELEMETRY="true",
            PERFKIT_CACHE=f"{folder}/cache/perfkit",
            XDG_CACHE_HOME=f"{folder}/cache",
            OMP_NUM_THREADS="1",
        )
        if has_mlflow():
            Store.chosen().create()
        yield


def main() -> int:
    rows = [*FITS, *COMMANDS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}; or fits, or commands")
    parser.add_argument("--size", choices=SIZES, help="both by default")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    groups = {"fits": FITS, "commands": COMMANDS}
    names = [name for row in options.rows or rows for name in groups.get(row, [row])]
    if unknown := set(names) - set(rows):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    sizes, failures = [options.size] if options.size else list(SIZES), []
    with in_a_scratch_folder():
        if fits := [name for name in names if name in FITS]:
            show_header(FIT_COLUMNS)
            for size in sizes:
                failures += show_fits(fits, size, options.cpu_time)
        if commands := [name for name in names if name in COMMANDS]:
            show_header(COMMAND_COLUMNS)
            failures += show_commands(commands, sizes, options.cpu_time)
    for failure in failures:
        print(f"\nFailed: {failure}\n{failure.details}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
