"""Every kind of file that perfkit reads: its sample, and a function that reads it and puts it to use."""

import shutil
from pathlib import Path

from perfkit import BenchmarkReport, BenchmarkResult, load_plan
from perfkit.formats.bench_config import SweepConfig
from perfkit.formats.files import read_json
from perfkit.formats.graph import StepGraph
from perfkit.formats.kernel import KernelTimes
from perfkit.formats.step_profile import StepProfile
from perfkit.formats.tuning_state import TuningState
from perfkit.layer_parallel.planning.deeppool import read_profile
from perfkit.placement.commands.placement_files import read_placement
from perfkit.placement.commands.sources import load_source
from perfkit.placement.planning.optimizers import make_optimizer
from perfkit.profiler.report.profile_tables import profile_text
from perfkit.tracking.manifests import CheckpointManifest, ModelManifest
from perfkit.tracking.run_folders import RunNote
from perfkit.tracking.spool import SpoolHeader

SAMPLES = Path(__file__).parents[1] / "samples"
NET, DEVICES = SAMPLES / "net.json", SAMPLES / "device-graph-v1.json"


def _plan(path):
    plan = load_plan(path)
    assert plan.from_data(plan.model_dump(mode="json"), "again") == plan
    return str(plan), plan.to_json()


def _simulated(source):
    """With the layers on each device in turn, so that every link is used."""
    problem = source.problem
    count = len(problem.hardware.devices)
    outcome = problem.simulate({name: at % count for at, name in enumerate(problem.graph.owners())})
    assert 0 <= outcome.makespan_ms < float("inf") and min(outcome.peak_bytes) >= 0
    return outcome.makespan_ms, outcome.peak_bytes, problem.hardware.names()


def _model(path):
    return _simulated(load_source(str(path), DEVICES, None, None))


def _run_config(path):
    for named in (NET, DEVICES):
        shutil.copy(named, ".")
    source = load_source(str(path), None, None, None)
    optimizer = make_optimizer(source.config.optimizer, source.config.search_options or {}, str(path))
    return _simulated(source), source.problem.genes, repr(optimizer), source.config.seed


def _placement(path):
    problem = load_source(str(NET), DEVICES, None, None).problem
    return problem.simulate(read_placement(path, problem.graph.owners(), 2, of_net=True)).makespan_ms


READERS = {
    "checkpoint-plan-v1.json": _plan,
    "memory-plan-v1.json": _plan,
    "placement-plan-v1.json": _plan,
    "parallel-plan-v1.json": _plan,
    "step-graph-v1.json": lambda path: (_model(path), len(StepGraph.load(path).ops)),
    "net.json": _model,
    "device-graph-v1.json": lambda path: _simulated(load_source(str(NET), Path(path), None, None)),
    "run-config.json": _run_config,
    "placement.json": _placement,
    "bench-config-v1.json": lambda path: SweepConfig.from_data(read_json(path), str(path)).to_json(),
    "bench-results-v1.json": lambda path: BenchmarkReport.load(path).to_csv(),
    "benchmark-v1.json": lambda path: str(BenchmarkResult.load(path)),
    "kernel-times-v1.json": lambda path: KernelTimes.load(path).to_json(),
    "step-profile.json": lambda path: profile_text(StepProfile.load(path)),
    "tuning-state-v1.json": lambda path: TuningState.load(path).to_json(),
    "spool-v1/header.json": lambda path: SpoolHeader.load(path).to_json(),
    "checkpoint-manifest-v1.json": lambda path: CheckpointManifest.load(path).to_json(),
    "model-manifest-v1.json": lambda path: ModelManifest.load(path).to_json(),
    "run-note-v1.json": lambda path: RunNote.load(path).to_json(),
    "small.prof": lambda path: read_profile(path).times,
}
JSON_SAMPLES = [name for name in READERS if name.endswith(".json")]
