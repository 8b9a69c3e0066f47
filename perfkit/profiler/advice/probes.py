"""Times a setting on stand-in tensors, where its gain depends on the hardware. The model is not touched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from perfkit.core.optimizers import weights_of
from perfkit.formats.sizes import MIB
from perfkit.measure.timing import time_calls

_ROUNDS = 3
_MOST_WEIGHT_BYTES = 64 * MIB
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {
    1: functional.conv1d,
    2: functional.conv2d,
    3: functional.conv3d,
}
_STATELESS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.AvgPool2d)


def time_ratio(changed: Callable[[], object], plain: Callable[[], object], device: torch.device) -> float:
    """Returns the time of `changed` over that of `plain`. They take turns, and the best times count."""
    times = [[time_calls(action, [device]).ms for action in (changed, plain)] for _ in range(_ROUNDS)]
    changed_ms, plain_ms = map(min, zip(*times, strict=True))
    return changed_ms / plain_ms if plain_ms else 1.0


def has_fast_bf16(device: torch.device) -> bool:
    """Whether matrix products in bfloat16 are about as fast as in float32. Some processors emulate them."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    narrow, wide = (torch.ones(256, 256, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    return time_ratio(lambda: narrow @ narrow, lambda: wide @ wide, device) < 1.2


def layer_in_bf16(
    layer: nn.Module, shape: Sequence[int], arrives_narrow: bool, device: torch.device
) -> float:
    """Returns the share of a layer's time that autocast leaves, or 1 for a layer that has no stand-in."""
    own = dict(layer.named_parameters(recurse=False)).get("weight")
    is_product = own is not None and own.ndim > 1
    if (apply := _stand_in(layer, own, shape)) is None or not (is_product or arrives_narrow):
        return 1.0
    weight = None if own is None else torch.ones(own.shape, device=device, requires_grad=own.requires_grad)

    def step(given: torch.dtype, computed: torch.dtype) -> Callable[[], object]:
        inputs = torch.ones(*shape, device=device, dtype=given, requires_grad=True)
        wanted = [inputs, weight] if weight is not None and weight.requires_grad else [inputs]

        def run() -> None:
            with torch.enable_grad():
                output = apply(
                    inputs.to(computed), weight.to(computed) if weight is not None and is_product else weight
                )
                torch.autograd.grad(output, wanted, output.detach())

        return run

    narrow, wide = torch.bfloat16, torch.float32
    return time_ratio(step(narrow if arrives_narrow else wide, narrow), step(wide, wide), device)


def _stand_in(layer: nn.Module, weight: Tensor | None, shape: Sequence[int]) -> Callable[..., Tensor] | None:
    """Returns a function of an input and a weight that does the layer's work, without its state or hooks."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        return functools.partial(_CONVOLUTIONS[len(layer.kernel_size)], **settings)
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
        return lambda inputs, scale: functional.batch_norm(inputs, None, None, scale, training=True)
    if type(layer) in _STATELESS:
        return lambda inputs, _: type(layer).forward(
            layer, inputs.clone() if getattr(layer, "inplace", False) else inputs
        )
    if weight is None or weight.ndim != 2 or shape[-1] not in weight.shape or isinstance(layer, nn.Embedding):
        return None
    return functional.linear if shape[-1] == weight.shape[1] else torch.matmul


def fused_step(optimizer: Optimizer, device: torch.device, clips: bool) -> float:
    """Returns the share of an optimizer's time that `fused=True` leaves, from a sample of its weights."""
    weights = [weight for weight in weights_of(optimizer) if weight.requires_grad]
    stride = 1 + sum(weight.numel() * weight.element_size() for weight in weights) // _MOST_WEIGHT_BYTES
    by_size = sorted(weights, key=Tensor.numel)[stride // 2 :: stride] or weights[:1]
    stand_ins = [
        torch.ones(min(weight.numel(), _MOST_WEIGHT_BYTES // 4), dtype=weight.dtype, device=device)
        for weight in by_size
    ]
    for weight in stand_ins:
        weight.grad = torch.ones_like(weight)
    accepted = inspect.signature(type(optimizer)).parameters.keys() - {"params"}
    settings = {name: item for name, item in optimizer.param_groups[0].items() if name in accepted}

    def step(**changes: Any) -> Callable[[], object]:
        copy = type(optimizer)(stand_ins, **settings | changes)
        update: Any = inspect.unwrap(type(optimizer).step)  # below the user's global hooks

        def run() -> None:
            if clips:
                nn.utils.clip_grad_norm_(stand_ins, 1.0)
            with torch.no_grad():
                update(copy)

        return run

    return time_ratio(step(fused=True, foreach=None), step(), device)


def pinned_copy(device: torch.device) -> float:
    """Returns the share of a copy's time that pinned memory leaves."""
    pageable = torch.ones(4 * MIB)
    pinned = pageable.pin_memory()
    return time_ratio(lambda: pinned.to(device, non_blocking=True), lambda: pageable.to(device), device)
