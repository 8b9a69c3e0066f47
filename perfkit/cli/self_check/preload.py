"""Imported by the process that the checks fork from, so that none of them waits for these imports."""

import contextlib
import gc
from importlib import import_module

import perfkit
from perfkit._torch import compiler
from perfkit._torch.extensions import extension_names
from perfkit.core.collector import without_collecting

with without_collecting():
    # What fails here fails again in the check that needs it, which reports the error.
    for _name in perfkit.__all__:
        with contextlib.suppress(Exception):
            getattr(perfkit, _name)
    with contextlib.suppress(Exception):
        import_module(compiler.MODULE)
        import_module("numba.core.registry").cpu_target.target_context.refresh()  # as a first kernel would
        extension_names()  # It reads each loaded library once.
    gc.freeze()
