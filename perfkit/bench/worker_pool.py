"""The ranks that a benchmark runs on: this process, or workers whose death ends only one case."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

import cloudpickle
import torch
import torch.distributed as dist

from perfkit.bench.rank_runner import CaseFailure, RankRunner
from perfkit.errors import PerfkitError

# Not multiprocessing, which would run the user's script again, and knows no class from a notebook.
_BOOTSTRAP = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
from perfkit.bench.worker_pool import serve
serve(*sys.argv[1:])
"""
_GRACE_S = 0.5


class WorkerPool:
    """This process, alone or as one rank of a group in which every rank makes the same calls."""

    def __init__(self, ranks: int = 1) -> None:
        self.ranks = ranks
        self._station = RankRunner(dist.get_rank() if ranks > 1 else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._station.clear()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's answer. What goes wrong in a station comes back as a `CaseFailure`."""
        try:
            answers = [self._station.answer(method, *arguments)] * self.ranks
        except Exception as error:
            raise CaseFailure.of(error) from error
        if self.ranks > 1:
            dist.all_gather_object(answers, answers[0])
        return answers


class Workers(WorkerPool):
    """A process for each rank, started on demand and again after one has died."""

    def __init__(self, ranks: int, device: torch.device, threads: int) -> None:
        if ranks > 1 and device.type != "cpu":
            present = torch.get_device_module(device).device_count()
            if (device.index or 0) + ranks > present:
                raise PerfkitError(
                    f"{ranks} ranks need as many devices from {device} on, and this machine has {present}. "
                    "Give fewer ranks."
                )
        self.ranks, self._device, self._threads = ranks, device, threads
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._while_running = ExitStack()

    def __exit__(self, *error: object) -> None:
        self._stop()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        try:
            order = cloudpickle.dumps((method, *arguments))
        except Exception as error:
            raise CaseFailure(f"it cannot be copied to the other ranks: {error}") from error
        if not self._processes:
            self._start()
        for connection in self._processes:
            with suppress(OSError):  # Its death is heard below.
                connection.send_bytes(order)
        return self._answers()

    def _answers(self) -> list[Any]:
        answers: dict[Connection, Any] = {}
        failures: list[CaseFailure] = []
        while waiting := [connection for connection in self._processes if connection not in answers]:
            ready = wait(waiting, _GRACE_S if failures else None)
            if not ready:  # The others are waiting for the rank that failed.
                failures[0].ended_crew = True
                break
            for connection in ready:
                assert isinstance(connection, Connection)
                try:
                    answers[connection] = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    answers[connection] = None
                    failures.insert(0, _death(self._processes[connection].wait()))
                if isinstance(answers[connection], CaseFailure):
                    failures.append(answers[connection])
        if not failures:
            return [answers[connection] for connection in self._processes]
        failure = failures[0]
        # A failure can leave collectives out of step, or a device unusable.
        spoils = self.ranks > 1 or (self._device.type != "cpu" and failure.status == "failed")
        if failure.ended_crew or (spoils and failure.status != "not applicable"):
            failure.ended_crew = True
            self._stop()
        raise failure

    def _start(self) -> None:
        meeting = os.path.join(self._while_running.enter_context(tempfile.TemporaryDirectory()), "ranks")
        environment = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        environment |= {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(self.ranks):
            ours, theirs = Pipe()
            arguments = [theirs.fileno(), rank, self.ranks, self._device, self._threads, meeting]
            with theirs:
                self._processes[ours] = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, *map(str, arguments)],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                )
        try:
            self._answers()
        except CaseFailure as failure:
            raise PerfkitError(f"The benchmark's ranks did not start ({failure}). See above.") from None

    def _stop(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            connection, process = self._processes.popitem()
            with connection, process:  # Closes both, and waits.
                pass
        self._while_running.close()


def _death(status: int) -> CaseFailure:
    if status == -signal.SIGKILL:
        return CaseFailure("its process was killed, as happens when memory runs out", "out of memory", True)
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return CaseFailure(f"its process ended ({cause})", ended_crew=True)


def serve(pipe: str, number: str, ranks: str, first_device: str, threads: str, meeting: str) -> None:
    """A worker's life."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection, rank, device = Connection(int(pipe)), int(number), torch.device(first_device)
    os.set_inheritable(connection.fileno(), False)  # Held by a compiler's helper, it would hide a death.
    torch.set_num_threads(int(threads))
    if device.type != "cpu":
        device = torch.device(device.type, (device.index or 0) + rank)
        torch.accelerator.set_device_index(device)
    if int(ranks) > 1:
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.FileStore(meeting), rank=rank, world_size=int(ranks))
    station, answer = RankRunner(rank, device), None
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(pickle.dumps(answer))
            order = connection.recv_bytes()
            try:
                answer = station.answer(*pickle.loads(order))
            except Exception as error:
                answer = CaseFailure.of(error)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
