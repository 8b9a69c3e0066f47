"""Holds a resumed optimizer's state back, until the plan says which of it belongs on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from perfkit.core.optimizers import weights_of


class WaitingState:
    """Takes the state out of the next `load_state_dict`. A checkpoint saved meanwhile still has it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._state: dict[int, dict[str, Any]] = {}
        self._hooks = [
            optimizer.register_load_state_dict_pre_hook(self._take),
            optimizer.register_state_dict_post_hook(
                lambda _, own: own | {"state": own["state"] | self._state}
            ),
        ]

    def _take(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self._state = saved["state"]
        return saved | {"state": {}}

    def deliver(self, owns: Callable[[Tensor], bool], on_host: bool) -> None:
        """Loads the state of this rank's weights. With `on_host`, their large tensors stay there."""
        while self._hooks:
            self._hooks.pop().remove()
        optimizer, waiting, self._state = self._optimizer, self._state, {}
        if not waiting:
            return
        weights = weights_of(optimizer)
        own = {index: state for index, state in waiting.items() if owns(weights[index])}
        large = {
            index: {name: item for name, item in state.items() if on_host and _is_large(item, weights[index])}
            for index, state in own.items()
        }
        # Loading casts each tensor as the optimizer wants it. The groups have been loaded, and stay.
        small = {
            index: {n: item for n, item in state.items() if n not in large[index]}
            for index, state in own.items()
        }
        groups, first = optimizer.param_groups, 0
        numbered = []
        for group in groups:
            numbered.append({**group, "params": list(range(first, first := first + len(group["params"])))})
        optimizer.load_state_dict({"state": small, "param_groups": numbered})
        optimizer.param_groups = groups
        for index, tensors in large.items():
            optimizer.state[weights[index]].update(
                {n: t.to(weights[index].dtype) for n, t in tensors.items()}
            )


def _is_large(item: Any, weight: Tensor) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0 and item.shape == weight.shape
