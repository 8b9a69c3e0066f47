"""Names, signatures, flags, keys and formats that have been released may be added to, and never changed."""

import json
import pkgutil
from importlib import import_module

import pytest

import perfkit
import perfkit.formats
import perfkit.lightning
from perfkit.formats.files import Document
from tests.support.profiling import PARTS, fit, loader
from tests.support.readers import JSON_SAMPLES, SAMPLES
from tests.surface.describe import PINNED, _signature, describe


def test_the_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(describe())
    assert not pinned - found, "Users rely on these."
    assert not found - pinned, "If these are meant to stay, run: python -m tests.surface.describe --write"


@pytest.mark.parametrize("name", ["LayerParallelStrategy", "PipelineStrategy", "PlacementStrategy"])
def test_both_packages_strategies_take_the_same_arguments(name):
    assert _signature(getattr(perfkit.lightning, name)) == _signature(getattr(perfkit, name))


def test_the_documented_methods():
    plans = perfkit.CheckpointPlan, perfkit.PlacementPlan, perfkit.ParallelPlan, perfkit.BenchmarkResult
    report = perfkit.BenchmarkReport
    assert {_signature(method) for method in (report.load, *(plan.save for plan in plans))} == {"(path)"}
    plain = perfkit.StepProfiler.report, report.to_dataframe, report.to_csv, report.to_svg, report.print
    assert set(map(_signature, plain)) == {"()"}
    assert perfkit.ActivationCheckpointing().plan is perfkit.PlacementTuner().plan is None


def test_the_keys_of_a_profiled_fit():
    profiler = perfkit.StepProfiler(length_fn=lambda batch: 8, peak_tflops=1)
    keys = set(fit(profiler, data=loader(120)).logger.points)
    times = [f"{part}_ms" for part in ("step", *PARTS)]
    rates = ["samples_per_s", "tokens_per_s", "tflops", "mfu"]
    once = [
        "step_p95_ms",
        "step_mean_ms",
        "peak_mib",
        "steady_peak_mib",
        "activation_mib",
        "batches",
        "samples",
        "steady_batches",
    ]
    once += [f"{part}_s" for part in ("fit", "startup", "training", "validation", "saving")]
    once += [f"{part}_mean_ms" for part in PARTS]
    once += [name + end for name in (*times, *rates) for end in ("", "_low", "_high")]
    groups = {"time": times, "throughput": rates, "memory": ["peak_mib", "activation_mib"], "summary": once}
    assert keys == {"train_loss", "epoch"} & keys | {f"{it}/{name}" for it in groups for name in groups[it]}


def test_each_version_of_each_format_has_a_sample_that_is_read():
    def kinds(base):
        for kind in base.__subclasses__():
            yield from (kind, *kinds(kind))

    for module in pkgutil.iter_modules(perfkit.formats.__path__):
        import_module(f"perfkit.formats.{module.name}")
    samples = [json.loads((SAMPLES / name).read_bytes()) for name in JSON_SAMPLES]
    assert {(sample["format"], sample["version"]) for sample in samples if "format" in sample} == {
        (kind.format_name(), version + 1)
        for kind in kinds(Document)
        for version in range(kind.model_fields["version"].default)
    }
