"""How a check compares a feature's training with plain training."""

from __future__ import annotations

from typing import NamedTuple

import torch

from perfkit.cli.self_check.models import Weights

ROUNDING = 1e-4  # for other kernels, and other orders of summing


class Skipped(NamedTuple):
    reason: str


class CheckFailed(Exception):
    pass


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


def difference(weights: Weights, plain: Weights) -> float:
    expect(weights.keys() == plain.keys(), "the state_dict has other keys than plain training's")
    gaps = [(weights[name].double() - plain[name].double()).abs().max() for name in plain]
    return float(torch.stack(gaps).max().nan_to_num(torch.inf))


def expect_same(weights: Weights, plain: Weights, tolerance: float = 0.0) -> str:
    gap = difference(weights, plain)
    expect(gap <= tolerance, f"the weights end {gap:.1e} from plain training's")
    return f"within {gap:.0e} of plain training" if gap else "bit-identical"


def without_tf32() -> None:
    """For the rest of the process. With it, other devices and splits would differ by more than rounding."""
    torch.backends.cudnn.allow_tf32 = False
