"""Questions about a whole model."""

from __future__ import annotations

from torch import nn

from perfkit._torch.compiler import is_compiled_function


def is_compiled(model: nn.Module) -> bool:
    """True where a module, or one of its methods, went through `torch.compile`."""
    for module in model.modules():
        members: list[object] = [*filter(callable, vars(module).values()), module.forward]
        members += [module.training_step] if hasattr(type(module), "training_step") else []
        if any(not isinstance(m, nn.Module) and is_compiled_function(m) for m in members):
            return True
    return False


def has_lazy_layers(model: nn.Module) -> bool:
    """Whether a lazy layer has not run yet, so that its weights have no shape."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
