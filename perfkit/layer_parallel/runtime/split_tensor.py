"""What the model's code holds while a tensor's data lies spread over the ranks.

To that code it is the tensor that it would be under DDP: this rank's samples, whole. Any op that has
no rule for splits brings the data home for good, and runs plainly.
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
from perfkit.distributed.group import Group
from perfkit.errors import PerfkitError
from perfkit.layer_parallel.runtime.exchange import exchange
from perfkit.layer_parallel.runtime.layouts import Cut, Layout, Shape, layout_of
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
    """The name of a function or a property, and whether that property is being set."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", ""), name != "__get__"  # type: ignore[attr-defined]
    return name, False


class Spread:
    """One value of the batch over all ranks, and this rank's box of it."""

    def __init__(
        self, group: Group, local: Tensor, shape: Shape, rows: Shape, cut: Cut, maker: str = ""
    ) -> None:
        self.group, self.shape, self.rows, self.maker = group, shape, rows, maker
        self.was_read_in_parts = self.is_lost = False
        self.writes = 0
        self.later_reads: list[Layout] | None = None
        self.settle(local, cut)

    def settle(self, local: Tensor, cut: Cut) -> None:
        self.local, self.cut, self.layout = local, cut, self.layout_under(cut)
        self.is_home = cut == Cut.home(len(self.rows))
        self._copies: dict[Layout, Tensor] = {}
        self._settled_at = version_of(local)

    def layout_under(self, cut: Cut) -> Layout:
        return layout_of(self.shape, self.rows, cut)

    @property
    def is_unchanged(self) -> bool:
        return version_of(self.local) == self._settled_at

    def moved_to(self, layout: Layout) -> Tensor:
        if layout not in self._copies:
            self._copies[layout] = exchange(self.group, self.local, self.layout, layout)
        return self._copies[layout]

    def bring_home(self) -> Tensor:
        if self.is_lost:
            raise PerfkitError(
                f"The output of {self.maker!r} was split over the ranks, and only some kept it after the "
                'step. Keep it on every rank, or give that module "sample".'
            )
        if not self.is_home:
            home = Cut.home(len(self.rows))
            if self.later_reads is not None:
                self.later_reads.append(self.layout_under(home))
            with torch.inference_mode(False), torch.enable_grad():
                self.settle(self.moved_to(self.layout_under(home)), home)
        return self.local


class SplitTensor(Tensor):
    """A spread value, seen in its own shape or a flattened one."""

    spread: Spread
    seen_as: torch.Size
    _plain: Tensor | None = None

    def check(self) -> None:
        with as_plain_tensors():
            if version_of(self):
                raise self.refusal("is changed in place by a custom autograd Function")

    def refusal(self, what: str) -> PerfkitError:
        return PerfkitError(
            f"The output of {self.spread.maker!r} is split over the ranks, and {what}. Use a clone of it "
            'there, or give that module "sample".'
        )

    def at_home(self) -> Tensor:
        self.check()
        if self._plain is None:
            with outside_transforms():
                if not self.spread.is_home and not self.spread.is_lost:
                    check_ranks_in_sync(self.spread.group, f"reads the output of {self.spread.maker!r}")
                home = self.spread.bring_home()
                with torch.inference_mode(False), torch.enable_grad():
                    self._plain = home if home.shape == self.seen_as else home.view(self.seen_as)
        return self._plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_set) = kwargs or {}, name_of(func)
        if name == GRADIENT_HOOKS:  # Autograd's own bookkeeping, which takes no error.
            with as_plain_tensors():
                return func(*args, **kwargs)
        if args and type(args[0]) is cls and not args[0].spread.is_home and not is_set:
            if name in SIZES or name in ("ndim", "dim", "ndimension"):
                with as_plain_tensors():
                    return func(*args, **kwargs)
            if name in FACTS:
                return func(args[0].spread.local, *args[1:], **kwargs)
        watched = args[:1] if name in _WATCHES_GRADIENT else args[1:2] if func is torch.autograd.grad else ()
        for tensor in tree_leaves(watched):
            if type(tensor) is cls and tensor.spread.was_read_in_parts:
                raise PerfkitError(
                    f"The gradient at the output of {tensor.spread.maker!r} is asked for, but later layers "
                    'have read that output in parts. Call its retain_grad() before them, or give it "sample".'
                )
        args, kwargs = _replaced((args, kwargs), cls.at_home)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers outside Python, such as TorchScript. Their gradient comes back through `_Handle`."""

        def copy_at_home(tensor: SplitTensor) -> Tensor:
            if schema_of(func).is_mutable:
                raise tensor.refusal(f"compiled code changes it in place, by {func}")
            spread = tensor.spread
            home = spread.layout_under(Cut.home(len(spread.rows)))
            return exchange(spread.group, spread.local.detach(), spread.layout, home).view(tensor.seen_as)

        with as_plain_tensors():
            args, kwargs = _replaced((args, kwargs or {}), copy_at_home)
            return func(*args, **kwargs)


def _replaced(arguments: Any, replace: Callable[[SplitTensor], Tensor]) -> Any:
    def inside(item: Any) -> Any:
        if type(item) is SplitTensor:
            return replace(item)
        # pytree would take a subclass of list for a leaf, which torch does not.
        return [inside(part) for part in item] if isinstance(item, list) else item

    return tree_map_only((SplitTensor, list), inside, arguments)


class _Handle(torch.autograd.Function):
    """Links a `SplitTensor` to its data, for what takes it unseen, as a custom Function does."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spread: Spread, shape: torch.Size) -> Tensor:
        ctx.spread, ctx.layout, ctx.writes = spread, spread.layout, spread.writes
        handle: Any = make_wrapper(SplitTensor, shape, dtype=local.dtype, device=local.device)
        handle.spread, handle.seen_as = spread, shape
        return handle

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        spread = ctx.spread
        if spread.writes != ctx.writes or not spread.is_unchanged:
            raise PerfkitError(
                f"The output of {spread.maker!r} is split over the ranks, and is both changed in place and "
                'given to a custom autograd Function. Give the Function a clone, or that module "sample".'
            )
        home = spread.layout_under(Cut.home(len(spread.rows)))
        own = gradient.reshape(spread.rows[spread.group.rank], *spread.shape[1:])
        return exchange(spread.group, own, home, ctx.layout), None, None


def handle_of(spread: Spread, shape: Shape) -> Tensor:
    return _Handle.apply(spread.local, spread, torch.Size(shape))


def at_home(tensor: Tensor) -> Tensor:
    return tensor.at_home() if type(tensor) is SplitTensor else tensor
