"""Runs a function on real gloo ranks. They fork from one server, so a launch costs no imports."""

import os

from perfkit.cli.self_check.processes import ProcessFailed, process_context, run_ranks, torchrun_variables
from perfkit.cli.self_check.processes import free_port as free_port


def forking_server():
    """Returns a multiprocessing context whose processes start with torch, Lightning and perfkit loaded."""
    return process_context(["tests.support.preloaded"])


def on_ranks(count, function, *arguments, seconds=180):
    """Returns each rank's result. `function` is a module's own, and finds `torchrun`'s variables."""
    variables = [own | {"GLOO_SOCKET_IFNAME": "lo"} for own in torchrun_variables(count)]
    try:
        return run_ranks(forking_server(), variables, os.getcwd(), function, *arguments, seconds=seconds)
    except ProcessFailed as failure:
        raise AssertionError(f"{failure}\n{failure.details}") from None
