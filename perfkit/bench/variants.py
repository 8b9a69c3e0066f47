"""The variants that a sweep can apply to a layer. Each gets its own copy, already on its device."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from perfkit._torch.compiler import compile_apart
from perfkit.bench.layers import built_in, imported
from perfkit.bench.rank_runner import CaseFailure
from perfkit.bench.workload import Workload
from perfkit.errors import PerfkitError
from perfkit.formats.bench_config import CONTROL

Variant = Callable[[Workload], Workload]


class _Within(nn.Module):
    """Runs a module's forward in a context."""

    def __init__(self, module: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.module, self._context = module, context

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with self._context():
            return self.module(*inputs, **kwargs)


def control(workload: Workload) -> Workload:
    return workload


def bf16(workload: Workload) -> Workload:
    autocast = partial(torch.autocast, workload.devices()[0].type, torch.bfloat16)
    return replace(workload, module=_Within(workload.module, autocast))


def bf16_true(workload: Workload) -> Workload:
    workload.module.bfloat16()
    return workload.with_inputs(lambda tensor: tensor.bfloat16() if tensor.is_floating_point() else tensor)


def compiled(workload: Workload) -> Workload:
    return replace(workload, module=compile_apart(workload.module))


def fake_quant(workload: Workload) -> Workload:
    """Adds 8-bit fake quantisation: of weights by output channel, and of inputs by tensor."""
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, MovingAveragePerChannelMinMaxObserver

    root, device = workload.module, workload.devices()[0]
    for module in list(root.modules()):
        weights = dict(module.named_parameters(recurse=False))
        for name, weight in weights.items():
            if weight.dim() > 1 and "bias" not in name:
                by_channel = FusedMovingAvgObsFakeQuantize(
                    MovingAveragePerChannelMinMaxObserver,
                    quant_min=-128,
                    quant_max=127,
                    dtype=torch.qint8,
                    qscheme=torch.per_channel_symmetric,
                )
                parametrize.register_parametrization(module, name, by_channel.to(device))
        if weights or (module is root and not any(True for _ in root.parameters())):
            by_tensor = FusedMovingAvgObsFakeQuantize().to(device)
            module.register_forward_pre_hook(partial(_quantize_inputs, by_tensor))
    # Recurrent layers read each weight several times a call.
    return replace(workload, module=_Within(root, parametrize.cached))


def _quantize_inputs(quantize: nn.Module, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    floating = {id(item): item for item in inputs if isinstance(item, Tensor) and item.is_floating_point()}
    quantized = {key: quantize(tensor) for key, tensor in floating.items()}
    return tuple(quantized.get(id(item), item) for item in inputs)


def dp(workload: Workload) -> Workload:
    before = list(workload.module.modules())
    module = _with_dp_layers(workload.module)
    if list(module.modules()) == before:
        raise CaseFailure("Opacus replaces only attention and recurrent layers", "not applicable")
    return replace(workload, module=module)


def grad_sample(mode: str, workload: Workload) -> Workload:
    from opacus.grad_sample.utils import wrap_model

    if mode == "ew" and (workload.batch_dim or any(map(_needs_dp_layer, workload.module.modules()))):
        raise CaseFailure("expanded weights take neither attention nor recurrent layers", "not applicable")
    # torch says this of Opacus's hooks on every first layer. Only a sweep's worker gets here.
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    module = _with_dp_layers(workload.module)
    return replace(workload, module=wrap_model(module, mode, batch_first=workload.batch_dim == 0))


def _needs_dp_layer(module: nn.Module) -> bool:
    return type(module) in (nn.MultiheadAttention, nn.RNN, nn.GRU, nn.LSTM)


def _with_dp_layers(module: Any) -> nn.Module:
    """Replaces attention and recurrent layers with Opacus's versions.

    Opacus's own `fix` would also turn batch norms into group norms, and leave `nn.RNN` as it is.
    """
    from opacus.layers import DPRNN
    from opacus.validators import ModuleValidator

    if not _needs_dp_layer(module):
        for name, child in list(module.named_children()):
            setattr(module, name, _with_dp_layers(child))
        return module
    if type(module) is nn.RNN:
        same = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
        replacement = DPRNN(
            **{name: getattr(module, name) for name in same}, nonlinearity=module.nonlinearity
        )
        replacement.load_state_dict(module.state_dict())
    else:
        replacement = ModuleValidator.FIXERS[type(module)](module)
    weight = next(module.parameters())
    return replacement.to(weight.device, weight.dtype).train(module.training)


def _users_own(function: Callable[[nn.Module], Any], workload: Workload) -> Workload:
    module = function(workload.module)
    if not isinstance(module, nn.Module):
        raise PerfkitError(f"the variant returned a {type(module).__name__}, and must return a module")
    return replace(workload, module=module)


_OPACUS: dict[str, Variant] = {
    "dp": dp,
    "grad_sample": partial(grad_sample, "hooks"),
    "grad_sample_functorch": partial(grad_sample, "functorch"),
    "grad_sample_ew": partial(grad_sample, "ew"),
}
VARIANTS: dict[str, Variant] = {
    CONTROL: control,
    "fake_quant": fake_quant,
    "bf16": bf16,
    "bf16_true": bf16_true,
    "compiled": compiled,
    **_OPACUS,
}


def quick_variants() -> list[str]:
    return [CONTROL, "fake_quant", "bf16", *(("dp", "grad_sample") if find_spec("opacus") else ())]


def variant_named(typed: str, where: str) -> Variant:
    """Returns a built-in or imported variant. Errors name the config's entry as `where`."""
    name = built_in(typed, VARIANTS)
    if name in _OPACUS and not find_spec("opacus"):
        raise PerfkitError(f"{where}: {typed!r} needs Opacus. Install it: pip install opacus")
    return VARIANTS[name] if name else partial(_users_own, imported(typed, VARIANTS, where))
