"""Steps an optimizer on some of its weights, or on one weight a slice at a time, to the same bits."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from perfkit._torch.optimizers import step_below_hooks

Group = dict[str, Any]
State = dict[str, Any]
# Each element's update depends on that element alone.
_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
WEIGHT_BY_WEIGHT = (*_ELEMENTWISE, optim.Adafactor, optim.Muon, optim.SparseAdam)
# An odd length ends in a CPU kernel's scalar code, as the whole does not.
_TRIAL_SLICES, _TRIAL_SLICE = 24, 15


def update(optimizer: Optimizer, group: Group, weights: list[Tensor], offloads: bool = False) -> None:
    """Steps on these weights of one group. No hook or scheduler notices.

    With `offloads`, their state comes from host memory for the step, and goes back there.
    """
    homes = [fetch(optimizer.state.get(weight, {}), weight) for weight in weights] if offloads else []
    groups, optimizer.param_groups = optimizer.param_groups, [{**group, "params": weights}]
    try:
        step_below_hooks(optimizer)(optimizer)
    finally:
        optimizer.param_groups = groups
        for weight, on_host in zip(weights, homes, strict=False):
            send_to_host(optimizer.state.get(weight, {}), weight, on_host)


def fetch(state: State, weight: Tensor) -> State:
    """Moves a weight's state to its device, and returns the host's tensors."""
    on_host = {name: item for name, item in state.items() if _is_offloaded(item, weight) and item.is_cpu}
    state.update({name: item.to(weight.device) for name, item in on_host.items()})
    return on_host


def send_to_host(state: State, weight: Tensor, on_host: State | None = None) -> None:
    for name, item in state.items():
        if _is_offloaded(item, weight) and not item.is_cpu:
            home = (on_host or {}).get(name)
            state[name] = (_on_host_like(item) if home is None else home).copy_(item)


def _is_offloaded(item: Any, weight: Tensor) -> bool:
    return _is_like(item, weight) and weight.dim() > 0  # A step count stays where it is.


def _on_host_like(item: Tensor) -> Tensor:
    return torch.empty_strided(
        item.shape, item.stride(), dtype=item.dtype, device="cpu", pin_memory=item.is_cuda
    )


def update_in_slices(
    optimizer: Optimizer, group: Group, weight: Tensor, elements: int, offloads: bool = False
) -> None:
    """Steps on a contiguous weight, with temporaries of `elements` each. Its step count advances once."""
    assert weight.grad is not None
    before, after = dict(optimizer.state.get(weight, {})), dict[str, Any]()
    for start in range(0, weight.numel(), elements):
        span = slice(start, start + elements)
        part = weight.detach().view(-1)[span]
        part.grad = weight.grad.view(-1)[span]
        given = {
            name: item.view(-1)[span] if _is_like(item, weight) else _copy_of(item)
            for name, item in before.items()
        }
        optimizer.state[part] = dict(given)
        try:
            update(optimizer, group, [part], offloads)
        finally:
            own = optimizer.state.pop(part)
        for name, item in own.items():
            if not _is_like(item, part):
                after[name] = item
                continue
            if name not in after:
                is_there = _is_like(before.get(name), weight)
                on_host = offloads and weight.is_cuda
                after[name] = (
                    before[name]
                    if is_there
                    else torch.empty(weight.shape, dtype=item.dtype, device=item.device, pin_memory=on_host)
                )
            if item is not given.get(name):
                after[name].view(-1)[span] = item
    if after:
        optimizer.state[weight].update(after)


def _copy_of(item: Any) -> Any:
    return item.clone() if isinstance(item, Tensor) else copy.deepcopy(item)  # A tensor's deep copy is slow.


def _is_like(item: Any, weight: Tensor) -> bool:
    return isinstance(item, Tensor) and item.shape == weight.shape


def can_slice(optimizer: Optimizer, weight: Tensor) -> bool:
    """Whether the weight, its gradient and its state can be cut alike."""
    tensors: list[Any] = [weight, weight.grad, *optimizer.state.get(weight, {}).values()]
    return all(t.layout is torch.strided and t.is_contiguous() for t in tensors if _is_like(t, weight))


def slices_alike(optimizer: Optimizer, group: Group, like: Tensor) -> bool:
    """Tries whether slices give the whole weight's bits, with these settings, on this device and dtype."""
    if type(optimizer) not in _ELEMENTWISE or like.is_complex():
        return False
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, _TRIAL_SLICES * _TRIAL_SLICE, generator=generator, device="cpu").to(
        like
    )
    # A rate that is warming up from 0 would hide a difference.
    settings = {**group, "lr": group["lr"] * 0 + 0.1}
    results = []
    for is_sliced in (False, True):
        stand_in, weight = copy.copy(optimizer), start.clone()
        stand_in.state = defaultdict(dict)
        if type(optimizer) is optim.Adagrad:  # Its constructor makes its state.
            step = optimizer.state[like]["step"]
            stand_in.state[weight] = {"step": step.clone(), "sum": torch.ones_like(weight)}
        for gradient in gradients:
            weight.grad = gradient.clone()
            if is_sliced:
                update_in_slices(stand_in, settings, weight, _TRIAL_SLICE)
            else:
                update(stand_in, settings, [weight])
        results.append([weight, *map(torch.as_tensor, stand_in.state[weight].values())])
    return all(map(torch.equal, *results))
