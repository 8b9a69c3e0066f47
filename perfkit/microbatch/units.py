"""The modules that a stage runs or skips as a whole. All code between their calls is glue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from perfkit._torch.modules import buffers_of, is_compiled, reroute_calls

_LISTS = (nn.ModuleList, nn.ModuleDict)
_LONG_SEQUENCE = 4
Handler = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def is_metric(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)


def _is_loss(module: nn.Module) -> bool:
    """Whether it is one of torch's losses, which may hold class weights."""
    return type(module).__module__ == "torch.nn.modules.loss" and next(module.parameters(), None) is None


def find_units(
    model: nn.Module, named: Collection[nn.Module], stages: int, opened: Collection[nn.Module] = ()
) -> dict[str, nn.Module]:
    """Returns the blocks, and the layers beside them.

    Each module in `named` is or holds units, and none in `opened` is one.
    """

    @functools.cache
    def has_tensors(module: nn.Module) -> bool:
        own = not is_metric(module) and any(b is not None for b in buffers_of(module).values())
        return own or next(module.parameters(), None) is not None or bool(parts(module))

    @functools.cache
    def parts(module: nn.Module) -> list[nn.Module]:
        if parametrize.is_parametrized(module) or isinstance(module, nn.MultiheadAttention):
            return []
        return [child for child in module.children() if has_tensors(child)]

    @functools.cache
    def has_blocks(module: nn.Module) -> bool:
        return is_stack(module) or any(map(has_blocks, parts(module)))

    def is_stack(module: nn.Module) -> bool:
        blocks = sum(bool(parts(part)) for part in parts(module))
        is_long = blocks > 1 or len(parts(module)) >= _LONG_SEQUENCE
        return isinstance(module, (nn.Sequential, *_LISTS)) and is_long

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def is_opened(module: nn.Module, parent: nn.Module) -> bool:
        if isinstance(module, _LISTS) or is_metric(module) or module in opened or _is_loss(module):
            return True
        if any(inner is not module and inner in named for inner in module.modules()):
            return True
        if not parts(module) or is_compiled(module):
            return False
        is_block = is_stack(parent) and len(parts(parent)) >= stages
        is_large = size(module) > total / stages * (1.5 if is_block else 0.5)
        return has_blocks(module) or (is_large and module not in named)

    def visit(module: nn.Module, path: str) -> None:
        for name, child in module.named_children():
            if child in seen:
                continue
            seen.add(child)
            if is_opened(child, module):
                visit(child, f"{path}{name}.")
            elif has_tensors(child) or child in named:
                units[f"{path}{name}"] = child

    total, seen, units = size(model), {model}, dict[str, nn.Module]()
    visit(model, "")
    return units


def glue_modules(model: nn.Module, units: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    inside = {module for unit in units.values() for module in unit.modules()}
    return {name: module for name, module in model.named_modules() if module not in inside}


class Units:
    """A model's units and glue. A unit can be opened, which makes its own code glue."""

    def __init__(self, model: nn.Module, named: Collection[nn.Module] = (), stages: int = 1) -> None:
        self._model, self._named, self._stages = model, named, stages
        self.close()

    def open(self, name: str) -> bool:
        """Lets a unit's code be part of the tail. False if it must stay whole."""
        unit = self.by_name.get(name)
        if unit is None or unit in self._named or is_compiled(unit):
            return False
        self._opened.add(unit)
        self.find()
        return True

    def close(self) -> None:
        self._opened: set[nn.Module] = set()
        self.find()

    def find(self) -> None:
        self.by_name = find_units(self._model, self._named, self._stages, self._opened)
        self.glue = glue_modules(self._model, self.by_name)


@contextmanager
def intercepted(units: Mapping[str, nn.Module], handler: Handler) -> Iterator[None]:
    """Each call of a unit, its hooks included, becomes `handler(name, call, args, kwargs)`."""
    undos = [reroute_calls(unit, functools.partial(handler, name)) for name, unit in units.items()]
    try:
        yield
    finally:
        for undo in undos:
            undo()
