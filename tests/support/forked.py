"""Runs a script or a module in a process of its own, without the seconds that importing torch takes."""

import atexit
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from tests.support.ranks import forking_server


def _main(arguments, environment, folder, outputs):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    atexit._clear()  # The server's.
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.


def forked_python(*arguments, status=0):
    context = forking_server()
    arguments = list(map(str, arguments))
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        outputs = [out.name, err.name]
        process = context.Process(target=_main, args=(arguments, dict(os.environ), os.getcwd(), outputs))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        result = CompletedProcess(arguments, process.exitcode, *(Path(path).read_text() for path in outputs))
    assert result.returncode == status, result.stdout[-8000:] + result.stderr[-4000:]
    return result
