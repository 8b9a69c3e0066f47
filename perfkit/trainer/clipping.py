"""Makes gradient clipping use the whole model's norm, when its gradients lie on several devices or ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from perfkit._torch.modules import wrap_total_norm
from perfkit.patches import Patches

LocalNorm = Callable[[list[Tensor]], Tensor]
# It gets the gradients at hand, the order of the norm, and torch's own norm of any list of gradients.
TotalNorm = Callable[[list[Tensor], float, LocalNorm], Tensor]


def use_total_norm(patches: Patches, total_norm: TotalNorm) -> None:
    """Replaces the norm inside `clip_grad_norm_`, which Lightning and users' own hooks both call."""

    def norm(
        torchs: Callable[..., Tensor],
        tensors: Tensor | Iterable[Tensor],
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Tensor:
        gradients = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        total = total_norm(gradients, float(norm_type), lambda some: torchs(some, norm_type, False, foreach))
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(f"The total norm of order {norm_type} for gradients is non-finite.")
        return total

    wrap_total_norm(patches, norm)
