"""The user's budget, as a limit on each device's activations."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from perfkit.errors import BudgetError, PerfkitError
from perfkit.formats.sizes import MIB, format_size, parse_share, parse_size
from perfkit.measure.capacity import StaticMemory, free_bytes, usable_bytes
from perfkit.memory.holdings import Holdings

# Plans aim this far under the limit, for what lives outside tensors and for allocators' rounding.
AIM = 0.99
_UNLIMITED = 2**58


@dataclass(frozen=True)
class Budget:
    """A share of the activation peak, the minimum, a whole peak in bytes, or none of them."""

    share: float | None = None
    least: bool = False
    max_bytes: int | None = None

    @classmethod
    def parse(cls, budget: object, max_memory: object) -> Budget:
        max_bytes = None if max_memory is None else parse_size(max_memory, "max_memory")
        if budget is None:
            return cls(max_bytes=max_bytes)
        if isinstance(budget, str) and budget.strip().lower() == "min":
            return cls(least=True, max_bytes=max_bytes)
        if isinstance(budget, str) and budget.strip().lower().endswith("b"):
            raise PerfkitError(f"budget={budget!r} is a size, not a share. Give max_memory={budget!r}.")
        return cls(parse_share(budget, "budget"), max_bytes=max_bytes)

    @property
    def fits_available_memory(self) -> bool:
        return self == Budget()

    def params(self) -> dict[str, object]:
        share = "min" if self.least else self.share or ("fit" if self.max_bytes is None else None)
        named = {"budget": share, "max_memory": self.max_bytes}
        return {name: value for name, value in named.items() if value is not None}

    def __str__(self) -> str:
        parts = [f"budget={self.share:g}"] if self.share else ['budget="min"'] if self.least else []
        parts += [f"max_memory={format_size(self.max_bytes)}"] if self.max_bytes else []
        return " with ".join(parts) or "the available memory"


def as_argument(size: int) -> str:
    """Returns a size as `max_memory` takes it, rounded up."""
    return f"{math.ceil(size / MIB * 100) / 100:g}MiB" if size < 1000 * MIB else f"{-(-size // MIB)}MiB"


class MemoryHeadroom:
    """One step's memory on each device: what is taken whatever the plan, and what that leaves."""

    def __init__(
        self,
        budget: Budget,
        costs: StaticMemory,
        batch_bytes: Counter[str],
        processes: int,
        seen: Counter[str],
        remedies: Callable[[float], str],
    ) -> None:
        """`seen` is what earlier steps allocated and kept. Only CUDA's allocator can be asked for that."""
        self.budget, self.costs, self.batch_bytes = budget, costs, batch_bytes
        self.remedies = remedies
        self.traced_peaks = Counter[str]()  # whole, in the dry run that traced the step
        self.returned_bytes = Counter[str]()  # by the step. Lightning holds them through the update.
        self._taken, self._seen = costs.total(), Counter[str]()
        self._capacity: dict[str, float] = {}  # for tensors, with nothing held back
        self._usable: dict[str, float] = {}
        for device in {*self._taken, *batch_bytes}:
            present = costs.present[device] + batch_bytes[device]
            if device.startswith("cuda"):  # library workspaces, and tensors that are not the model's
                others = max(0, torch.cuda.memory_allocated(device) - present)
            else:
                others = self._seen[device] = seen[device]
            self._taken[device] += others
            present += others
            free = free_bytes(costs.hosted.get(device, device), processes)
            self._capacity[device], self._usable[device] = (
                present + free,
                present + usable_bytes(costs.hosted.get(device, device), free),
            )

    def take(self, lasting_bytes: Counter[str]) -> None:
        """Counts what the step allocated and kept. After a dry run, a step allocates the same again."""
        self._taken += lasting_bytes - self._seen
        self._seen |= lasting_bytes

    def under(self, holdings: Holdings) -> MemoryHeadroom:
        """Returns the room for a step with these holdings."""
        room = copy.copy(self)
        room.costs = holdings.of(self.costs)
        room._taken = self._taken + room.costs.total() - self.costs.total()
        if holdings.returns_early:
            room._taken, room.returned_bytes = room._taken + self.returned_bytes, Counter()
        return room

    def hard_limit(self, device: str) -> float:
        """Returns `max_memory`, or else the memory there is, with nothing held back."""
        return self.budget.max_bytes or self._capacity[device]

    def ceiling(self, device: str) -> float:
        if self.budget.max_bytes is not None:
            return self.budget.max_bytes
        return self._usable.get(device, math.inf)

    def for_samples(self, devices: Sequence[str]) -> list[int]:
        """Returns the bytes that each device has for the batch and its activations."""
        return [int(min(self.ceiling(device) - self._taken[device], _UNLIMITED)) for device in devices]

    def for_activations(self, devices: Sequence[str], batch_scale: float = 1.0) -> list[int]:
        free = self.for_samples(devices)
        return [round(n - self.batch_bytes[d] * batch_scale) for n, d in zip(free, devices, strict=True)]

    def tightest(self) -> int:
        return min(self.for_activations(list(self._usable)), default=_UNLIMITED)

    def limits(self, devices: Sequence[str], plain_bytes: float, batch_scale: float = 1.0) -> list[int]:
        """Returns what the budget allows each device's activations."""
        budget = self.budget
        binds = budget.max_bytes is not None or budget.fits_available_memory
        whole = self.for_activations(devices, batch_scale) if binds else [_UNLIMITED] * len(devices)
        if budget.share is None or budget.share == 1:
            return whole
        return [min(limit, int(budget.share * plain_bytes)) for limit in whole]

    def whole_peak(self, device: str, activation_bytes: float) -> int:
        working = max(activation_bytes, self.costs.optimizer_workspace[device] + self.returned_bytes[device])
        return math.ceil(self._taken[device] + self.batch_bytes[device] + working)

    def least_limit(self, device: str, activation_bytes: float) -> int:
        """Returns a limit that these activations meet, with the room that a plan aims to leave."""
        return math.ceil(self._most(device, activation_bytes) / AIM)

    def _most(self, device: str, activation_bytes: float) -> int:
        return max(self.whole_peak(device, activation_bytes), self.traced_peaks[device])

    def other_bytes(self, device: str) -> int:
        """Returns what is taken besides weights, gradients and optimizer state."""
        return self._taken[device] - self.costs.total()[device] + self.costs.others[device]

    def overfull_device(self, activation_bytes: Mapping[str, float]) -> str | None:
        """Returns a device on which these activations would exceed `max_memory` or the available memory."""
        if self.budget.max_bytes is None and not self.budget.fits_available_memory:
            return None
        overflow = {
            device: self._most(device, activation_bytes.get(device, 0)) - self.hard_limit(device)
            for device in self._capacity
        }
        return max(
            (device for device in overflow if overflow[device] > 0), key=overflow.__getitem__, default=None
        )

    def fits_in_free_memory(self, activation_bytes: float) -> bool:
        """Whether each device could hold that much now, whatever the budget."""
        return all(
            self.whole_peak(device, activation_bytes) <= usable for device, usable in self._usable.items()
        )

    def leaves_no_margin(self, activation_bytes: Mapping[str, float]) -> bool:
        """Whether the step fits so narrowly that it could fail in another process."""
        return self.budget.fits_available_memory and any(
            self.whole_peak(device, activation_bytes.get(device, 0)) > usable
            for device, usable in self._usable.items()
        )

    def whole_peak_error(self, device: str, activation_bytes: float) -> BudgetError:
        costs = self.costs
        limit = self.hard_limit(device)
        least = self.least_limit(device, activation_bytes)
        asked = f"{self.budget} cannot be met" if self.budget.max_bytes else "The step cannot fit in memory"
        if self.whole_peak(device, 0) > limit:
            other_bytes = self.other_bytes(device)
            others = f"workspaces and callbacks ({format_size(other_bytes)}) and " if other_bytes else ""
            cause = (
                f"weights ({format_size(costs.weights[device])}), their gradients "
                f"({format_size(costs.gradients[device])}) and optimizer state "
                f"({format_size(costs.optimizer_state[device])}, and "
                f"{format_size(costs.optimizer_workspace[device])} more during its step), with {others}"
                f"the batch ({format_size(self.batch_bytes[device])}), need more than {format_size(limit)} "
                "before any activation, so recompute cannot help. Spread the model over devices "
                "(PlacementStrategy or FSDP)"
            )
            if costs.gradients[device] > costs.weights[device] / 2:
                cause += ", freeze layers or use LoRA, or choose an optimizer with less state"
        else:
            cause = (
                f"even the smallest plan needs {format_size(activation_bytes)} of activations beside "
                f"{format_size(self._taken[device])} of weights, gradients, optimizer state and workspaces, "
                f"and the limit is {format_size(limit)}"
            )
        remedies = self.remedies(activation_bytes + self.batch_bytes[device])
        needs = f'It needs at least max_memory="{as_argument(least)}". {remedies}'
        return BudgetError(f"{asked} on {device}: {cause}. {needs}".rstrip(), least)

    def share_error(self, least_bytes: float, plain_bytes: int) -> BudgetError:
        share = min(1.0, math.ceil(least_bytes / plain_bytes * 100) / 100)
        return BudgetError(
            f"{self.budget} cannot be met: even the smallest plan has an activation peak of "
            f"{format_size(least_bytes)}, where plain training has {format_size(plain_bytes)}. "
            f'Give budget={share:g} or more, or budget="min".',
            math.ceil(least_bytes),
            share,
        )
