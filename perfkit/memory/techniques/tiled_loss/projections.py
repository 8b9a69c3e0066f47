"""Makes chosen matrix products return deferred tensors, and takes their gradients back a tile at a time."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from perfkit._torch.autograd import in_func_transform, top_saved_tensor_hooks
from perfkit._torch.dispatch import has_function_mode
from perfkit.core.storages import PLAIN_TYPES, dense
from perfkit.formats.memory_plan import TiledLoss
from perfkit.memory.model_parts import is_perfkits
from perfkit.memory.techniques.tiled_loss.contents import RowLayout, Tiling
from perfkit.memory.techniques.tiled_loss.deferred import DeferredTensor
from perfkit.memory.techniques.tiled_loss.gradients import OperandGradients
from perfkit.memory.techniques.tiled_loss.operands import KeptOperand
from perfkit.memory.techniques.tiled_loss.rows import Logits, ProjectedRows, Rows, StoredRows
from perfkit.patches import Patches
from perfkit.recompute.recording import pause_recording
from perfkit.recompute.values import no_ambient_state

Site = tuple[str, int, int]  # a function, and the widths of its output and its input
_EINSUM = re.compile(r"(?P<rows>[\w.]+)(?P<inner>\w),(?P<weight>\w\w)->(?P=rows)(?P<outer>\w)")


class Projection(NamedTuple):
    """A product of rows and a matrix."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    is_transposed: bool = False  # The weight is [input, output].

    @property
    def widths(self) -> tuple[int, int]:
        first, second = self.weight.shape
        return (second, first) if self.is_transposed else (first, second)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Projection:
    return Projection(input, weight, bias)


def _matmul(input: Tensor, other: Tensor) -> Projection:
    return Projection(input, other, None, True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Projection:
    return Projection(mat1, mat2, input, True)


def _einsum(equation: str, hidden: Tensor, weight: Tensor) -> Projection | None:
    match = _EINSUM.fullmatch(str(equation).replace(" ", ""))
    if not match or {*match["weight"]} != {match["inner"], match["outer"]} - {*match["rows"]}:
        return None
    return Projection(hidden, weight, None, match["weight"][0] == match["inner"])


_FUNCTIONS: dict[str, tuple[Any, str, Callable[..., Projection | None]]] = {
    "linear": (torch.nn.functional, "linear", _linear),
    "matmul": (torch, "matmul", _matmul),
    "mm": (torch, "mm", _matmul),
    "addmm": (torch, "addmm", _addmm),
    "einsum": (torch, "einsum", _einsum),
    "Tensor.matmul": (Tensor, "matmul", _matmul),
    "Tensor.mm": (Tensor, "mm", _matmul),
    "@": (Tensor, "__matmul__", _matmul),
}


class DeferredProjections:
    """A context in which the products that `wants` picks are deferred.

    It patches the few functions that can make one, which costs the step's other ops nothing.

    Args:
        wants: Gets a site and its output's bytes. It returns None to leave the product alone, and otherwise
            whether the product itself is tiled, so that not even one copy of the logits exists.
        functions: The names of those to patch. The default is all.
    """

    def __init__(
        self,
        tiling: Tiling,
        wants: Callable[[Site, int], bool | None],
        functions: Collection[str] = _FUNCTIONS,
    ) -> None:
        self.tiling, self._wants, self._functions = tiling, wants, functions
        self._patches = Patches()

    def __enter__(self) -> DeferredProjections:
        self._thread, self._hooks = threading.get_ident(), top_saved_tensor_hooks()
        for function in self._functions:
            self._patches.wrap(*_FUNCTIONS[function][:2], functools.partial(self._call, function))
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()

    def _call(self, function: str, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        try:
            found = _FUNCTIONS[function][2](*args, **kwargs)
        except TypeError:  # It has other arguments, such as `out`.
            found = None
        if found is None or not isinstance(found.weight, Tensor) or found.weight.dim() != 2:
            return original(*args, **kwargs)
        site = (function, *found.widths)
        nbytes = found.hidden.numel() // max(site[2], 1) * site[1] * _dtype_of(found).itemsize
        if (is_tiled := self._wants(site, nbytes)) is None or not self._may_defer():
            return original(*args, **kwargs)
        if has_function_mode():  # A mode, such as a pipeline's, must see one call, under its usual name.
            again = functools.wraps(original)(functools.partial(self._call, function, original))
            return handle_torch_function(again, (), *args, **kwargs)
        if not _is_ordinary(found):
            return original(*args, **kwargs)
        logits = Logits(
            site,
            nbytes,
            str(found.hidden.device),
            self.tiling.tiles,
            timings=[] if self.tiling.on_bytes else None,
        )
        self.tiling.logits.append(logits)
        if not is_tiled:
            # A tape would try to replay the product, which takes a second copy.
            with pause_recording(), logits.projecting(found.hidden.device, 1.0):
                real = original(*args, **kwargs)
            return _Stored.apply(real, self.tiling, logits)
        weight = found.weight.t() if found.is_transposed else found.weight
        return _Projected.apply(found.hidden, weight, found.bias, _dtype_of(found), self.tiling, logits)

    def _may_defer(self) -> bool:
        """A checkpoint reruns its code in backward, where nothing is patched, and needs the same graph."""
        hooks = top_saved_tensor_hooks()
        is_checkpointed = hooks != self._hooks and not is_perfkits(hooks and hooks[0])
        return threading.get_ident() == self._thread and not is_checkpointed and not in_func_transform()


def deferring(
    loss: TiledLoss | None, on_bytes: Callable[[str, int], None] | None = None
) -> DeferredProjections | None:
    """Returns the context that applies a plan's tiled loss to one forward pass."""
    if loss is None:
        return None
    return DeferredProjections(
        Tiling(not loss.rounds, on_bytes, loss.tiles, loss.fused),
        lambda site, nbytes: loss.includes_projection if site in loss.projections else None,
        {function for function, *_ in loss.projections} & _FUNCTIONS.keys(),
    )


def _dtype_of(found: Projection) -> torch.dtype:
    kind, dtype = found.hidden.device.type, found.hidden.dtype
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast and dtype is not torch.float64 else dtype


def _is_ordinary(found: Projection) -> bool:
    """Whether these are plain tensors that fit together, so that torch itself would not complain."""
    hidden, bias = found.hidden, found.bias
    tensors = [hidden, found.weight] if bias is None else [hidden, found.weight, bias]
    # Another subclass would get its ops with a deferred tensor first, and not know what to do.
    if not all(type(t) in PLAIN_TYPES and dense(t) is not None and t.is_floating_point() for t in tensors):
        return False
    dtypes = {_dtype_of(found._replace(hidden=tensor)) for tensor in tensors}
    outer, inner = found.widths
    fits = hidden.dim() > 1 and hidden.numel() and hidden.size(-1) == inner and outer > 1
    return bool(fits and len(dtypes) == len({t.device for t in tensors}) == 1) and (
        bias is None or bias.shape == (outer,)
    )


def _deferred(tiling: Tiling, rows: Rows, shape: tuple[int, ...]) -> Tensor:
    return DeferredTensor.of(tiling, rows, RowLayout.dense(shape, len(shape) - 1))


class _Stored(torch.autograd.Function):
    """Defers what follows real logits. Their gradient is written over them."""

    @staticmethod
    def forward(ctx: Any, real: Tensor, tiling: Tiling, logits: Logits) -> Tensor:
        with no_ambient_state():
            ctx.rows = StoredRows(real.detach().contiguous())
            ctx.rows.logits = logits
            return _deferred(tiling, ctx.rows, real.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, ctx.rows = ctx.rows, None
        if type(gradient) is not DeferredTensor or torch.is_grad_enabled():
            return gradient, None, None
        gradient.contents.compute(over=rows)
        return gradient.computed(), None, None


class _Projected(torch.autograd.Function):
    """Defers the product too. One pass over the gradient's tiles gives the gradients of all its operands."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: Any,
        tiling: Tiling,
        logits: Logits,
    ) -> Tensor:
        needs_hidden, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(hidden if needs_weight else None, weight if needs_hidden else None)
        ctx.shape, ctx.dtypes = hidden.shape, [None if t is None else t.dtype for t in (hidden, weight, bias)]
        with no_ambient_state():
            inputs = hidden.detach().to(dtype).reshape(-1, hidden.size(-1))
            offsets = None if bias is None else bias.detach().to(dtype, copy=True)
            ctx.rows = ProjectedRows(
                KeptOperand(inputs, hidden), KeptOperand(weight.detach().to(dtype), weight), offsets
            )
            ctx.rows.logits, ctx.rows.needs, ctx.rows.weight_dtype = (
                logits,
                ctx.needs_input_grad[:3],
                weight.dtype,
            )
            return _deferred(tiling, ctx.rows, (*hidden.shape[:-1], weight.size(0)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        rows, ctx.rows = ctx.rows, None
        formula = gradient.formula() if type(gradient) is DeferredTensor else None
        if formula and rows and formula.layout.axis == gradient.dim() - 1 and not torch.is_grad_enabled():
            with no_ambient_state():
                found = _gradients_by_tile(formula.rows, rows)
        else:
            whole = gradient.reshape(-1, gradient.size(-1))
            found = [
                None if weight is None else whole @ weight.to(whole.dtype),
                None if hidden is None else whole.t() @ hidden.reshape(-1, hidden.size(-1)).to(whole.dtype),
                whole.sum(0) if ctx.needs_input_grad[2] else None,
            ]
        found[0] = None if found[0] is None else found[0].view(ctx.shape)
        cast = (
            each if each is None else each.to(dtype) for each, dtype in zip(found, ctx.dtypes, strict=True)
        )
        return *cast, None, None, None


def _gradients_by_tile(gradient: Rows, rows: ProjectedRows) -> list[Tensor | None]:
    fused, rows.fused = rows.fused, None
    if fused is not None and (scale := fused.scale_in(gradient)) is not None:
        assert rows.logits is not None
        rows.logits.can_be_fused = True
        if not rows.may_have_changed and (found := fused.gradients(scale)):
            return found
    del fused
    gradients = OperandGradients(rows)
    for span, tile in gradient.tiles():
        gradients.add(span, tile)
        del tile
    return gradients.found
