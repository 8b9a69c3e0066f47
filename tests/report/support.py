"""Runs with known figures, written as perfkit's logger would write them."""

import random
from pathlib import Path

import pytest

from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.report.runs import RunRecord

entities = pytest.importorskip("mlflow.entities")

NASTY = "=SUM(A1) <script>document.title='ran'</script>'\"`%[bold]$x$\x1b[2J"
SAMPLES = Path(__file__).parents[1] / "samples"


def summary(step_ms, peak_mib=400, *, batch=32, noise=0.01, forward_ms=None):
    forward_ms = 0.3 * step_ms if forward_ms is None else forward_ms
    medians = {
        "step_ms": step_ms,
        "forward_ms": forward_ms,
        "backward_ms": step_ms - forward_ms,
        "samples_per_s": 1000 * batch / step_ms,
    }
    ends = {"": 1, "_low": 1 - noise, "_high": 1 + noise}
    figures = {key + end: value * factor for key, value in medians.items() for end, factor in ends.items()}
    return {f"summary/{key}": value for key, value in (figures | {"peak_mib": peak_mib}).items()}


def checkpoint_plan(**changes):
    return CheckpointPlan.load(SAMPLES / "checkpoint-plan-v1.json").model_copy(update=changes)


def memory_plan(**changes):
    return MemoryPlan.load(SAMPLES / "memory-plan-v1.json").model_copy(update=changes)


def placement_plan(cut, layers=6):
    placement = {f"blocks.{index}": int(index >= cut) for index in range(layers)}
    return PlacementPlan(model="Net", devices=["cuda:0", "cuda:1"], placement=placement)


def add_run(
    client,
    experiment,
    name,
    metrics=(),
    params=(),
    *,
    files=(),
    series=(),
    status="FINISHED",
    start=None,
    parent=None,
):
    """`series` maps a key to its steps and values."""
    found = client.get_experiment_by_name(experiment)
    experiment_id = found.experiment_id if found else client.create_experiment(experiment, _artifacts(client))
    start = start or len(client.search_runs([experiment_id])) + 1
    tags = {"mlflow.parentRunId": parent} if parent else None
    run_id = client.create_run(experiment_id, start, tags, run_name=name).info.run_id
    points = [entities.Metric(key, value, 0, 0) for key, value in dict(metrics).items()]
    points += [
        entities.Metric(key, value, step, step) for key, own in dict(series).items() for step, value in own
    ]
    client.log_batch(run_id, points, [entities.Param(key, str(value)) for key, value in dict(params).items()])
    for path, text in dict(files).items():
        client.log_text(run_id, text, path)
    client.set_terminated(run_id, status)
    return run_id


def _artifacts(client):
    database = client.tracking_uri.removeprefix("sqlite:///")
    return (Path(database).parent / "artifacts").as_uri() if database != client.tracking_uri else None


def sweep_records(count):
    """Runs with long names that crowd together, as a sweep's do."""
    draws, runs = random.Random(0), []
    for index in range(count):
        batch, budget = draws.choice([16, 32, 64]), draws.choice([1.0, 0.8, 0.6, 0.4])
        precision = draws.choice(["32-true", "bf16-mixed"])
        ms = (
            (20 + 3 * batch)
            * (1.5 - budget / 2)
            * draws.uniform(0.95, 1.05)
            * (0.8 if "bf" in precision else 1)
        )
        metrics = summary(ms, 60 + 5 * batch * budget, batch=batch) | {
            "train_loss": draws.choice([1, 1, 1.5])
        }
        params = {"batch_size": str(batch), "budget": str(budget), "precision": precision}
        runs.append(RunRecord(f"{index:032x}", f"trial-{index}-{precision}", "FINISHED", params, metrics))
    return runs
