"""Applies a placement to a model: moves its weights, and makes inputs and operands follow them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from perfkit._torch.autograd import gradient_device
from perfkit.core.devices import CPU
from perfkit.core.weights import move_optimizer_state
from perfkit.patches import Patches
from perfkit.placement.assignment import Assignment, assign, own_tensors
from perfkit.placement.operands import OperandMover
from perfkit.placement.weights import move_weights


class PlacedModel:
    """A model spread over devices. Call `apply` between steps as often as needed, and `release` last."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # Where tensors of earlier placements may still be, such as a cache or a list of losses.
        self.other_devices: list[torch.device] = []
        self._mover: OperandMover | None = None
        self._hooks: list[RemovableHandle] = []
        self._patches = Patches()

    def apply(self, assignment: Assignment, optimizers: Iterable[Optimizer] = ()) -> None:
        """Moves the weights, gradients and optimizer state. With several devices, it also adds hooks."""
        while self._hooks:
            self._hooks.pop().remove()
        others = [device for device in self.other_devices if device not in assignment.devices]
        is_spread = len(assignment.devices) + len(others) > 1
        if not is_spread and self._mover:
            self._mover.leave()
            self._patches.undo()
            self._mover = None
        move_weights(assignment)
        move_optimizer_state(optimizers)
        if is_spread:
            self._follow(assignment, others)

    def release(self, optimizers: Iterable[Optimizer] = ()) -> None:
        """Leaves a plain model on the CPU."""
        self.other_devices = []
        self.apply(assign(self.model, {}, CPU), optimizers)

    def _follow(self, assignment: Assignment, others: list[torch.device]) -> None:
        if self._mover is None:
            self._mover = OperandMover().__enter__()
            self._patches.wrap(BackwardCFunction, "apply", _return_gradients_home)
            self._patches.wrap(nn.utils, "parameters_to_vector", _joined_on_host)
            self._patches.wrap(prune, "custom_from_mask", _mask_beside_weight)
        holders = Counter(id(tensor) for module in self.model.modules() for tensor in own_tensors(module))
        tied = {key for key, count in holders.items() if count > 1}
        self._mover.configure(_in_running_order(assignment), tied, others)
        for module, device in assignment.undivided_modules() if len(assignment.devices) > 1 else ():
            # Through the base class, since a scripted module hides the method and still runs the hook.
            hook = _InputMover(self._mover, device)
            self._hooks.append(
                nn.Module.register_forward_pre_hook(module, hook, prepend=True, with_kwargs=True)
            )


def _in_running_order(assignment: Assignment) -> list[torch.device]:
    reached = list(dict.fromkeys(assignment.layers().values()))
    return reached if assignment.root_device in reached else [assignment.root_device, *reached]


class _InputMover:
    """A forward pre-hook that moves a module's tensor arguments to its device.

    Lists, dicts and other objects pass unchanged, because the module may write to them.
    """

    def __init__(self, mover: OperandMover | None = None, device: torch.device = CPU) -> None:
        self._mover, self._device = mover, device

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._mover is None:
            return None
        copies: list[tuple[Tensor, Tensor]] = []
        return self._bring(args, copies), {key: self._bring(value, copies) for key, value in kwargs.items()}

    def _bring(self, value: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
        if isinstance(value, PackedSequence):
            return value.to(self._device)  # type: ignore[arg-type]
        if type(value) is tuple:
            return tuple(self._bring(item, copies) for item in value)
        if not isinstance(value, Tensor) or self._mover is None:
            return value
        for original, copy in copies:  # Attention asks whether its query is its key.
            if original is value:
                return copy
        copies.append((value, self._mover.bring_input(value, self._device)))
        return copies[-1][1]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model, such as a moving average, outlives the placement: its hooks do nothing.
        return _InputMover, ()


def _joined_on_host(join: Callable[..., Tensor], parameters: Iterable[Tensor]) -> Tensor:
    """Runs `parameters_to_vector` on the CPU for weights of several devices, as global pruning needs."""
    weights = list(parameters)
    is_spread = len({weight.device for weight in weights}) > 1
    return join([weight.cpu() for weight in weights] if is_spread else weights)


def _mask_beside_weight(apply: Callable[..., Any], module: nn.Module, name: str, mask: Tensor) -> Any:
    return apply(module, name, mask.to(getattr(module, name).device))


def _return_gradients_home(backward: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    """Runs a custom `Function`'s backward, and moves each gradient to the device of its input."""
    results = backward(node, *gradients)
    if isinstance(results, Tensor):
        results = (results,)
    if not isinstance(results, tuple):
        return results
    homes = [gradient_device(source, slot) for source, slot in node.next_functions if source is not None]
    needed = [index for index, needs in enumerate(node.needs_input_grad) if needs]
    home_of = dict(zip(needed, homes, strict=False))
    moved = tuple(
        result.to(home_of[index]) if index in home_of and isinstance(result, Tensor) else result
        for index, result in enumerate(results)
    )
    return moved[0] if len(moved) == 1 else moved
