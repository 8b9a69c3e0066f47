"""Compares the time of two checkouts' tests, on Linux.

    python benchmarks/suite_time.py OLD_CHECKOUT NEW_CHECKOUT

A shared machine's speed drifts by more than the difference of interest. So both suites start at once and
take turns of about a second, and each one's time is the sum of its turns. A sleep that lasts into the other's
turn is undercounted, and a test that reads the clock may fail. Run each suite once before, for its caches.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# As a subreaper it adopts the tests' orphans, so that they are paused too.
KEEPER = (
    "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); subprocess.call(sys.argv[1:])"
)


@dataclass
class Suite:
    checkout: Path
    turn_s: float
    log: Path
    seconds: float = 0.0
    process: psutil.Popen | None = None
    paused: list[psutil.Process] = field(default_factory=list)

    def start(self) -> psutil.Popen:
        variables = {"PYTHONPATH": self.checkout}
        pytest = Path(sys.executable).with_name("pytest")
        command = [sys.executable, "-c", KEEPER, pytest, "-q", "--basetemp", self.log.with_suffix("")]
        with self.log.open("w") as log:
            return psutil.Popen(
                command, cwd=self.checkout, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT
            )

    def resume(self) -> None:
        while self.paused:
            with contextlib.suppress(psutil.Error):
                self.paused.pop().resume()

    def pause(self) -> None:
        seen = set()
        while new := [child for child in self.process.children(recursive=True) if child.pid not in seen]:
            for child in new:
                seen.add(child.pid)
                with contextlib.suppress(psutil.Error):
                    if child.status() != psutil.STATUS_STOPPED:  # Its test has stopped it, and will go on.
                        child.suspend()
                        self.paused.append(child)

    def take_turn(self, is_alone: bool) -> bool:
        """Returns whether it has ended."""
        self.process = self.process or self.start()
        self.resume()
        started = time.monotonic()
        try:
            self.process.wait(None if is_alone else self.turn_s)
        except psutil.TimeoutExpired:
            self.pause()
            return False
        finally:
            self.seconds += time.monotonic() - started
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--expected", type=float, default=0.7, help="the ratio at which both end together")
    options = parser.parse_args()
    old = Suite(options.old.resolve(), 1.0, Path("old.log").resolve())
    new = Suite(options.new.resolve(), options.expected, Path("new.log").resolve())
    running = [old, new]
    try:
        while running:
            running = [suite for suite in running if not suite.take_turn(len(running) == 1)]
    finally:
        for suite in running:
            suite.resume()
    for suite in (old, new):
        print(f"{suite.checkout}: {suite.seconds:.0f} s ({suite.log.read_text().splitlines()[-1]})")
    print(f"ratio: {new.seconds / old.seconds:.3f}")


if __name__ == "__main__":
    main()
