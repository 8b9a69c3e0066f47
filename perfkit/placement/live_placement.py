"""Tracks and changes where a model's layers are during one fit, validate, test or predict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from perfkit.core.devices import CPU, can_autocast
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.placement.assignment import Assignment, assign, assign_plan
from perfkit.placement.placed_model import PlacedModel
from perfkit.trainer.packages import set_module_device

_AUTOCAST_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class LivePlacement:
    """Moves the live model and its optimizer state between steps. The strategy and the tuner share it."""

    def __init__(self, module: Any, precision: str, listed: Sequence[torch.device]) -> None:
        """`listed` are the devices that the user named, which keep their numbers in a plan."""
        self._module, self._precision, self._listed = module, precision, listed
        self._autocast_dtype = _AUTOCAST_DTYPES.get(precision)
        self._placed: PlacedModel | None = None
        self.assignment: Assignment | None = None
        self.devices: list[torch.device] = []  # those in use
        self.plan: PlacementPlan | None = None
        self.awaits_search = False  # The model is only parked until the first batch.
        self.is_logged = False
        self.batch_lags = False  # The root has moved since the batch arrived.

    def place(
        self, assignment: Assignment, plan: PlacementPlan | None = None, others: Sequence[torch.device] = ()
    ) -> None:
        """Moves the model. `others` are devices that may still hold tensors of the user's own."""
        self.check_precision(assignment.devices)
        self._placed = self._placed or PlacedModel(self._module)
        self._placed.other_devices = list(others) or self._placed.other_devices
        self.batch_lags |= bool(self.assignment and assignment.root_device != self.assignment.root_device)
        self._placed.apply(assignment, self._module.trainer.optimizers)
        self.assignment, self.devices = assignment, assignment.devices
        _set_module_devices(assignment.modules())
        self.plan = plan or self.as_plan(list(dict.fromkeys([*self._listed, *self.devices])))
        self.is_logged = False

    def place_as_planned(self, plan: PlacementPlan, others: Sequence[torch.device] = ()) -> None:
        mapping = {name: torch.device(plan.devices[index]) for name, index in plan.placement.items()}
        self.place(assign_plan(self._module, mapping), plan, others)

    def move_to_host(self) -> None:
        self.place(assign(self._module, {}, CPU))

    def as_plan(self, devices: list[torch.device]) -> PlacementPlan:
        """Returns where the layers are now, as numbers into `devices`."""
        assert self.assignment is not None
        layers = {ROOT: self.assignment.root_device} | self.assignment.layers()
        return PlacementPlan(
            model=type(self._module).__name__,
            devices=[str(device) for device in devices],
            placement={name: devices.index(device) for name, device in layers.items()},
        )

    def at_root(self, batch: Any) -> Any:
        return batch_on(self.assignment.root_device, batch) if self.batch_lags and self.assignment else batch

    def release(self) -> None:
        """Puts the model back on the host, and removes its hooks."""
        if self._placed is not None:
            self._placed.release(self._module.trainer.optimizers)
        _set_module_devices((module, CPU) for module in self._module.modules())

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._autocast_dtype or next(self._module.parameters(), torch.zeros(())).dtype

    def has_precision(self, device: torch.device) -> bool:
        return self._autocast_dtype is None or can_autocast(device, self._autocast_dtype)

    def check_precision(self, devices: Iterable[torch.device]) -> None:
        for device in devices:
            if not self.has_precision(device):
                raise PerfkitError(
                    f"precision={self._precision!r} needs autocast, which {device} does not have. "
                    'Use precision="32-true" or "bf16-true", or leave that device out.'
                )

    def autocast(self, devices: Iterable[torch.device] | None = None) -> ExitStack:
        """Switches autocast on for every kind of device in use. Lightning does so for one kind only."""
        stack = ExitStack()
        if self._autocast_dtype:
            for kind in {device.type for device in devices or self.devices}:
                stack.enter_context(torch.autocast(kind, dtype=self._autocast_dtype, cache_enabled=False))
        return stack


def _set_module_devices(homes: Iterable[tuple[nn.Module, torch.device]]) -> None:
    for module, device in homes:
        set_module_device(module, device)


def batch_on(device: torch.device, batch: Any) -> Any:
    """Moves tensors, and whatever else has a `to`, such as a graph batch."""
    return apply_to_collection(batch, _Movable, lambda item: item.to(device), allow_frozen=True)


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...
