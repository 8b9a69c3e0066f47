"""What the user asked of `PipelineStrategy`, and what it refuses before any batch."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from perfkit.errors import PerfkitError
from perfkit.formats.names import nearest_names
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.microbatch.slicing import Splitter
from perfkit.pipeline.planning.schedules import STAGES_PER_RANK, parse_schedule
from perfkit.pipeline.runtime.remote_parameter import RemoteParameter
from perfkit.plans import resolve_plan
from perfkit.trainer.batches import takes_iterator

# LightningCLI tries these in order, and would make a path of anything.
SplitSource = str | Sequence[str] | PlacementPlan | os.PathLike[str]
MOST_MICROBATCHES = 4096


@dataclass(frozen=True)
class PipelineRequest:
    """The strategy's arguments, checked."""

    split: tuple[str, ...] | None  # None asks for a search
    microbatches: int | None  # None is "auto"
    schedule: str
    split_batch: Splitter | None
    timeout: timedelta
    plan: PlacementPlan | None

    def stages(self, ranks: int) -> int:
        count = ranks * STAGES_PER_RANK[self.schedule] if self.split is None else len(self.split) + 1
        if ranks == 1:
            return 1  # There is nothing to overlap, so the cuts are only checked.
        if count % ranks:
            raise PerfkitError(
                f"split={list(self.split or ())} makes {count} stages, which {ranks} ranks cannot share "
                f"equally. List {ranks - 1} modules (or {2 * ranks - 1}, for two stages on each rank), or "
                'give split="auto".'
            )
        return count

    def named_modules(self, model: nn.Module) -> dict[str, nn.Module]:
        modules = dict(model.named_modules(remove_duplicate=False))
        for name in self.split or ():
            if name not in modules:
                raise PerfkitError(
                    f"split: {type(model).__name__} has no module {name!r}. "
                    f"The nearest are {nearest_names(name, filter(None, modules))}."
                )
        return {name: modules[name] for name in self.split or ()}


def read_request(
    split: Any, microbatches: Any, schedule: Any, split_batch: Any, timeout: Any
) -> PipelineRequest:
    if isinstance(microbatches, str) and microbatches.strip().lower() == "auto":
        microbatches = None
    elif type(microbatches) is not int or not 0 < microbatches <= MOST_MICROBATCHES:
        raise PerfkitError(
            f'microbatches={microbatches!r:.60} is not a count. Give "auto", or a number from 1 to '
            f"{MOST_MICROBATCHES}."
        )
    if split_batch is not None and not callable(split_batch):
        raise PerfkitError(
            f"split_batch={split_batch!r:.60} is not a function. Give one that takes the batch and a count, "
            "and returns a list of micro-batches."
        )
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if type(seconds) not in (int, float) or not (math.isfinite(seconds) and 0 < seconds < 1e9):
        raise PerfkitError(f"timeout={timeout!r:.60} is not a length of time. Give seconds, or a timedelta.")
    names, plan = _read_split(split)
    return PipelineRequest(
        names, microbatches, parse_schedule(schedule), split_batch, timedelta(seconds=seconds), plan
    )


def _read_split(split: Any) -> tuple[tuple[str, ...] | None, PlacementPlan | None]:
    if isinstance(split, str) and split.strip().lower() == "auto":
        return None, None
    if isinstance(split, str | os.PathLike | PlacementPlan):
        is_name = isinstance(split, str) and not split.lower().endswith(".json") and "/" not in split
        if is_name and not os.path.exists(split):  # type: ignore[arg-type]
            raise PerfkitError(
                f'split={split!r:.80} is neither "auto" nor a plan\'s file. '
                f"For one cut, give split=[{split!r:.80}]."
            )
        plan = resolve_plan(split, PlacementPlan)
        return _cuts_of(plan), plan
    if not isinstance(split, Sequence) or not all(isinstance(name, str) and name.strip() for name in split):
        raise PerfkitError(
            f'split={split!r:.80} is not a split. Give "auto", a plan or its path, or the names of the '
            'modules that begin stages 1, 2 and so on, such as ["blocks.6"].'
        )
    names = tuple(name.strip() for name in split)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PerfkitError(f"split lists {repeated[0]!r} twice, and a module begins one stage. List it once.")
    return names, None


def _cuts_of(plan: PlacementPlan) -> tuple[str, ...]:
    if plan.split is not None:
        return tuple(name.strip() for name in plan.split)
    runs = [(index, names) for index, run in plan.runs() if (names := [name for name in run if name != ROOT])]
    ranks = len({index for index, _ in runs})
    if plan.shards or any(runs[at][0] != runs[at % ranks][0] for at in range(len(runs))):
        raise PerfkitError(
            "split: the plan's layers do not pass through its devices in turn, so it is no pipeline. Use it "
            'with PlacementStrategy, or give split="auto".'
        )
    return tuple(names[0] for _, names in runs[1:])


def check_model(model: Any) -> None:
    name = type(model).__name__
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise PerfkitError(
                f"{path} belongs to a lazy layer that has not run, so its size is unknown. Run {name} once "
                "on an example before fit, or give the layer its sizes."
            )
        if isinstance(tensor, RemoteParameter):
            if tensor.remote_info.store is None or not tensor.remote_info.store.is_open:
                tensor.sum()  # It refuses, by name.
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_sparse:
            raise PerfkitError(
                f"{path} is a {type(tensor).__name__} with layout {tensor.layout}, which cannot move between "
                "ranks. Use dense tensors, or PlacementStrategy."
            )


def check_training(model: Any) -> None:
    if not model.automatic_optimization:
        raise PerfkitError(
            "PipelineStrategy runs backward itself, in turn with other micro-batches, so it cannot run a "
            "model with automatic_optimization=False. Use automatic optimization, or PlacementStrategy."
        )
    if takes_iterator(model):
        raise PerfkitError(
            "PipelineStrategy divides each batch into micro-batches, so training_step cannot take "
            "dataloader_iter. Let it take the batch."
        )
    if getattr(model, "_compiler_ctx", None) is not None:
        raise compiled_whole(type(model).__name__)


def compiled_whole(name: str) -> PerfkitError:
    return PerfkitError(
        f"{name} is compiled as a whole, so no stage can begin inside it. Compile each of its blocks instead."
    )


def check_optimizers(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "consolidate_state_dict"):
            raise PerfkitError(
                f"{type(optimizer).__name__} needs all the weights in one place, and each rank has only its "
                "stage's. Use an optimizer that updates each weight by itself, such as SGD or Adam."
            )
