"""`perfkit check`, the GPU benchmarks' script, and what must run without MLflow."""

import json
import os
import subprocess
import sys
import time
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from typer.testing import CliRunner

from perfkit._torch.features import why_too_old
from perfkit.cli import build_app
from perfkit.cli.self_check import models, one_process, suite
from perfkit.cli.self_check.verdicts import CheckFailed
from perfkit.recompute import tape
from tests.support.ranks import on_ranks
from tests.support.tracking import ready_store

ROOT = Path(__file__).parents[2]
TEST_FILES = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("tests/**/conftest.py")]
IMPORT_EACH = """
import importlib, sys, pytest
sys.path.append("benchmarks")
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except pytest.skip.Exception:
        print(name)
"""


@pytest.fixture
def without_mlflow(without_mlflow):
    """The variables of a process in which MLflow cannot be found."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_every_check_passes_or_says_why_it_is_skipped(without_mlflow):
    command, variables = [sys.executable, "-m", "perfkit", "check", "--json"], {"SLURM_NTASKS": "4"}
    done = subprocess.run(command, env=without_mlflow | variables, stdout=subprocess.PIPE, text=True)
    report = json.loads(done.stdout)
    assert [check for check in report["checks"] if check["status"] == "failed"] == []
    assert done.returncode == 0
    passed = " ".join(check["name"] for check in report["checks"] if check["status"] == "passed")
    features = ["StepProfiler", "ActivationCheckpointing", "PlacementStrategy", "benchmark"]
    acts = ("tiled_loss", "release_gradients", "step_in_backward", "microbatches", "after an OOM")
    acts += ("shard_optimizer",)
    features += [f", {act}" for act in acts]
    features += [name for name in ("PipelineStrategy", "LayerParallelStrategy") if not why_too_old(name)]
    assert all(feature in passed for feature in features)
    assert report["checks"][-1]["detail"] == "MLflow is not installed"
    assert report["packages"]["torch"] == torch.__version__ and not Path("mlruns").exists()


@pytest.mark.slow
def test_the_loggers_check_leaves_the_users_store_alone(monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///" + os.path.abspath("users.db"))
    ready_store(".")
    assert "a plan arrived" in one_process.logger() and not os.path.exists("users.db")


@pytest.mark.slow
def test_failures_crashes_and_hangs_get_a_line_each_and_status_1(monkeypatch):
    on_ranks(1, str)  # Starts the forking server that other tests share, with their modules.
    checks = [
        suite.Check("raises", partial(int, "x")),
        suite.Check("crashes", partial(os._exit, 7)),
        suite.Check("hangs", partial(time.sleep, 600), ranks=2),
        suite.Check("waits", str, "it needs a GPU"),
        suite.Check("works", partial(str, "fine")),
    ]
    monkeypatch.setattr(suite, "checks_for", lambda devices: checks)
    monkeypatch.setattr(suite, "run", partial(suite.run, seconds=2))
    result = CliRunner().invoke(build_app(), ["check"])
    assert result.exit_code == 1
    assert result.stdout.splitlines()[3:10] == [
        "failed  raises: ValueError: invalid literal for int() with base 10: 'x'",
        "failed  crashes: the process ended with status 7",
        "failed  hangs: rank 0: no answer within 2 s",
        "skipped waits: it needs a GPU",
        "passed  works: fine",
        "",
        "1 passed, 3 failed, 1 skipped",
    ]


@pytest.mark.slow
def test_a_wrong_replay_fails_its_check(monkeypatch, request):
    request.addfinalizer(partial(torch.use_deterministic_algorithms, False))
    monkeypatch.setattr(one_process, "without_tf32", lambda: None)
    unpack = tape.Tape.unpack
    monkeypatch.setattr(
        tape.Tape, "unpack", lambda *args: (t := unpack(*args)) * (1.001 if t.is_floating_point() else 1)
    )
    with pytest.raises(CheckFailed, match="the weights end"):
        one_process.checkpointing("cpu", models.resnet)


def test_one_gpu_still_gets_placement_and_two_ranks():
    one, two = (
        [c for c in suite.checks_for(gpus) if not c.skip_reason]
        for gpus in (["cuda:0"], ["cuda:0", "cuda:1"])
    )
    assert "PlacementStrategy on cpu and cuda:0" in [check.name for check in one]
    assert {"gloo" in check.name for check in one if check.ranks == 2} == {True}
    assert {"nccl" in check.name for check in two if check.ranks == 2} == {True}


@pytest.mark.cuda
def test_every_check_passes_on_the_gpus():
    assert "ActivationCheckpointing on cuda" in python("-m", "perfkit", "check")


@pytest.mark.slow
def test_the_gpu_benchmarks_run_at_toy_sizes(without_mlflow):
    python(ROOT / "benchmarks" / "gpu.py", "--tiny", env=without_mlflow)
    jobs = json.loads(Path("gpu.json").read_text("utf-8"))["jobs"]
    assert jobs["resnet50"]["bit-identical"] == jobs["gpt2"]["bit-identical"] == "True"
    assert "predicted" in jobs["placement"]["auto"] and "StepProfiler" in jobs["profiler"]["host-bound step"]


@pytest.mark.slow
def test_the_cuda_tests_and_the_benchmarks_load_without_mlflow(without_mlflow):
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in TEST_FILES}
    scripts = [path.stem for path in (ROOT / "benchmarks").glob("*.py")]
    skipped = python("-c", IMPORT_EACH, *scripts, *modules, env=without_mlflow, cwd=ROOT).split()
    with_cuda_tests = {
        name
        for name, path in modules.items()
        if "simulated_devices" in name or "mark.cuda" in path.read_text("utf-8")
    }
    assert "tests.simulated_devices.test_strategy" in with_cuda_tests
    assert skipped and set(skipped) <= modules.keys() - with_cuda_tests


def test_no_dependency_has_an_upper_bound_and_each_has_a_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {Requirement(line).name for line in lines if not line.startswith("#")}
    required = list(map(Requirement, project["dependencies"]))
    assert {bound.operator for requirement in required for bound in requirement.specifier} == {">="}
    extras = (Requirement(text) for extra in project["optional-dependencies"].values() for text in extra)
    assert {requirement.name for requirement in (*required, *extras)} <= pinned
