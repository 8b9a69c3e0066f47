"""Keeps a model whose weights were lost with another rank from being saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from perfkit.errors import PerfkitError


class WeightsLost(PerfkitError):
    """The refusal to save a model of which another rank held a part."""

    def __init__(self, what: str = "A part of the model") -> None:
        super().__init__(
            f"{what} was held by another rank, and is not in this process, so it cannot be saved. Resume "
            "from the last checkpoint."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return PerfkitError, self.args


class RefusesLostWeights:
    """A pre-hook of `state_dict` that raises `WeightsLost`, before `torch.save` has emptied a file."""

    def __init__(self, is_lost: Callable[[Tensor], bool]) -> None:
        self._is_lost = is_lost

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
            if self._is_lost(parameter):
                raise WeightsLost(f"All or part of {name}")


def refuse_saving(model: nn.Module, is_lost: Callable[[Tensor], bool]) -> None:
    """Makes each module refuse its `state_dict` for as long as one of its parameters is lost."""
    for module in model.modules():
        if any(map(is_lost, module.parameters(recurse=False))):
            module.register_state_dict_pre_hook(RefusesLostWeights(is_lost))
