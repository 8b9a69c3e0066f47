"""What the model's code holds while an activation is sharded over the ranks.

To that code it is the tensor that it would be under DDP: this rank's samples, whole. An op that has no
rule for splits first moves the data back to that data-parallel layout for good, and then runs plainly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.dispatch import schema_of
from perfkit._torch.tensors import (
    GRADIENT_HOOKS,
    VERSION,
    make_wrapper,
    no_torch_function,
    tree_leaves,
    tree_map_only,
    version_of,
)
from perfkit._torch.transforms import outside_transforms
from perfkit.core.source_lines import refuse_call
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError
from perfkit.layer_parallel.runtime.exchange import exchange
from perfkit.layer_parallel.runtime.layouts import Layout, Partition, Shape, layout_of
from perfkit.layer_parallel.runtime.rank_sync import check_ranks_in_sync

# What a tensor tells of itself, apart from its data.
SIZES = frozenset(["shape", "size", "numel", "nelement", "__len__", "stride", "is_contiguous"])
FACTS = frozenset(
    {"dtype", "device", "layout", "ndim", "dim", "ndimension", "element_size", "get_device", "requires_grad"}
    | {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "is_leaf"}
    | {"is_floating_point", "is_complex", "grad_fn", VERSION}
)
_WATCHES_GRADIENT = frozenset(["register_hook", "retain_grad"])

as_plain_tensors = no_torch_function


def name_of(func: Callable[..., Any]) -> tuple[str, bool]:
    """Returns the name of a function or a property, and whether that property is being set."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", ""), name != "__get__"  # type: ignore[attr-defined]
    return name, False


class ShardedValue:
    """One activation of the batch over all ranks: its layout, and this rank's box of it."""

    def __init__(
        self, group: Group, local: Tensor, shape: Shape, rows: Shape, partition: Partition, producer: str = ""
    ) -> None:
        self.group, self.shape, self.rows, self.producer = group, shape, rows, producer
        self.was_read_in_parts = self.is_lost = False
        self.writes = 0
        self.later_reads: list[Layout] | None = None
        self.set_local(local, partition)

    def set_local(self, local: Tensor, partition: Partition) -> None:
        self.local, self.partition, self.layout = local, partition, self.layout_under(partition)
        self.is_data_parallel = partition == Partition.data_parallel(len(self.rows))
        self._copies: dict[Layout, Tensor] = {}
        self._version = version_of(local)

    def layout_under(self, partition: Partition) -> Layout:
        return layout_of(self.shape, self.rows, partition)

    @property
    def is_unchanged(self) -> bool:
        return version_of(self.local) == self._version

    def moved_to(self, layout: Layout) -> Tensor:
        if layout not in self._copies:
            self._copies[layout] = exchange(self.group, self.local, self.layout, layout)
        return self._copies[layout]

    def make_data_parallel(self) -> Tensor:
        if self.is_lost:
            raise refuse_call(
                f"The output of {self.producer!r} was split over the ranks, and only some kept it after the "
                'step. Keep it on every rank, or split that module by "sample".'
            )
        if not self.is_data_parallel:
            data_parallel = Partition.data_parallel(len(self.rows))
            if self.later_reads is not None:
                self.later_reads.append(self.layout_under(data_parallel))
            with torch.inference_mode(False), torch.enable_grad():
                self.set_local(self.moved_to(self.layout_under(data_parallel)), data_parallel)
        return self.local


class SplitTensor(Tensor):
    """The tensor that stands for a `ShardedValue`, in its own shape or a flattened one."""

    sharded: ShardedValue
    seen_as: torch.Size
    _plain: Tensor | None = None

    def check(self) -> None:
        with as_plain_tensors():
            if version_of(self):
                raise self.refusal("is changed in place by a custom autograd Function")

    def refusal(self, what: str) -> PerfkitError:
        return refuse_call(
            f"The output of {self.sharded.producer!r} is split over the ranks, and {what}. Use a clone of it "
            'there, or split that module by "sample".'
        )

    def to_data_parallel(self) -> Tensor:
        self.check()
        if self._plain is None:
            with outside_transforms():
                if not self.sharded.is_data_parallel and not self.sharded.is_lost:
                    check_ranks_in_sync(self.sharded.group, f"reads the output of {self.sharded.producer!r}")
                own = self.sharded.make_data_parallel()
                with torch.inference_mode(False), torch.enable_grad():
                    self._plain = own if own.shape == self.seen_as else own.view(self.seen_as)
        return self._plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_set) = kwargs or {}, name_of(func)
        if name == GRADIENT_HOOKS:  # Autograd's own bookkeeping, which takes no error.
            with as_plain_tensors():
                return func(*args, **kwargs)
        if args and type(args[0]) is cls and not args[0].sharded.is_data_parallel and not is_set:
            if name in SIZES or name in ("ndim", "dim", "ndimension"):
                with as_plain_tensors():
                    return func(*args, **kwargs)
            if name in FACTS:
                return func(args[0].sharded.local, *args[1:], **kwargs)
        watched = args[:1] if name in _WATCHES_GRADIENT else args[1:2] if func is torch.autograd.grad else ()
        for tensor in tree_leaves(watched):
            if type(tensor) is cls and tensor.sharded.was_read_in_parts:
                raise refuse_call(
                    f"The gradient at the output of {tensor.sharded.producer!r} is asked for, but later "
                    "layers have read that output in parts. Call its retain_grad() before they run, or split "
                    'that module by "sample".'
                )
        args, kwargs = _replaced((args, kwargs), cls.to_data_parallel)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serves callers outside Python, such as TorchScript. Gradients come back through `_Handle`."""

        def data_parallel_copy(tensor: SplitTensor) -> Tensor:
            if schema_of(func).is_mutable:
                raise tensor.refusal(f"compiled code changes it in place, by {func}")
            sharded = tensor.sharded
            data_parallel = sharded.layout_under(Partition.data_parallel(len(sharded.rows)))
            own = exchange(sharded.group, sharded.local.detach(), sharded.layout, data_parallel)
            return own.view(tensor.seen_as)

        with as_plain_tensors():
            args, kwargs = _replaced((args, kwargs or {}), data_parallel_copy)
            return func(*args, **kwargs)


def _replaced(arguments: Any, replace: Callable[[SplitTensor], Tensor]) -> Any:
    def inside(item: Any) -> Any:
        if type(item) is SplitTensor:
            return replace(item)
        # pytree would take a subclass of list for a leaf, which torch does not.
        return [inside(part) for part in item] if isinstance(item, list) else item

    return tree_map_only((SplitTensor, list), inside, arguments)


class _Handle(torch.autograd.Function):
    """Links a `SplitTensor` to its data in the graph, for code that no mode sees, such as a Function."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, sharded: ShardedValue, shape: torch.Size) -> Tensor:
        ctx.sharded, ctx.layout, ctx.writes = sharded, sharded.layout, sharded.writes
        handle: Any = make_wrapper(SplitTensor, shape, dtype=local.dtype, device=local.device)
        handle.sharded, handle.seen_as = sharded, shape
        return handle

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        sharded = ctx.sharded
        if sharded.writes != ctx.writes or not sharded.is_unchanged:
            raise refuse_call(
                f"The output of {sharded.producer!r} is split over the ranks, and is both changed in place "
                "and given to a custom autograd Function. Give the Function a clone, or split that module "
                'by "sample".'
            )
        data_parallel = sharded.layout_under(Partition.data_parallel(len(sharded.rows)))
        own = gradient.reshape(sharded.rows[sharded.group.rank], *sharded.shape[1:])
        return exchange(sharded.group, own, data_parallel, ctx.layout), None, None


def handle_of(sharded: ShardedValue, shape: Shape) -> Tensor:
    return _Handle.apply(sharded.local, sharded, torch.Size(shape))


def to_data_parallel(tensor: Tensor) -> Tensor:
    return tensor.to_data_parallel() if type(tensor) is SplitTensor else tensor
