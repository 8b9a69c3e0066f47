"""The ATen ops that work row by row, and what each makes of a formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perfkit._torch.dispatch import OpOverload, schema_of
from perfkit.core.storages import dense
from perfkit.memory.techniques.tiled_loss.contents import RowLayout, Tiling
from perfkit.memory.techniques.tiled_loss.fused import FusedLoss, LossGradient
from perfkit.memory.techniques.tiled_loss.rows import (
    MappedRows,
    PickedRows,
    Rows,
    StoredRows,
    ZeroRows,
    unchanging,
)

aten = torch.ops.aten
_NO_REDUCTION, _MEAN, _SUM = range(3)
# Each element, or each row, gets the same bits wherever it lies in its tensor. A CPU runs the last elements
# of a tensor through scalar code, which for other ops may round otherwise.
_EXACT = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "abs", "exp", "clone", "_to_copy", "where", "masked_fill"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "clamp", "clamp_min", "clamp_max", "relu"}
    | {"logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not"}
    | {"_log_softmax", "_softmax", "_log_softmax_backward_data", "_softmax_backward_data"}
    | {"amax", "amin", "max", "min", "argmax", "argmin", "topk", "any", "all", "gather"}
)


class NotRowWise(Exception):
    """The op needs its operands whole."""


class Formula(NamedTuple):
    """A deferred operand or result."""

    rows: Rows
    layout: RowLayout


class View(NamedTuple):
    """A view of the first operand. `picks` has the numbers of its rows, unless it has all, in order."""

    layout: RowLayout
    picks: np.ndarray | None = None


class _Call:
    """An op's arguments, by name."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tiling: Tiling) -> None:
        self.func, self.name, self.tiling = func, func.overloadpacket.__name__, tiling
        self._parameters = schema_of(func).arguments
        self.given = {p.name: item for p, item in zip(self._parameters, args, strict=False)} | kwargs
        formulas = [item for item in self.given.values() if isinstance(item, Formula)]
        _require(bool(formulas))
        self.rows, self.layout = formulas[0]
        self.shape, self.axis = self.layout.shell.shape, self.layout.axis

    def __getitem__(self, name: str) -> Any:
        if name in self.given:
            return self.given[name]
        return next((p.default_value for p in self._parameters if p.name == name), None)

    def on_first(self, first: Any, **changes: Any) -> Any:
        """Runs the op with another first argument."""
        return self.func(**self.given | {self._parameters[0].name: first} | changes)

    def require_first_is_deferred(self) -> None:
        _require(isinstance(self.given[self._parameters[0].name], Formula))

    def names_the_axis(self, dim: Any) -> bool:
        dims = dim if isinstance(dim, list | tuple) else [] if dim is None else [dim]
        return [each % len(self.shape) for each in dims] == [self.axis]

    def require_same_bits(self, is_exact: bool) -> None:
        _require(is_exact or self.tiling.may_round(self.rows))

    def row_numbers(self) -> Tensor:
        """Returns each row's number, in the operand's shape with the rows one element long."""
        return self.layout.shaped(torch.arange(self.rows.count, device="cpu")[:, None])

    def rows_of(self, operand: Formula | Tensor, width: int | None = None) -> Rows:
        """Returns an operand's rows, broadcast to those of the first formula."""
        if isinstance(operand, Formula):
            _require(operand.layout.axis == self.axis and operand.layout.shell.shape == self.shape)
            return operand.rows
        shape = [*self.shape[: self.axis], width or self.rows.width, *self.shape[self.axis + 1 :]]
        pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
        _require(dense(operand) is not None)
        _require(operand.dim() <= len(shape) and all(own in (1, wanted) for own, wanted in pairs))
        _require(operand.device == self.rows.device)
        return StoredRows(unchanging(operand).expand(shape).movedim(self.axis, -1))

    def mapped(self, **changes: Any) -> Rows:
        """Returns the formula that runs the op on the same rows of all its operands."""
        func, given = self.func, self.given | changes
        names = [name for name, item in given.items() if isinstance(item, Formula) or _has_rows(item)]
        parents = [self.rows_of(given[name]) for name in names]
        rest = {name: _kept(item) for name, item in given.items() if name not in names}
        return MappedRows(
            lambda *tiles: func(**rest, **dict(zip(names, tiles, strict=True))), parents, self.name
        )

    def over_tiles(self, reduce: Callable[[slice, Tensor], Any]) -> list[Tensor]:
        """Returns each of the function's outputs, for all rows."""
        results = []
        with self.tiling.timed(self.rows.device):
            for span, tile in self.rows.tiles():
                result = reduce(span, tile)
                results.append((result,) if isinstance(result, Tensor) else result)
                del tile
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _require(condition: object) -> None:
    if not condition:
        raise NotRowWise


def _is_real(item: Any) -> bool:
    return isinstance(item, Tensor) and dense(item) is not None


def _has_rows(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0


def _kept(item: Any) -> Any:
    return item.clone() if isinstance(item, Tensor) else item


# Views.


def _reshape(call: _Call) -> View:
    shell, before = call.on_first(call.layout.shell), math.prod(call.shape[: call.axis])
    fits = (
        d for d, n in enumerate(shell.shape) if n == call.rows.width and math.prod(shell.shape[:d]) == before
    )
    axis = next(fits, None)
    _require(axis is not None and call["dtype"] is None)
    return View(RowLayout(shell, axis or 0))


def _reorder(call: _Call) -> View:
    """Follows the rows through an op that picks or permutes them."""
    axis, dim = call.axis, (call["dim"] or 0) % len(call.shape)
    if call.name in ("slice", "select"):
        shell = call.on_first(call.layout.shell)
        _require(dim != axis or shell.shape == call.shape)
        axis -= call.name == "select" and dim < axis
    else:
        shell, marked = call.on_first(call.layout.shell), [1] * len(call.shape)
        marked[axis] = 2
        axis = call.on_first(torch.empty(marked, device="meta")).shape.index(2)
    picks = call.on_first(call.row_numbers()).reshape(-1).numpy()
    is_whole = np.array_equal(picks, np.arange(call.rows.count))
    return View(RowLayout(shell, axis), None if is_whole else picks)


# Ops that give rows as wide as they get.


def _pointwise(call: _Call) -> Formula:
    device, order = call["device"], call["memory_format"]
    _require((device is None or device == call.rows.device) and not call["pin_memory"])
    _require(call["layout"] in (None, torch.strided))
    _require(order in (None, torch.preserve_format, torch.contiguous_format))
    call.require_same_bits(call.name in _EXACT and call["alpha"] in (None, 1))
    like = None if order is torch.contiguous_format else call.layout.shell
    rows = call.mapped(**({"memory_format": None} if order else {}))
    return Formula(rows, RowLayout.dense(call.shape, call.axis, like))


def _along_rows(call: _Call) -> Formula:
    _require(call.names_the_axis(call["dim"]))
    call.require_same_bits(_rows_are_as_in_plain_training(call))
    if not call.layout.shell.is_contiguous():  # The kernel would hold a contiguous copy beside its output.
        call.tiling.count_briefly(call.rows, copies=2)
    return Formula(call.mapped(dim=1), RowLayout.dense(call.shape, call.axis))


def _rows_are_as_in_plain_training(call: _Call) -> bool:
    """Whether the kernel sees contiguous rows as it would, and on a GPU at the same alignment."""
    is_shifted = any(isinstance(rows, PickedRows) for rows in call.rows.ancestors())
    is_aligned = call.rows.device.type != "cuda" or not is_shifted or call.rows.width % 8 == 0
    return call.axis == len(call.shape) - 1 and is_aligned


def _select_rows(call: _Call) -> Formula:
    """`logits[mask]` and `logits[numbers]`."""
    call.require_first_is_deferred()
    indices = _leading_indices(call, call.shape, call.axis)
    numbers = aten.index(call.row_numbers(), indices)
    shape = (*numbers.shape[:-1], call.rows.width)
    return Formula(PickedRows(call.rows, numbers.reshape(-1).numpy()), RowLayout.dense(shape, len(shape) - 1))


def _leading_indices(call: _Call, shape: Sequence[int], axis: int) -> list[Tensor | None]:
    indices = call["indices"]
    _require(all(index is None or _is_real(index) for index in indices))
    covered = sum(1 if index is None or index.dtype is not torch.bool else index.dim() for index in indices)
    _require(covered <= axis == len(shape) - 1)
    return [index if index is None else index.cpu() for index in indices]


def _new_zeros(call: _Call) -> Formula | Tensor:
    size, rows = call["size"], call.rows
    if len(size) < 2 or size[-1] != rows.width or call["dtype"] not in (None, rows.dtype):
        return _needs_no_values(call)
    _require(call["device"] in (None, rows.device))
    zeros = ZeroRows(math.prod(size[:-1]), rows.width, rows.dtype, rows.device)
    return Formula(zeros, RowLayout.dense(size, len(size) - 1))


def _place_rows(call: _Call) -> Formula:
    """The backward of `_select_rows`, which puts the rows into zeros."""
    values = call["values"]
    _require(
        isinstance(call["self"], Formula) and isinstance(call.rows, ZeroRows) and isinstance(values, Formula)
    )
    _require(values.layout.axis == values.layout.shell.dim() - 1)
    places = aten.index(call.row_numbers(), _leading_indices(call, call.shape, call.axis)).reshape(-1).numpy()
    _require(len(np.unique(places)) == len(places) == values.rows.count)
    picks = np.full(call.rows.count, -1)
    picks[places] = np.arange(len(places))
    return Formula(PickedRows(values.rows, picks), RowLayout.dense(call.shape, call.axis))


def _pad_with_zeros(call: _Call) -> Formula:
    """The backward of `slice` and `select`."""
    sizes = list(call["input_sizes"])
    dim = call["dim"] % len(sizes)
    axis = call.axis + (call.name == "select_backward" and dim <= call.axis)
    _require(sizes[axis] == call.rows.width)
    narrow = [*sizes[:axis], 1, *sizes[axis + 1 :]]
    picks = call.on_first(call.row_numbers() + 1, input_sizes=narrow).reshape(-1).numpy() - 1
    return Formula(PickedRows(call.rows, picks), RowLayout.dense(sizes, axis))


def _needs_no_values(call: _Call) -> Tensor:
    rows = call.rows
    return call.on_first(torch.empty((), dtype=rows.dtype, device=rows.device).expand(call.shape))


# Ops that give a few values for each row. They are computed at once.


def _reduce(call: _Call) -> Any:
    call.require_first_is_deferred()
    if call["dim"] is None and call.name in ("sum", "max", "min", "any", "all"):
        call.require_same_bits(call.name in _EXACT)
        return call.on_first(*call.over_tiles(lambda _, tile: call.on_first(tile)[None]))
    _require(call.names_the_axis(call["dim"]))
    call.require_same_bits(call.name in _EXACT)
    along = {"dim": [1] if isinstance(call["dim"], list | tuple) else 1}
    keeps_dim = call.name in ("topk", "gather") or call["keepdim"]
    if call.name == "gather":
        index = call["index"]
        _require(_is_real(index) and index.movedim(call.axis, -1).shape[:-1] == call.layout.others)
        index = index.movedim(call.axis, -1).reshape(call.rows.count, -1)
        parts = call.over_tiles(lambda span, tile: call.on_first(tile, index=index[span], **along))
    else:
        along |= {} if call.name == "topk" else {"keepdim": True}
        parts = call.over_tiles(lambda _, tile: call.on_first(tile, **along))
    shaped = [call.layout.shaped(part).contiguous() for part in parts]
    results = [part if keeps_dim else part.squeeze(call.axis) for part in shaped]
    return results[0] if len(results) == 1 else tuple(results)


def _targets(call: _Call) -> Tensor:
    _require(isinstance(call["self"], Formula) and call.axis == 1 and _is_real(call["target"]))
    _require(call["target"].shape == call.layout.others)
    return call["target"].reshape(-1).long()


def _nll_loss(call: _Call) -> tuple[Tensor, Tensor]:
    targets, weight, ignored = _targets(call), call["weight"], call["ignore_index"]
    call.require_same_bits(call.name == "nll_loss_forward" and weight is None)
    fused = FusedLoss.of(call.rows, call["reduction"] != _NO_REDUCTION)
    if fused is not None and call.tiling.fuses:
        call.tiling.fuses = False  # Each further one would hold a gradient of the weight.
        with call.tiling.timed(call.rows.device):
            losses = fused.losses(targets, weight, ignored, call["reduction"] == _MEAN)
    else:
        (losses,) = call.over_tiles(
            lambda span, tile: aten.nll_loss_forward(tile, targets[span], weight, _NO_REDUCTION, ignored)[0]
        )
    if call["reduction"] == _NO_REDUCTION:
        return losses.view(call.layout.others), losses.new_zeros(())
    # The same kernel adds them up in the same order, given one class for each row.
    only_class = torch.where(targets == ignored, -1, 0)
    if weight is None:
        return aten.nll_loss_forward(-losses[:, None], only_class, None, call["reduction"], -1)
    total_weight = (weight[targets * (only_class + 1)] * (only_class + 1)).sum()
    return losses.sum() / (total_weight if call["reduction"] == _MEAN else 1), total_weight


def _nll_loss_backward(call: _Call) -> Formula:
    targets, rows, reduction, gradient = _targets(call), call.rows, call["reduction"], call["grad_output"]
    _require(_is_real(gradient))
    settings = _kept(call["weight"]), reduction, call["ignore_index"], _kept(call["total_weight"])
    one = torch.empty((), dtype=rows.dtype, device=rows.device)
    width, shared = rows.width, gradient.clone()

    def of_tile(targets: Tensor, own: Tensor | None = None) -> Tensor:
        of_loss = shared if own is None else own[:, 0]
        return aten.nll_loss_backward(of_loss, one.expand(len(targets), width), targets[:, 0], *settings)

    columns = [targets.clone(), shared] if reduction == _NO_REDUCTION else [targets.clone()]
    parents = [StoredRows(column.reshape(-1, 1)) for column in columns]
    of_rows = (MappedRows if reduction == _NO_REDUCTION else LossGradient)(of_tile, parents)
    if isinstance(of_rows, LossGradient):
        of_rows.of, of_rows.scale = rows, shared
    return Formula(of_rows, RowLayout.dense(call.shape, call.axis))


_GROUPS: dict[Callable[[_Call], Any], tuple[str, ...]] = {
    _reshape: ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "detach", "alias"),
    _reorder: ("t", "transpose", "permute", "slice", "select"),
    _pointwise: ("_to_copy", "masked_fill"),
    _along_rows: ("_log_softmax", "_softmax", "_log_softmax_backward_data", "_softmax_backward_data"),
    _select_rows: ("index",),
    _new_zeros: ("new_zeros",),
    _place_rows: ("index_put",),
    _pad_with_zeros: ("slice_backward", "select_backward"),
    _needs_no_values: (
        "new_empty",
        "new_ones",
        "new_full",
        "zeros_like",
        "ones_like",
        "full_like",
        "empty_like",
    ),
    _reduce: (
        *("sum", "mean", "logsumexp", "amax", "amin", "max", "min"),
        *("argmax", "argmin", "topk", "gather", "any", "all"),
    ),
    _nll_loss: ("nll_loss_forward", "nll_loss2d_forward"),
    _nll_loss_backward: ("nll_loss_backward", "nll_loss2d_backward"),
}
_BY_NAME = {name: rule for rule, names in _GROUPS.items() for name in names}


@functools.cache
def _rule_for(func: Any) -> Callable[[_Call], Any] | None:
    if not isinstance(func, OpOverload) or func.namespace != "aten" or schema_of(func).is_mutable:
        return None
    is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    if is_pointwise and len(schema_of(func).returns) == 1:
        return _pointwise
    return _BY_NAME.get(func.overloadpacket.__name__)


def apply(func: Any, args: Sequence[Any], kwargs: dict[str, Any], tiling: Tiling) -> Any:
    """Returns a `Formula`, a `View` or the op's real result. Raises `NotRowWise` for any other op."""
    if (rule := _rule_for(func)) is None:
        raise NotRowWise
    return rule(_Call(func, args, kwargs, tiling))


def reduces(func: Any) -> bool:
    return _rule_for(func) in (_reduce, _nll_loss)
