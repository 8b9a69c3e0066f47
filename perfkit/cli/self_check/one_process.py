"""The checks that run in one process. Each returns what it found, and raises if that is wrong."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import perfkit
from perfkit._torch.contracts import checks_of
from perfkit._torch.features import FEATURES, why_too_old
from perfkit.cli.self_check import models
from perfkit.cli.self_check.models import Task, Weights, fit
from perfkit.cli.self_check.verdicts import ROUNDING, Skipped, difference, expect, expect_same, without_tf32
from perfkit.core.devices import can_autocast

_BUDGET = 0.6


def contracts() -> str:
    """Checks what perfkit assumes of torch's private names."""
    usable = (needs for feature, needs in FEATURES.items() if not why_too_old(feature))
    names = dict.fromkeys(name for needs in usable for name in needs.contracts)
    checks = [check for name in names for check in checks_of(name)]
    for check in checks:
        try:
            check()
        except Exception as error:
            raise RuntimeError(f"{check.__name__} failed with {error!r}") from error
    return f"{len(checks)} assumptions hold"


def _same_or_unrepeatable(weights: Weights, plain: Weights, train_plainly: Callable[[], Weights]) -> str:
    """Expects equal weights. If two plain runs differ too, as on some kernels, allows ten times that."""
    if difference(weights, plain) and (noise := difference(train_plainly(), plain)):
        return f"{expect_same(weights, plain, 10 * noise)} (two plain runs differ by {noise:.0e})"
    return expect_same(weights, plain)


def profiler(accelerator: str) -> str:
    """Checks that `StepProfiler` measures each figure, and changes no weight."""
    train, callback = partial(fit, models.resnet, 12, accelerator=accelerator), perfkit.StepProfiler()
    verdict = _same_or_unrepeatable(train(callbacks=[callback]), train(), train)
    for name in ("step_ms", "forward_ms", "backward_ms", "peak_mib", "activation_mib", "tflops"):
        expect(callback.summary.get(f"summary/{name}", 0) > 0, f"it measured no {name}")
    step_ms, peak_mib = callback.summary["summary/step_ms"], callback.summary["summary/peak_mib"]
    return f"{verdict}; a step takes {step_ms:.1f} ms and {peak_mib:.0f} MiB"


def checkpointing(
    accelerator: str, make: Callable[[], Task], verify: bool = False, **options: Any
) -> str | Skipped:
    """Checks that `ActivationCheckpointing` meets its budget, and changes no weight."""
    if options.get("precision") and not can_autocast(torch.device(accelerator), torch.bfloat16):
        return Skipped("the device has no bfloat16")
    without_tf32()
    train = partial(fit, make, 7, accelerator=accelerator, **options)
    profilers = perfkit.StepProfiler(), perfkit.StepProfiler()
    callback = perfkit.ActivationCheckpointing(budget=_BUDGET, verify=verify)
    plain = train(callbacks=[profilers[0]])
    weights = train(callbacks=[profilers[1], callback])
    if options.get("benchmark"):  # cuDNN's search may choose other kernels in each run.
        verdict = expect_same(weights, plain, 10 * ROUNDING)
    else:
        verdict = _same_or_unrepeatable(weights, plain, train)
    expect(callback.plan and callback.plan.recompute, "it recomputed nothing")
    plain_mib, planned_mib = (each.summary["summary/activation_mib"] for each in profilers)
    share = planned_mib / plain_mib
    expect(share <= 1.05 * _BUDGET, f"it took {share:.2f} of the activations under budget={_BUDGET}")
    return f"{verdict}, at {share:.2f} of the activations"


def placement(devices: list[str]) -> str:
    """Checks that a given placement runs layers on both devices, and trains as one device does."""
    without_tf32()
    strategy = perfkit.PlacementStrategy({"": devices[0], "net.2": devices[-1], "net.6": devices[-1]})
    used = set()

    def watched() -> Task:
        task = models.convnet()
        for layer in task.net.children():
            layer.register_forward_hook(lambda layer, inputs, output: used.add(str(output.device)))
        return task

    weights = fit(watched, accelerator="cpu", strategy=strategy)
    expect(used == {devices[0], devices[-1]}, f"its layers ran on {sorted(used)}")
    return expect_same(weights, fit(models.convnet, accelerator="cpu"), ROUNDING)


def placement_search(devices: list[str]) -> str:
    """Checks that `placement="auto"` makes a plan, and trains as one device does."""
    without_tf32()
    strategy = perfkit.PlacementStrategy("auto", devices=devices)
    weights = fit(models.convnet, accelerator="cpu", strategy=strategy)
    expect(strategy.plan and strategy.plan.predicted_ms, "it made no plan")
    return expect_same(weights, fit(models.convnet, accelerator="cpu"), ROUNDING)


def placement_tuner(devices: list[str]) -> str:
    """Checks that `PlacementTuner` times placements, and trains as one device does."""
    without_tf32()
    strategy = perfkit.PlacementStrategy({"": devices[0], "net.2": devices[-1]}, devices=devices)
    tuner = perfkit.PlacementTuner(trials=2, steps_per_trial=1)
    weights = fit(models.convnet, 14, accelerator="cpu", strategy=strategy, callbacks=[tuner])
    return f"{expect_same(weights, fit(models.convnet, 14, accelerator='cpu'), ROUNDING)}, {trials_of(tuner)}"


def trials_of(tuner: perfkit.PlacementTuner) -> str:
    """Says how many trials the tuner ran, and fails the check if it ran none."""
    count = len(tuner.state.rows) if tuner.state else 0
    expect(count, "it timed no placement")
    return f"after {count} trial{'s' * (count > 1)}"


def layer_benchmark(device: str) -> str:
    """Checks that `benchmark` times a layer."""
    layer = torch.nn.Linear(256, 256, device=device)
    result = perfkit.benchmark(layer, torch.randn(64, 256, device=device), runs=3)
    expect(result.wall.median_ms > 0, "it measured no time")
    return f"a linear layer takes {result.wall.median_ms:.3f} ms"


def logger() -> str:
    """Checks that a run reaches MLflow. The store is in the check's temporary folder, never the user's."""
    from mlflow import MlflowClient

    uri = "sqlite:///mlflow.db"
    ours = perfkit.mlflow_logger("check", tracking_uri=uri)
    callback = perfkit.ActivationCheckpointing(budget=_BUDGET)
    fit(models.transformer, accelerator="cpu", logger=ours, callbacks=[perfkit.StepProfiler(), callback])
    run = MlflowClient(uri).get_run(str(ours.run_id))
    expect(run.info.status == "FINISHED", f"the run ended as {run.info.status}")
    expect("summary/step_ms" in run.data.metrics, "the run has no summary")
    expect(MlflowClient(uri).list_artifacts(run.info.run_id, "plans"), "the run has no plan")
    return f"{len(run.data.metrics)} metrics and a plan arrived"
