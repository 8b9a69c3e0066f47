"""Runs a function in new processes, so that a crash or a hang loses only its own result."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from perfkit.errors import PerfkitError

_OUTPUT_TAIL = 4000  # characters
_EXIT_S = 10
_PORTS = range(15_000, 32_000)  # below those that systems give to outgoing connections


class ProcessFailed(Exception):
    """A process raised, crashed or hung. `details` has its last output and its traceback."""

    def __init__(self, cause: str, details: str) -> None:
        super().__init__(cause)
        self.details = details


def run_apart(
    function: Callable[..., Any], *arguments: Any, seconds: float, ranks: int = 1, nodes: int = 1
) -> Any:
    """Runs `function` on new ranks, in a temporary folder, and returns rank 0's result."""
    context = process_context(["perfkit.cli.self_check.preload", function.__module__])
    variables = torchrun_variables(ranks, nodes) if ranks > 1 else [{}]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return run_ranks(context, variables, folder, function, *arguments, seconds=seconds)[0]


def process_context(preload: list[str]) -> Any:
    """Returns a multiprocessing context. Where it can fork, `preload` is imported once for all processes."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    return context


def free_port() -> int:
    """Returns an unused port. One that the system chose could go to a connection before a rank binds it."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise PerfkitError(f"No port from {_PORTS.start} to {_PORTS.stop} can be opened on 127.0.0.1.")


def torchrun_variables(ranks: int, nodes: int = 1) -> list[dict[str, str]]:
    """Returns the environment variables that `torchrun` would set for each rank."""
    local = ranks // nodes
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "perfkit"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(local)}
    return [
        shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % local), "GROUP_RANK": str(rank // local)}
        for rank in range(ranks)
    ]


def run_ranks(
    context: Any,
    variables: Sequence[Mapping[str, str]],
    folder: str,
    function: Callable[..., Any],
    *arguments: Any,
    seconds: float,
) -> list[Any]:
    """Runs `function` in `folder`, in one process for each item of `variables`, and returns their results.

    The first failure ends all the processes, and raises `ProcessFailed`.
    """
    # Inside a job, Lightning would take these processes for that job's ranks.
    launchers = ("SLURM_", "LSB_", "TORCHELASTIC_", "LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    ranks, processes, waiting, results = len(variables), [], {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as log_folder:
        logs = [Path(log_folder, f"rank{rank}.log") for rank in range(ranks)]
        try:
            for rank, own in enumerate(variables):
                ours, theirs = context.Pipe(duplex=False)
                job = {**inherited, **own}, folder, logs[rank], theirs, function, arguments
                processes.append(context.Process(target=_main, args=job))
                processes[-1].start()
                theirs.close()
                waiting[ours] = rank
            deadline = time.monotonic() + seconds
            while waiting:
                ready: Sequence[Any] = wait(list(waiting), max(0.0, deadline - time.monotonic()))
                rank = waiting.pop(ready[0]) if ready else min(waiting.values())
                result, cause, trace = _receive(ready, processes[rank], seconds)
                if cause is not None:
                    log = logs[rank]
                    output = log.read_text("utf-8", "replace")[-_OUTPUT_TAIL:] if log.exists() else ""
                    raise ProcessFailed(f"rank {rank}: {cause}" if ranks > 1 else cause, output + trace)
                results[rank] = result
        finally:
            for process in processes:
                process.join(_EXIT_S if len(results) == ranks else 0)
                process.kill()
                process.join()
    return [results[rank] for rank in range(ranks)]


def _receive(ready: Sequence[Any], process: Any, seconds: float) -> tuple[Any, str | None, str]:
    """Returns a process's result, the cause of its failure if it failed, and its traceback."""
    if not ready:
        return None, f"no answer within {seconds:.0f} s", ""
    try:
        return pickle.loads(ready[0].recv_bytes())
    except EOFError:
        process.join()
        return None, f"the process ended with status {process.exitcode}", ""


def _main(
    variables: dict[str, str],
    folder: str,
    log: Path,
    answer: Any,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    torch.set_num_threads(1)  # On a busy machine, OpenMP's threads would spin for each other.
    outcome: tuple[Any, str | None, str]
    try:
        outcome = function(*arguments), None, ""
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        outcome = None, cause, traceback.format_exc()
    answer.send_bytes(pickle.dumps(outcome))  # Plain pickle copies tensors, so they outlive the process.
