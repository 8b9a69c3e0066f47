"""A warm start must look like any other to the test that asks for it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.tracking import python, wait_until

pytest.importorskip("mlflow")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the servers need Linux")]


@pytest.mark.parametrize("kind", ["mlflow", "cold"])
def test_a_command_gets_its_surroundings_and_gives_its_status(warm_start, monkeypatch, kind):
    warm_start(kind)
    monkeypatch.setenv("WORD", "variable")
    code = "import os, sys; print('mlflow' in sys.modules, os.getppid(), os.getcwd(), os.environ['WORD'])"
    job = python(
        "-c", f"{code}; sys.exit(sys.argv[1])", "argument", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert f"{kind != 'cold'} {os.getpid()} {os.getcwd()} variable" in (output := job.communicate()[0])
    assert "argument" in output and job.returncode == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork(warm_start, number):
    warm_start("mlflow")
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with python("-c", code, stdout=subprocess.PIPE) as job:
        fork = int(job.stdout.readline())
        job.send_signal(number)
    assert job.returncode == -number and fork != job.pid
    wait_until(lambda: not psutil.pid_exists(fork))


def test_a_command_keeps_to_its_own_cores(warm_start):
    warm_start("mlflow")
    core = max(os.sched_getaffinity(0))
    code = "import os, sys; print('mlflow' in sys.modules, os.sched_getaffinity(0))"
    job = python("-c", code, stdout=subprocess.PIPE, preexec_fn=lambda: os.sched_setaffinity(0, [core]))
    assert job.communicate()[0].strip() == f"True {{{core}}}"
