"""What the user asked of `LayerParallelStrategy`, and what in a model or a trainer rules it out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from perfkit.core.modules import is_compiled
from perfkit.errors import PerfkitError
from perfkit.formats.parallel_plan import SPLITS, By, ParallelPlan
from perfkit.memory.activation_checkpointing import ActivationCheckpointing
from perfkit.plans import resolve_plan

# LightningCLI tries these in order, and would make a path of anything.
PlanSource = str | Mapping[str, str] | ParallelPlan | os.PathLike[str]


def read_request(plan: PlanSource) -> dict[str, By] | ParallelPlan | None:
    """None asks for a search."""
    if isinstance(plan, str) and plan.strip().lower() == "auto":
        return None
    if isinstance(plan, Mapping):
        return {_read_name(name): _read_split(name, word) for name, word in plan.items()}
    if isinstance(plan, str) and plan.strip().lower() in SPLITS:
        raise PerfkitError(f'plan={plan!r} names no module. For the whole model, give plan={{"": {plan!r}}}.')
    if not isinstance(plan, str | os.PathLike) and not hasattr(plan, "format"):
        raise PerfkitError(
            f'plan={plan!r:.80} is not a plan. Give "auto", a plan or its path, or a mapping such as '
            '{"classifier.0": "filter"}.'
        )
    return resolve_plan(plan, ParallelPlan)


def _read_name(name: Any) -> str:
    if not isinstance(name, str) and type(name) is not int:  # YAML reads a Sequential's child as a number.
        raise PerfkitError(f"plan: {name!r:.60} is not a module's name. Give names as in named_modules().")
    return str(name).strip()


def _read_split(name: Any, word: Any) -> By:
    for split in SPLITS:
        if isinstance(word, str) and word.strip().lower() == split:
            return split
    raise PerfkitError(f"plan[{name!r}] is {word!r:.60}. Give one of {', '.join(map(repr, SPLITS))}.")


def check_trainable(trainer: Any) -> None:
    model = trainer.lightning_module
    if any(isinstance(callback, ActivationCheckpointing) for callback in trainer.callbacks):
        raise PerfkitError(
            "ActivationCheckpointing does not work with LayerParallelStrategy, whose ranks each run other "
            'ops. Remove the callback, or use strategy="ddp" with it.'
        )
    if is_compiled(model):
        raise PerfkitError(
            "LayerParallelStrategy cannot split a model under torch.compile. Give it the plain model."
        )
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise PerfkitError(
                f"{name!r} is lazy, and has no shape yet. Run one batch through the model first."
            )
    for name, module in model.named_modules():
        if getattr(module, "original_name", "").startswith("BatchNorm"):
            raise PerfkitError(
                f"{name!r} is a BatchNorm in TorchScript, where LayerParallelStrategy cannot give it the "
                "whole batch's statistics. Use the module as it was before scripting."
            )
