"""Turns a user's mapping into a device for every module and weight, or refuses it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from perfkit.errors import PerfkitError
from perfkit.formats.names import lineage, nearest_names
from perfkit.formats.placement_plan import ROOT


@dataclass(frozen=True)
class Assignment:
    """The device of every module in one model."""

    model: nn.Module
    by_name: dict[str, torch.device]  # every module, under its first name, parents first
    following: frozenset[str] = frozenset()  # layers with no device: they run where their input is

    @property
    def root_device(self) -> torch.device:
        return self.by_name[ROOT]

    @property
    def devices(self) -> list[torch.device]:
        """The root's device, then the others in the order that the model reaches them."""
        return list(dict.fromkeys([self.root_device, *self.layers().values()]))

    def layers(self) -> dict[str, torch.device]:
        placed = self.by_name.keys() - self.following
        return {name: self.by_name[name] for name in layer_names(self.model) if name in placed}

    def modules(self) -> Iterator[tuple[nn.Module, torch.device]]:
        # A module that was added since follows its parent.
        for name, module in self.model.named_modules():
            while name not in self.by_name:
                name = name.rpartition(".")[0]
            yield module, self.by_name[name]

    def undivided_modules(self) -> Iterator[tuple[nn.Module, torch.device]]:
        """Yields each module whose layers are all on one device, with that device."""
        homes = {self.model.get_submodule(name): device for name, device in self.layers().items()}
        for module in self.model.modules():
            devices = {homes[inner] for inner in module.modules() if inner in homes}
            if len(devices) == 1:
                yield module, devices.pop()


def _is_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None or bool(own_tensors(module))


def layer_names(model: nn.Module) -> list[str]:
    """Returns the modules whose device matters: those with weights of their own, or with no children."""
    return [name for name, module in model.named_modules() if _is_layer(module)]


def own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def assign(model: nn.Module, mapping: Mapping[str, torch.device], default: torch.device) -> Assignment:
    """Gives every module a device. Children inherit their parent's, and the root's is `default` if unset."""
    named = dict(model.named_modules(remove_duplicate=False))
    given: dict[nn.Module, str] = {}
    for name, device in mapping.items():
        if name not in named:
            raise PerfkitError(
                f"placement: {type(model).__name__} has no module {name!r}. "
                f'The nearest are {nearest_names(name, filter(None, named))}; "" is the whole model.'
            )
        first = given.setdefault(named[name], name)
        if mapping[first] != device:
            raise PerfkitError(
                f"placement: {first!r} and {name!r} are the same module, so they cannot be on both "
                f"{mapping[first]} and {device}. Keep one of them."
            )
    by_name: dict[str, torch.device] = {}
    for name, module in model.named_modules():
        inherited = by_name.get(name.rpartition(".")[0], default)
        by_name[name] = mapping[given[module]] if module in given else inherited
        if any(tensor.is_meta for tensor in own_tensors(module)):
            raise PerfkitError(
                f"placement: the weights of {name or type(model).__name__!r} are on the meta device, and "
                "have no values to move. Build them on the CPU, for example in configure_model."
            )
    return Assignment(model, by_name)


def assign_plan(model: nn.Module, mapping: Mapping[str, torch.device]) -> Assignment:
    """Like `assign`, for a mapping from a search, which leaves out modules that computed nothing.

    Such a module, for example a Flatten, runs where its input is. If it inherited the root's device, it would
    pull the data back there.
    """
    assignment = assign(model, mapping, mapping[ROOT])
    divided = {ancestor for name in mapping for ancestor in lineage(name)[1:]}
    following = (
        name
        for name in layer_names(model)
        if next(at for at in lineage(name) if at in mapping) in divided
        and not own_tensors(model.get_submodule(name))
    )
    return replace(assignment, following=frozenset(following))
