"""Every feature has the same idea of what a batch holds."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from perfkit.core.trees import shapes_in
from perfkit.trainer.batches import collated_shapes


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize("make", [dict, SimpleNamespace, Slotted, lambda x, y: [SimpleNamespace(x=x), (y,)]])
def test_shapes_are_found_in_containers_and_plain_objects(make):
    batch = make(x=torch.ones(4, 3), y=torch.ones(4))
    assert list(map(list, collated_shapes(batch))) == shapes_in(batch) == [[4, 3], [4]]
