"""What the ops of one training step share."""

from __future__ import annotations

import weakref
from collections import Counter
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.autograd import in_backward, top_saved_tensor_hooks
from perfkit._torch.tensors import base_of
from perfkit._torch.transforms import may_be_transformed
from perfkit.core.warn import warn
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError
from perfkit.formats.parallel_plan import LayerKey, Split
from perfkit.layer_parallel.runtime.batch_norm import RunningStatistics
from perfkit.layer_parallel.runtime.choices import Choices
from perfkit.layer_parallel.runtime.layouts import REMEMBERED, Cut, Layout, Shape, split_that_follows
from perfkit.layer_parallel.runtime.rank_sync import (
    MOST_NUMBERS,
    check_ranks_in_sync,
    checksum,
    divergence_error,
)
from perfkit.layer_parallel.runtime.split_tensor import SplitTensor, Spread, at_home, handle_of
from perfkit.layer_parallel.runtime.weights import ShardedWeights
from perfkit.recompute.tape import ModulePaths

# For the first layer that reads a value in some layout: what the value's other readers went on to need.
Forks = dict[tuple[LayerKey, Layout], list[Layout]]


def spread_of(tensor: Any) -> Spread | None:
    """None for a tensor that is at home."""
    if type(tensor) is not SplitTensor or tensor.spread.is_home:
        return None
    tensor.check()
    return tensor.spread


def shape_of(tensor: Tensor) -> torch.Size:
    return tensor.seen_as if type(tensor) is SplitTensor and not tensor.spread.is_home else tensor.shape


class SplitStep:
    def __init__(
        self, group: Group, choices: Choices, paths: ModulePaths, weights: ShardedWeights, forks: Forks
    ) -> None:
        self.group, self.rank, self.home = group, group.rank, Cut.home(group.size)
        self.home_split = split_that_follows(self.home)
        self.choices, self.paths, self.weights = choices, paths, weights
        self.statistics = RunningStatistics(group)
        self.ran: dict[LayerKey, Split] = {}
        self.ran_together: list[str] = []  # the modules for which ranks exchanged something
        self.is_open = True
        self.may_rerun = False  # Backward may run the model's code again.
        self._forks = forks
        self._calls: Counter[tuple[str, str]] = Counter()
        self._entered: dict[tuple[int, bool], tuple[Tensor, Spread]] = {}
        self._made: list[weakref.ref[Spread]] = []
        self._numbers: list[tuple[str, tuple[float, ...]]] = []

    @property
    def may_split(self) -> bool:
        """Not in a custom Function or a transform, nor in code that torch.utils.checkpoint reruns."""
        return (
            self.is_open
            and torch.is_grad_enabled()
            and not in_backward()
            and not may_be_transformed()
            and top_saved_tensor_hooks() is None
        )

    def key_of(self, op: str) -> LayerKey:
        """Names the layer that is running, and counts its call."""
        module = self.paths.current()
        self._calls[module, op] += 1
        return module, op, self._calls[module, op] - 1

    def split_after(self, tensor: Tensor) -> Split:
        spread = spread_of(tensor)
        return split_that_follows(spread.cut) if spread else self.home_split

    def operand(self, tensor: Tensor, key: LayerKey, *, as_rows: bool = False) -> Spread | None:
        """The tensor as a part of the whole batch's; None where the ranks' tensors do not line up.

        With `as_rows`, all dimensions but the last count as samples, as they do for a linear layer.
        """
        spread, dims = spread_of(tensor), len(shape_of(tensor))
        if spread and (2 in (dims, len(spread.shape)) if as_rows else dims == len(spread.shape)):
            return spread
        plain = at_home(tensor)
        if not 2 - as_rows <= dims <= MOST_NUMBERS:
            return None
        known = self._entered.get((id(plain), as_rows))
        if known and known[1].is_unchanged:
            return known[1]
        local = plain.reshape(-1, plain.shape[-1]) if as_rows and dims != 2 else plain
        shapes = check_ranks_in_sync(
            self.group, f"runs {key[0]!r} on {local.dim()} dimensions", local.shape, patient=True
        )
        if any(shape[1:] != shapes[0][1:] for shape in shapes):
            warn(
                f"The input of {key[0]!r} has another shape on each rank, so it is not split. Pad all "
                "batches to one size."
            )
            return None
        rows = tuple(shape[0] for shape in shapes)
        spread = Spread(self.group, local, (sum(rows), *local.shape[1:]), rows, self.home)
        if local is plain or base_of(local) is not None:  # A copy would not show a later write.
            self._entered[id(plain), as_rows] = plain, spread
        return spread

    def read(self, spread: Spread, layout: Layout, key: LayerKey) -> Tensor:
        """At a fork, the first reader also fetches for the others, so that their branches can all start."""
        spread.was_read_in_parts = True
        if spread.later_reads is not None:
            spread.later_reads.append(layout)
            return spread.moved_to(layout)
        local = spread.moved_to(layout)
        for other in self._forks.get((key, spread.layout), ()):
            spread.moved_to(other)
        if len(self._forks) > 16 * REMEMBERED:
            self._forks.clear()
        spread.later_reads = self._forks[key, spread.layout] = []
        return local

    def result(
        self, local: Tensor, shape: Shape, rows: Shape, cut: Cut, maker: str, seen_as: Shape | None = None
    ) -> Tensor:
        seen_as = seen_as or (rows[self.rank], *shape[1:])
        if cut == self.home:
            return local if local.shape == seen_as else local.reshape(seen_as)
        spread = Spread(self.group, local, shape, rows, cut, maker)
        self._made.append(weakref.ref(spread))
        self.ran_together.append(maker)
        return handle_of(spread, seen_as)

    def note_numbers(self, spread: Spread, numbers: tuple[float, ...]) -> None:
        """This rank applied them to other ranks' samples, which is right only if all have the same."""
        if numbers:
            self._numbers.append((spread.maker, numbers))

    def close(self) -> None:
        """Leaves nothing split, so that what the model kept can be read later, by any rank alone."""
        self.is_open = False
        self._entered.clear()
        kept = [reference() for reference in self._made]
        own = [
            checksum(" ".join(self.ran_together)),
            hash(tuple(numbers for _, numbers in self._numbers)),
            any(spread is not None and not spread.is_home for spread in kept),
        ]
        modules, numbers, keeps_any = zip(
            *check_ranks_in_sync(self.group, "ends its step", own, patient=True), strict=True
        )
        if len(set(modules)) > 1:
            raise self._modules_differ()
        if len(set(numbers)) > 1:
            raise self._numbers_differ()
        self.statistics.share()
        if not any(keeps_any):
            return
        keepers = zip(*self.group.all_gather_numbers([spread is not None for spread in kept]), strict=True)
        for spread, ranks in zip(kept, keepers, strict=True):
            if spread is not None and not spread.is_home:
                spread.later_reads, spread.is_lost = None, not all(ranks)
                if not spread.is_lost:
                    spread.bring_home()

    def _modules_differ(self) -> PerfkitError:
        calls = zip_longest(*self.group.all_gather_object(self.ran_together))
        names = next(each for each in calls if len(set(each)) > 1)
        doing = "ended its step" if names[self.rank] is None else f"ran {names[self.rank]!r}"
        return divergence_error(self.group, doing)

    def _numbers_differ(self) -> PerfkitError:
        everyones = zip(*self.group.all_gather_object(self._numbers), strict=False)
        uses = next((uses for uses in everyones if len(set(uses)) > 1), [("a layer", ())])
        return PerfkitError(
            f"The output of {uses[0][0]!r} is split over the ranks, and each combines it with another "
            f"number: {', '.join(str(list(numbers)) for _, numbers in uses)}. Make that number a tensor, or "
            'give the module "sample".'
        )
