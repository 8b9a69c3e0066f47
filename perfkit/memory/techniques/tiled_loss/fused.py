"""Takes a cross-entropy's gradients in forward, while each tile of logits is there.

That saves projecting the tiles again in backward, as Liger Kernel's fused linear cross-entropy does. Backward
uses them only if its formula shows that the loss alone has sent a gradient, and else computes its own.
"""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch import Tensor

from perfkit.memory.techniques.tiled_loss.gradients import OperandGradients
from perfkit.memory.techniques.tiled_loss.rows import MappedRows, PickedRows, ProjectedRows, Rows, index_of

_COPIES = ("clone", "_to_copy")


class LossGradient(MappedRows):
    """What a mean or a sum of `nll_loss` sends back to `of`, where the loss's own gradient is `scale`."""

    of: Rows
    scale: Tensor


class FusedLoss:
    """One cross-entropy of one projection's rows, or of some of them."""

    def __init__(self, log_probabilities: Rows, picks: np.ndarray) -> None:
        self._log_probabilities, self._picks = weakref.ref(log_probabilities), picks
        self._gradients: OperandGradients | None = None

    @classmethod
    def of(cls, rows: Rows, is_reduced: bool) -> FusedLoss | None:
        """Returns one if these rows are the `log_softmax` of a projection that has no other loss."""
        if getattr(rows, "op", None) != "_log_softmax" or not torch.is_grad_enabled():
            return None
        projection, picks = _copied_from(rows.parents[0])
        if not isinstance(projection, ProjectedRows):
            return None
        # Without the loss scale, a gradient underflows in float16.
        is_wide = all(each.dtype.is_floating_point and each.dtype != torch.half for each in rows.ancestors())
        is_one_to_one = len(np.unique(picks[picks >= 0])) == len(picks) > 0
        is_first, projection.has_a_loss = not projection.has_a_loss, True
        suits = is_first and is_reduced and is_wide and is_one_to_one and any(projection.needs)
        projection.fused = cls(rows, picks) if suits else None
        return projection.fused

    def losses(self, targets: Tensor, class_weights: Tensor | None, ignored: int, is_mean: bool) -> Tensor:
        """Returns each row's loss, and keeps the gradients of their mean or their sum."""
        rows = self._log_probabilities()
        assert rows is not None
        projection, wide = rows.ancestors()[-1], torch.promote_types(rows.dtype, torch.float32)
        assert isinstance(projection, ProjectedRows)
        self._gradients, is_known = OperandGradients(projection), targets != ignored
        classes, losses = (targets * is_known)[:, None], []
        class_weights = None if class_weights is None else class_weights.to(wide)
        shares = (is_known if class_weights is None else class_weights[classes[:, 0]] * is_known).to(wide)
        # Dividing now lets each element round as in plain training.
        seeds = shares / torch.where((count := shares.sum()) == 0, 1, count) if is_mean else shares
        for span, tile in rows.parents[0].tiles(times_as_large=2):  # It holds one copy, and not three.
            tile, seed = tile.to(wide), seeds[span, None]  # Nothing else holds a tile.
            tile -= tile.amax(1, keepdim=True)
            loss = torch.ops.aten.nll_loss_forward(tile, targets[span], class_weights, 0, ignored)[0]
            total = tile.exp_().sum(1, keepdim=True)
            losses.append(loss + total.log()[:, 0] * shares[span])
            tile = tile.mul_(seed / total).scatter_add_(1, classes[span], -seed).to(projection.dtype)
            self._gradients.add(index_of(self._picks[span], rows.device), tile)
            del tile
        return torch.where(is_known, torch.cat(losses), 0).to(rows.dtype)

    def scale_in(self, gradient: Rows) -> Tensor | None:
        """Returns the projection's gradient as a multiple of this loss's, or None if it is not one."""
        rows, picks = _copied_from(gradient)
        if getattr(rows, "op", None) != "_log_softmax_backward_data":
            return None
        of_loss, output = rows.parents
        is_own = isinstance(of_loss, LossGradient) and of_loss.of is output is self._log_probabilities()
        places = np.full(gradient.count, -1)
        places[self._picks] = np.arange(len(self._picks))
        return of_loss.scale if is_own and np.array_equal(picks, places) else None  # type: ignore[attr-defined]

    def gradients(self, scale: Tensor) -> list[Tensor | None] | None:
        """Returns the operands' gradients, if `losses` has taken them."""
        found = self._gradients and self._gradients.found
        return [each if each is None else each.mul_(scale) for each in found] if found else None


def _copied_from(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Looks through casts and picks. Returns the formula below them, and its row for each of these, or -1."""
    picks = np.arange(rows.count)
    while isinstance(rows, PickedRows) or getattr(rows, "op", None) in _COPIES:
        rows, picks = rows.parents[0], rows.parent_picks(picks)
    return rows, picks
