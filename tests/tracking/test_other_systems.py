"""Where calls that only POSIX has are missing, and where MLflow is."""

import subprocess
from pathlib import Path

import pytest

from tests.support.tracking import only_run, python, steps_of

pytestmark = pytest.mark.slow
# As `sitecustomize`, it reaches the writer too.
WITHOUT_POSIX = """
import os, select, signal, stat, subprocess

def sockets_only(*lists, usual=select.select):
    files = [file if isinstance(file, int) else file.fileno() for files in lists[:3] for file in files]
    assert all(stat.S_ISSOCK(os.fstat(file).st_mode) for file in files), "Windows selects only sockets"
    return usual(*lists)

select.select = sockets_only
for name in "set_blocking get_blocking fork setsid killpg getpgid sched_getaffinity pipe2".split():
    delattr(os, name)
for name in "SIGHUP SIGALRM SIGUSR1 SIGCHLD alarm setitimer pthread_sigmask".split():
    delattr(signal, name)
open(f"{os.getpid()}.started", "w").close()
"""
WITHOUT_MLFLOW = """
import pytest, pytorch_lightning as pl, perfkit, perfkit.lightning
import tests.tracking.conftest
from tests.support.budgets import Task, loader, rows
from tests.support.profiling import fit
from tests.support.tracking import perfkit as command

for name in perfkit.__all__:
    try:
        getattr(perfkit, name), getattr(perfkit.lightning, name)
    except perfkit.PerfkitError as error:  # It may need a newer torch.
        assert "MLflow" not in str(error)
for logger in (False, pl.loggers.CSVLogger("csv")):
    callbacks = perfkit.StepProfiler(), perfkit.ActivationCheckpointing(0.6)
    strategy = perfkit.PlacementStrategy({"": "cpu"}) if logger else "auto"
    trainer = fit(*callbacks, model=Task(), data=loader(rows(4)), logger=logger, strategy=strategy)
    assert trainer.global_step == 4
assert perfkit.load_plan("csv/lightning_logs/version_0/plans/checkpoint.json").recompute

for refused in (lambda: perfkit.mlflow_logger("e"), lambda: perfkit.load_plan("runs:/0/plans/a.json")):
    with pytest.raises(perfkit.PerfkitError, match="pip install mlflow"):
        refused()
for arguments in (["sync"], ["ui"], ["compare", "x"]):
    output, status = command(*arguments)
    assert status == 2 and "pip install mlflow" in output, output
"""


def test_a_run_is_logged_with_the_calls_that_windows_and_macos_have(client, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(WITHOUT_POSIX)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    script = """
from perfkit.tracking import spool
from perfkit.tracking.run import TrackedRun
spool._APPENDS_ARE_ATOMIC = False
with TrackedRun("portable") as run:
    for step in range(5):
        run.log_metrics({"x": step}, step)
    run.log_artifact("a.txt", "text")
    run.ids()
"""
    job = python("-W", "error", "-c", script, stderr=subprocess.PIPE)
    assert (job.communicate()[1], job.returncode) == ("", 0)
    run = only_run(client, "portable")
    assert run.info.status == "FINISHED" and steps_of(client, run, "x") == list(range(5))
    assert len(list(Path().glob("*.started"))) == 2  # The job and one writer.


def test_without_mlflow_training_works_and_what_needs_it_says_so(without_mlflow):
    job = python("-c", WITHOUT_MLFLOW, stderr=subprocess.PIPE)
    errors = job.communicate()[1]
    assert job.returncode == 0 and "could not" not in errors, errors
    assert not Path("mlruns").exists()
