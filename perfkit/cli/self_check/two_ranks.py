"""The checks that run on each of two ranks. `where` holds the Trainer's arguments for those ranks."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from pytorch_lightning.strategies import DDPStrategy

import perfkit
from perfkit.cli.self_check import models
from perfkit.cli.self_check.models import fit
from perfkit.cli.self_check.one_process import trials_of
from perfkit.cli.self_check.verdicts import ROUNDING, expect, expect_same, without_tf32

_WITHOUT_DROPOUT = partial(models.transformer, 0.0, layers=4)  # A pipeline draws masks of its own.
_TIMEOUT_S = 60
# "auto" splits by measured times, and may leave a rank's first stage with nothing to recompute.
_FOUR_STAGES = ["net.blocks.1", "net.blocks.2", "net.blocks.3"]


def ddp(where: dict[str, Any], backend: str) -> str:
    """Checks that the profiler and recompute change no weight under DDP."""
    train = partial(fit, models.transformer, 5, int(os.environ["RANK"]), **where)
    profiler, callback = perfkit.StepProfiler(), perfkit.ActivationCheckpointing(budget=0.6)
    plain = train(strategy=DDPStrategy(process_group_backend=backend))
    weights = train(strategy=DDPStrategy(process_group_backend=backend), callbacks=[profiler, callback])
    expect(callback.plan and callback.plan.recompute, "it recomputed nothing")
    expect(os.environ["RANK"] != "0" or "summary/step_ms" in profiler.summary, "it measured no step")
    return expect_same(weights, plain)


def pipeline(where: dict[str, Any], backend: str, schedule: str, callback: str | None = None) -> str:
    """Checks that a pipeline trains as DDP does. `callback` is "tuner", "checkpointing" or None."""
    without_tf32()
    steps = 12 if callback == "tuner" else 4
    plain = fit(_WITHOUT_DROPOUT, steps, strategy=DDPStrategy(process_group_backend=backend), **where)
    tuner, checkpointing = (
        perfkit.PlacementTuner(2, steps_per_trial=1),
        perfkit.ActivationCheckpointing("min"),
    )
    callbacks = {"tuner": [tuner], "checkpointing": [checkpointing], None: []}[callback]
    split = _FOUR_STAGES if callback == "checkpointing" else "auto"
    strategy = perfkit.PipelineStrategy(
        split, schedule=schedule, process_group_backend=backend, timeout=_TIMEOUT_S
    )
    weights = fit(_WITHOUT_DROPOUT, steps, strategy=strategy, callbacks=callbacks, **where)
    expect(strategy.plan and len(set(strategy.plan.placement.values())) == 2, "one rank ran the whole model")
    if callback == "checkpointing":
        expect(checkpointing.plan and checkpointing.plan.recompute, "it recomputed nothing")
    verdict = expect_same(weights, plain, ROUNDING)
    return f"{verdict}, {trials_of(tuner)}" if callback == "tuner" else verdict


def layer_parallel(where: dict[str, Any], backend: str, plan: Any) -> str:
    """Checks that `LayerParallelStrategy` follows or makes a plan, and trains as DDP does."""
    without_tf32()
    train = partial(fit, models.convnet, 5, int(os.environ["RANK"]), **where)
    plain = train(strategy=DDPStrategy(process_group_backend=backend))
    strategy = perfkit.LayerParallelStrategy(plan, process_group_backend=backend)
    weights = train(strategy=strategy)
    assert strategy.plan is not None
    if plan == "auto":
        expect(strategy.plan.predicted_ms, "the step could not be planned")
    else:
        expect(len({layer.split for layer in strategy.plan.layers}) > 2, "its layers were not split")
    return expect_same(weights, plain, ROUNDING)
