"""PyTorch's `torch_remat`, marked by hand in several ways. Each recomputes units, but saves some calls."""

import functools
from collections.abc import Callable

import torch
from checkpoint_workloads import blocks_of
from torch import Tensor, nn


def _is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D"


def _widens(module: nn.Module) -> bool:
    outputs, inputs = module.weight.shape[:2][:: -1 if type(module).__name__ == "Conv1D" else 1]
    return outputs > inputs


def _is_dear(module: nn.Module) -> bool:
    return _is_product(module) or (isinstance(module, nn.Dropout) and module.p > 0)


def _is_dear_and_small(module: nn.Module) -> bool:
    return _is_dear(module) and not (_is_product(module) and _widens(module))


def _mlps_of(model: nn.Module) -> list[nn.Module]:
    return [block.mlp for block in blocks_of(model) if hasattr(block, "mlp")]


MARKINGS = {
    "blocks": (blocks_of, lambda module: False),
    "blocks but their products": (blocks_of, _is_dear),
    "blocks but their narrow products": (blocks_of, _is_dear_and_small),
    "MLPs": (_mlps_of, lambda module: False),
    "MLPs but their products": (_mlps_of, _is_dear),
    "MLPs but their narrow products": (_mlps_of, _is_dear_and_small),
}


class _RandomState:
    """What `torch_remat` needs in order to draw the same dropout masks again."""

    def __init__(self, device: torch.device) -> None:
        cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index or 0] if cuda else torch.default_generator
        self.snapshot, self.restore = generator.get_state, generator.set_state


def mark(model: nn.Module, marking: str) -> None:
    import torch_remat

    units_of, is_saved = MARKINGS[marking]

    def recomputed(forward: Callable, *args: object, **kwargs: object) -> Tensor:
        as_now = [list(arg) if isinstance(arg, list) else arg for arg in args]  # DenseNet's list grows.
        return forward(*as_now, **kwargs)

    def with_its_output(region: Callable, *args: object) -> Tensor:
        torch_remat.recompute_needs_tensor(output := region(*args))
        return output

    for unit in units_of(model):
        draws = any(isinstance(module, nn.Dropout) and module.p for module in unit.modules())
        for name, module in unit.named_modules():
            if is_saved(module):
                module.forward = torch_remat.region(module.forward, name, recompute=False)
                if not (draws and name.endswith("c_proj")):  # Only GPT-2's saved dropout reads that.
                    module.forward = functools.partial(with_its_output, module.forward)
        hooks = (_RandomState(next(model.parameters()).device),) if draws else ()
        checkpoint = torch_remat.checkpoint(recompute_state_hooks=hooks)
        unit.forward = functools.partial(recomputed, checkpoint(unit.forward))
