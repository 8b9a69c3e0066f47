"""The state that the ops of one training step share."""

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
from perfkit.layer_parallel.runtime.choices import SplitChoices
from perfkit.layer_parallel.runtime.layouts import CACHE_SIZE, Layout, Partition, Shape, split_that_follows
from perfkit.layer_parallel.runtime.rank_sync import (
    MOST_NUMBERS,
    check_ranks_in_sync,
    checksum,
    divergence_error,
)
from perfkit.layer_parallel.runtime.split_tensor import ShardedValue, SplitTensor, handle_of, to_data_parallel
from perfkit.layer_parallel.runtime.weights import ShardedWeights
from perfkit.recompute.tape import ModulePaths

# For the first layer that reads a value in some layout: what the value's other readers went on to need.
Forks = dict[tuple[LayerKey, Layout], list[Layout]]


def sharded_value_of(tensor: Any) -> ShardedValue | None:
    """Returns the value behind a tensor, or None if the tensor is data parallel."""
    if type(tensor) is not SplitTensor or tensor.sharded.is_data_parallel:
        return None
    tensor.check()
    return tensor.sharded


def shape_of(tensor: Tensor) -> torch.Size:
    return (
        tensor.seen_as
        if type(tensor) is SplitTensor and not tensor.sharded.is_data_parallel
        else tensor.shape
    )


class SplitStep:
    """One training step under splits: what has run so far, and the sharded values that it made."""

    def __init__(
        self, group: Group, choices: SplitChoices, paths: ModulePaths, weights: ShardedWeights, forks: Forks
    ) -> None:
        self.group, self.rank, self.data_parallel = group, group.rank, Partition.data_parallel(group.size)
        self.data_parallel_split = split_that_follows(self.data_parallel)
        self.choices, self.paths, self.weights = choices, paths, weights
        self.statistics = RunningStatistics(group)
        self.ran: dict[LayerKey, Split] = {}
        self.ran_together: list[str] = []  # the modules for which ranks exchanged something
        self.is_open = True
        self.may_rerun = False  # Backward may run the model's code again.
        self._forks = forks
        self._calls: Counter[tuple[str, str]] = Counter()
        self._entered: dict[tuple[int, bool], tuple[Tensor, ShardedValue]] = {}
        self._made: list[weakref.ref[ShardedValue]] = []
        self._numbers: list[tuple[str, tuple[float, ...]]] = []

    @property
    def may_split(self) -> bool:
        """False in a custom Function, a transform, or code that torch.utils.checkpoint reruns."""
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
        sharded = sharded_value_of(tensor)
        return split_that_follows(sharded.partition) if sharded else self.data_parallel_split

    def operand(self, tensor: Tensor, key: LayerKey, *, as_rows: bool = False) -> ShardedValue | None:
        """Returns the tensor as a part of the whole batch's, or None if the ranks' shapes do not line up.

        With `as_rows`, all dimensions but the last count as samples, as they do for a linear layer.
        """
        sharded, dims = sharded_value_of(tensor), len(shape_of(tensor))
        if sharded and (2 in (dims, len(sharded.shape)) if as_rows else dims == len(sharded.shape)):
            return sharded
        plain = to_data_parallel(tensor)
        if not 2 - as_rows <= dims <= MOST_NUMBERS:
            return None
        known = self._entered.get((id(plain), as_rows))
        if known and known[1].is_unchanged:
            return known[1]
        local = plain.reshape(-1, plain.shape[-1]) if as_rows and dims != 2 else plain
        shapes = check_ranks_in_sync(
            self.group, f"runs {key[0]!r} on {local.dim()} dimensions", local.shape, may_be_loading=True
        )
        if any(shape[1:] != shapes[0][1:] for shape in shapes):
            warn(
                f"The input of {key[0]!r} has another shape on each rank, so it is not split. Pad all "
                "batches to one size."
            )
            return None
        rows = tuple(shape[0] for shape in shapes)
        sharded = ShardedValue(self.group, local, (sum(rows), *local.shape[1:]), rows, self.data_parallel)
        if local is plain or base_of(local) is not None:  # A copy would not show a later write.
            self._entered[id(plain), as_rows] = plain, sharded
        return sharded

    def read(self, sharded: ShardedValue, layout: Layout, key: LayerKey) -> Tensor:
        """Returns this rank's box of `layout`.

        At a fork, the first reader also fetches for the others, so that their branches can all start.
        """
        sharded.was_read_in_parts = True
        if sharded.later_reads is not None:
            sharded.later_reads.append(layout)
            return sharded.moved_to(layout)
        local = sharded.moved_to(layout)
        for other in self._forks.get((key, sharded.layout), ()):
            sharded.moved_to(other)
        if len(self._forks) > 16 * CACHE_SIZE:
            self._forks.clear()
        sharded.later_reads = self._forks[key, sharded.layout] = []
        return local

    def result(
        self,
        local: Tensor,
        shape: Shape,
        rows: Shape,
        partition: Partition,
        producer: str,
        seen_as: Shape | None = None,
    ) -> Tensor:
        """Returns the tensor that the model's code gets for a layer's output."""
        seen_as = seen_as or (rows[self.rank], *shape[1:])
        if partition == self.data_parallel:
            return local if local.shape == seen_as else local.reshape(seen_as)
        sharded = ShardedValue(self.group, local, shape, rows, partition, producer)
        self._made.append(weakref.ref(sharded))
        self.ran_together.append(producer)
        return handle_of(sharded, seen_as)

    def note_numbers(self, sharded: ShardedValue, numbers: tuple[float, ...]) -> None:
        """Records Python numbers that were applied to other ranks' samples. `close` checks that all agree."""
        if numbers:
            self._numbers.append((sharded.producer, numbers))

    def close(self) -> None:
        """Checks that the ranks agree, and makes what the model kept readable by any rank alone."""
        self.is_open = False
        self._entered.clear()
        kept = [reference() for reference in self._made]
        own = [
            checksum(" ".join(self.ran_together)),
            hash(tuple(numbers for _, numbers in self._numbers)),
            any(sharded is not None and not sharded.is_data_parallel for sharded in kept),
        ]
        modules, numbers, keeps_any = zip(
            *check_ranks_in_sync(self.group, "ends its step", own, may_be_loading=True), strict=True
        )
        if len(set(modules)) > 1:
            raise self._modules_differ()
        if len(set(numbers)) > 1:
            raise self._numbers_differ()
        self.statistics.share()
        if not any(keeps_any):
            return
        keepers = zip(*self.group.all_gather_numbers([sharded is not None for sharded in kept]), strict=True)
        for sharded, ranks in zip(kept, keepers, strict=True):
            if sharded is not None and not sharded.is_data_parallel:
                sharded.later_reads, sharded.is_lost = None, not all(ranks)
                if not sharded.is_lost:
                    sharded.make_data_parallel()

    def _modules_differ(self) -> PerfkitError:
        calls = zip_longest(*self.group.all_gather_object(self.ran_together))
        names = next(each for each in calls if len(set(each)) > 1)
        doing = "ended its step" if names[self.rank] is None else f"ran {names[self.rank]!r}"
        return divergence_error(self.group, doing)

    def _numbers_differ(self) -> PerfkitError:
        of_ranks = zip(*self.group.all_gather_object(self._numbers), strict=False)
        uses = next((uses for uses in of_ranks if len(set(uses)) > 1), [("a layer", ())])
        return PerfkitError(
            f"The output of {uses[0][0]!r} is split over the ranks, and each rank combines it with a "
            f"different number: {', '.join(str(list(numbers)) for _, numbers in uses)}. Make that "
            'number a tensor, or split the module by "sample".'
        )
