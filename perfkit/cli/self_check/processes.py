"""Runs a function in processes of its own, so that a crash or a hang costs only its result."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from perfkit._torch import compiler

_LAST_WORDS = 4000  # characters
_EXIT_S = 10


class ProcessFailed(Exception):
    """Its text is the cause, in one line. `details` has the traceback and the last output."""

    def __init__(self, cause: str, details: str) -> None:
        super().__init__(cause)
        self.details = details


def run_apart(
    function: Callable[..., Any], *arguments: Any, seconds: float, ranks: int = 1, nodes: int = 1
) -> Any:
    """Rank 0's result. Ranks find the variables that `torchrun` sets, and work in a temporary folder."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:  # Only the first process then waits for the imports.
        context.set_forkserver_preload([function.__module__, compiler.MODULE])
    processes, waiting, results = [], {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for rank, variables in enumerate(_variables(ranks, nodes)):
                ours, theirs = context.Pipe(duplex=False)
                job = rank, variables, folder, theirs, function, arguments
                processes.append(context.Process(target=_main, args=job))
                processes[-1].start()
                theirs.close()
                waiting[ours] = rank
            deadline = time.monotonic() + seconds
            while waiting:
                ready: Sequence[Any] = wait(list(waiting), max(0.0, deadline - time.monotonic()))
                rank = waiting.pop(ready[0]) if ready else min(waiting.values())
                result, cause, trace = _answer(ready, processes[rank], seconds)
                if cause is not None:
                    log = Path(folder, f"rank{rank}.log")
                    output = log.read_text("utf-8", "replace")[-_LAST_WORDS:] if log.exists() else ""
                    raise ProcessFailed(f"rank {rank}: {cause}" if ranks > 1 else cause, output + trace)
                results[rank] = result
        finally:
            for process in processes:
                process.join(_EXIT_S if len(results) == ranks else 0)
                process.kill()
                process.join()
    return results[0]


def _answer(ready: Sequence[Any], process: Any, seconds: float) -> tuple[Any, str | None, str]:
    if not ready:
        return None, f"no answer within {seconds:.0f} s", ""
    try:
        return pickle.loads(ready[0].recv_bytes())
    except EOFError:
        process.join()
        return None, f"the process ended with status {process.exitcode}", ""


def _variables(ranks: int, nodes: int) -> list[dict[str, str]]:
    # Inside a job, Lightning would take these processes for that job's ranks.
    launchers = ("SLURM_", "LSB_", "TORCHELASTIC_", "LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE")
    shared = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    if ranks == 1:
        return [shared]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    local = ranks // nodes
    shared |= {"TORCHELASTIC_RUN_ID": "perfkit", "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(local)}
    return [
        shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % local), "GROUP_RANK": str(rank // local)}
        for rank in range(ranks)
    ]


def _main(
    rank: int,
    variables: dict[str, str],
    folder: str,
    answer: Any,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    log = os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    torch.set_num_threads(1)  # On a busy machine, OpenMP's threads would spin for each other.
    outcome: tuple[Any, str | None, str]
    try:
        outcome = function(*arguments), None, ""
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        outcome = None, cause, traceback.format_exc()
    answer.send_bytes(pickle.dumps(outcome))  # Plain pickle copies tensors, so they outlive the process.
