"""Runs a function on real gloo ranks. They fork from one server, so a launch costs no imports."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from multiprocessing.connection import wait


def forking_server():
    """Its processes start with torch, Lightning and perfkit loaded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    return context


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(environment, folder, answer, function, arguments):
    import torch

    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    answer.send_bytes(pickle.dumps(outcome))  # Plain pickle copies tensors, so they outlive the rank.


def on_ranks(count, function, *arguments, seconds=180):
    """Each rank's result. `function` is a module's own, and finds the variables that `torchrun` sets."""
    context = forking_server()
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_RUN_ID": "test",
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    processes, waiting, results = [], {}, {}
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            job = (environment, os.getcwd(), theirs, function, arguments)
            processes.append(context.Process(target=_rank_main, args=job))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        deadline = time.monotonic() + seconds
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} gave no answer in {seconds} s"
            rank = waiting.pop(ready[0])
            succeeded, results[rank] = pickle.loads(ready[0].recv_bytes())
            assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    finally:
        for process in processes:
            process.join(0 if waiting else 5)
            process.kill()
    return [results[rank] for rank in range(count)]
