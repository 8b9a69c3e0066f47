"""What perfkit assumes of `torch.func`."""

from __future__ import annotations

import torch
from torch import Tensor, func

from perfkit._torch import transforms


def check_transforms_show_by_name_and_can_be_left() -> None:
    seen = []

    def transformed(row: Tensor) -> Tensor:
        seen.append((transforms.may_be_transformed(), transforms.running_transforms()))
        with transforms.outside_transforms():
            assert not transforms.may_be_transformed()
        return row.sum()

    func.vmap(func.grad(transformed))(torch.ones(2, 2))
    assert seen == [(True, ["vmap", "grad"])] and not transforms.running_transforms()
    with torch.autograd.forward_ad.dual_level():
        assert transforms.may_be_transformed()
