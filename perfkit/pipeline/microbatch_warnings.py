"""Finds where accumulating over micro-batches differs from one step on the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from perfkit._torch.tensors import no_dispatch
from perfkit.pipeline.runtime.microbatches import Microbatch, rows_of

_MEANING = "A pipeline step accumulates gradients over its micro-batches, each weighted by its samples"
TOKENS = (
    "The loss is averaged over tokens, and micro-batches differ in how many of theirs count. "
    f"{_MEANING}, so each token's weight is not what it would be in the whole batch. To match that, divide a "
    "summed loss by a fixed number for each sample."
)
COUPLED = (
    "The loss of the whole batch is not the mean of its micro-batches' losses: it is coupled across samples "
    "(as a contrastive loss is), averaged over masked tokens, or a sum. "
    f"{_MEANING}, so the model trains as it would with accumulate_grad_batches."
)


def normalised(module: str) -> str:
    return (
        f"Batch normalisation (in {module}) couples the samples of a batch. {_MEANING}, so it sees one "
        "micro-batch at a time, and its running statistics move once for each."
    )


def writes(names: list[str]) -> str:
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return (
        f"training_step writes state ({shown}). It runs once for each micro-batch, so that state changes as "
        "often, and an earlier stage sees what a later one writes only from the next batch on."
    )


def counts_stages(ranks: int) -> str:
    return (
        f"Under PipelineStrategy, trainer.world_size ({ranks}) counts stages' ranks and not copies of the "
        "model: all ranks work on the same batch. Do not scale the learning rate or divide the data by it."
    )


def whole_on(rank: int) -> str:
    return (
        f"Rank {rank} holds nearly all the weights, because its stage reads those of other stages, as when a "
        "module is called twice or the loss penalises every weight. The results are right, but it saves "
        "no memory."
    )


def own_gradients(hook: str) -> str:
    return (
        f"{hook} sees only the gradients of this rank's stages. self.clip_gradients and clip_grad_norm_ use "
        "the whole model's norm, but a norm or a test of your own covers just this rank's part."
    )


def foreign_optimizer(name: str) -> str:
    return (
        f"Each rank's {name} sees only its own stages' weights. That changes nothing if it updates each "
        "weight by itself, as torch's optimizers do. A statistic over all weights would cover one rank's."
    )


class TargetCounts:
    """How many targets for each sample the cross-entropies of each micro-batch are averaged over."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[Tensor, int]] = {}

    def watcher(self, index: int, samples: int) -> Callable[[str, tuple[Any, ...], dict[str, Any]], None]:
        def watch(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if name in ("cross_entropy", "nll_loss") and kwargs.get("reduction") == "mean" and len(args) > 1:
                target = args[1]
                if type(target) is Tensor and not target.is_floating_point() and target.numel() > samples:
                    with no_dispatch():
                        self._counts[index] = (target != kwargs.get("ignore_index", -100)).sum(), samples

        return watch

    def differ(self) -> bool:
        return len({int(count) / samples for count, samples in self._counts.values()}) > 1


def is_mean_of_parts(
    loss_on: Callable[[Any], float | None], batch: Any, pieces: list[Microbatch], tolerance: float
) -> bool:
    """Compares a few pairs of micro-batches with their union, which needs far less memory than the batch.

    `loss_on` gives None where it cannot tell.
    """
    first = pieces[0]
    if first.rows is None:
        trials = [(batch, pieces)]
    else:
        others = [pieces[at] for at in sorted({1, len(pieces) // 2, len(pieces) - 1})]
        trials = [(rows_of(batch, [*first.rows, *(other.rows or ())]), [first, other]) for other in others]
    known: dict[int, float | None] = {}
    for union, parts in trials:
        for part in parts:
            if id(part) not in known and (known.setdefault(id(part), loss_on(part.batch))) is None:
                return True
        mean = sum((known[id(part)] or 0) * part.samples for part in parts) / sum(
            part.samples for part in parts
        )
        whole = loss_on(union)
        if whole is not None and math.isfinite(whole) and not math.isclose(whole, mean, rel_tol=tolerance):
            return False
    return True
