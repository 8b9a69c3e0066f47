"""The tensor that the user's code gets in place of the logits, and of each row-wise op's result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.compiler import never_compiled
from perfkit._torch.dispatch import OpOverload, no_dispatch_modes, schema_of
from perfkit._torch.tensors import (
    make_wrapper,
    no_dispatch,
    no_subclass_function,
    no_torch_function,
    tree_map_only,
)
from perfkit.core.trees import tensors_among
from perfkit.memory.techniques.tiled_loss import rewrites, rules
from perfkit.memory.techniques.tiled_loss.contents import Contents, RowLayout, Tiling
from perfkit.memory.techniques.tiled_loss.rows import PickedRows, Rows
from perfkit.memory.techniques.tiled_loss.rules import Formula, View

# They reach the data without an op.
_READ_MEMORY = frozenset(
    {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "apply_", "map_"}
    | {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
)
_Step = Callable[[Tensor], Tensor]


class DeferredTensor(Tensor):
    """A tensor whose rows are computed when an op needs them. It behaves as the real one would."""

    contents: Contents
    layout_of_rows: RowLayout
    picks: Any  # its rows' numbers in `contents`, where it is a view that has not all of them in order
    steps: tuple[_Step, ...]  # the views that lead here from `contents`

    @classmethod
    def of(cls, tiling: Tiling, rows: Rows, layout: RowLayout) -> DeferredTensor:
        return cls._made(Contents(tiling, rows, layout), layout, rows.dtype, rows.device, None, ())

    @classmethod
    def _made(
        cls, contents: Contents, layout: RowLayout, dtype: Any, device: Any, picks: Any, steps: Any
    ) -> DeferredTensor:
        shell = layout.shell
        tensor = make_wrapper(
            cls, shell.shape, shell.stride(), shell.storage_offset(), dtype=dtype, device=device
        )
        tensor.contents, tensor.layout_of_rows, tensor.picks, tensor.steps = contents, layout, picks, steps
        return tensor

    def formula(self) -> Formula | None:
        """Returns its rows, or None once it has been computed."""
        contents = self.contents
        if contents.real is not None:
            return None
        rows = contents.rows if self.picks is None else PickedRows(contents.rows, self.picks)
        return Formula(rows, self.layout_of_rows)

    def computed(self) -> Tensor:
        """Returns the real tensor, which has no history for autograd."""
        with no_torch_function(), no_dispatch_modes():
            real = self.contents.compute()
            for step in self.steps:
                real = step(real)
            return real.detach()

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args and type(args[0]) is cls else None
        if first is not None and name in _READ_MEMORY:
            return func(first.computed(), *args[1:], **kwargs)
        with no_subclass_function():
            if first is not None and name in rewrites.BY_NAME and (formula := first.formula()):
                with suppress(rewrites.DoesNotApply):
                    return rewrites.rewritten(name, formula, first.contents.tiling, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with no_torch_function():
            # In inference mode, no autograd kernel has taken composite ops apart.
            is_whole = torch.is_inference_mode_enabled() and isinstance(func, OpOverload)
            if is_whole and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            own = [tensor for tensor in tensors_among((args, kwargs)) if type(tensor) is cls]
            if any(tensor.contents.real is None for tensor in own):
                with suppress(rules.NotRowWise):
                    return _row_wise(func, args, kwargs, own)
            return _on_real_tensors(func, args, kwargs, own)


def _row_wise(func: Any, args: Any, kwargs: Any, own: list[DeferredTensor]) -> Any:
    first = next(tensor for tensor in own if tensor.contents.real is None)
    tiling = first.contents.tiling

    def operand(tensor: DeferredTensor) -> Formula | Tensor:
        return tensor.formula() or tensor.computed()

    def operands(items: Any) -> list[Any]:
        return [operand(item) if type(item) is DeferredTensor else item for item in items]

    named = dict(zip(kwargs, operands(kwargs.values()), strict=True))
    result = rules.apply(func, operands(args), named, tiling)
    if isinstance(result, Formula):
        return DeferredTensor.of(tiling, *result)
    if isinstance(result, View):
        picks = first.picks
        if result.picks is not None:
            picks = result.picks if picks is None else picks[result.picks]
        steps = (*first.steps, _step(func, args[1:], kwargs))
        return DeferredTensor._made(first.contents, result.layout, first.dtype, first.device, picks, steps)
    if result is not None and _leads_to_a_gradient(own) and rules.reduces(func):
        for logits in first.contents.rows.all_logits():
            logits.is_reduced = True
    return result


def _step(func: Any, args: Any, kwargs: Any) -> _Step:
    return lambda tensor: func(tensor, *args, **kwargs)


def _leads_to_a_gradient(tensors: list[DeferredTensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _on_real_tensors(func: Any, args: Any, kwargs: Any, own: list[DeferredTensor]) -> Any:
    for tensor in own:
        if tensor.contents.real is None and _leads_to_a_gradient([tensor]):
            for logits in tensor.contents.rows.all_logits():
                logits.is_needed_whole = True
    reals = {id(tensor): tensor.computed() for tensor in own}
    real_args, real_kwargs = tree_map_only(DeferredTensor, lambda tensor: reals[id(tensor)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    written = next((tensor for tensor in own if reals[id(tensor)] is result), None)
    if written is None or not schema_of(func).is_mutable:
        return result
    if torch.Tag.inplace_view in func.tags:  # Such as `squeeze_`.
        with no_dispatch():
            func(*args, **kwargs)
        written.steps = (lambda _: result,)
    return written
