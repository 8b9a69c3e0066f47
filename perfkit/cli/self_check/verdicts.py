"""How a check compares a feature's training with plain training."""

from __future__ import annotations

from typing import NamedTuple

import torch

from perfkit.cli.self_check.models import Weights

ROUNDING = 1e-4  # for other kernels, and other orders of summing


class Skipped(NamedTuple):
    """What a check returns when it finds that it cannot run on this machine."""

    reason: str


class CheckFailed(Exception):
    """A feature ran, but did not do what it promises."""


def expect(condition: object, otherwise: str) -> None:
    """Fails the check with the message `otherwise`, unless `condition` holds."""
    if not condition:
        raise CheckFailed(otherwise)


def difference(weights: Weights, plain: Weights) -> float:
    """Returns the largest absolute difference of any weight. NaN counts as infinite."""
    expect(weights.keys() == plain.keys(), "the state_dict has other keys than plain training's")
    gaps = [(weights[name].double() - plain[name].double()).abs().max() for name in plain]
    return float(torch.stack(gaps).max().nan_to_num(torch.inf))


def expect_same(weights: Weights, plain: Weights, tolerance: float = 0.0) -> str:
    """Fails the check if the weights differ by more than `tolerance`. Returns how close they are."""
    gap = difference(weights, plain)
    expect(gap <= tolerance, f"the weights end {gap:.1e} from plain training's")
    return f"within {gap:.0e} of plain training" if gap else "bit-identical"


def without_tf32() -> None:
    """Turns off TF32 in this process. With it, devices and splits would differ by more than rounding."""
    torch.backends.cudnn.allow_tf32 = False
