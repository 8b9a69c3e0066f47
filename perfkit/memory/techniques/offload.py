"""Keeps the optimizer's state in host memory, and brings it to the device a bucket at a time.

The copies run on the computing stream, so the device waits for them. The planner prices that.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from perfkit.core.devices import CPU
from perfkit.core.optimizers import HiddenGradients
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.sizes import MIB
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.memory import bytes_by_device
from perfkit.memory.techniques import partial_update
from perfkit.memory.techniques.step_in_backward import StepInBackward
from perfkit.recompute.planning.problem import HostLink
from perfkit.trainer.step_hooks import Order, Point, StepHooks

_MOST_PROBE_BYTES = 16 * MIB


def host_link(trainer: Any) -> HostLink | None:
    """Measures the way from the weights' devices to the host. None if they are trained on the host."""
    weights = list(trainer.lightning_module.parameters())
    devices = {weight.device for weight in weights if weight.requires_grad}
    if not devices or CPU in devices:
        return None
    sizes = bytes_by_device(distinct_storages(weight for weight in weights if weight.device in devices))
    free = usable_bytes("cpu", free_bytes("cpu", max(1, trainer.world_size // trainer.num_nodes)))
    offloaded = sum(t.nbytes for t in tensors_in([each.state for each in trainer.optimizers]) if t.is_cpu)
    speed = min(_bytes_per_ms(device, sizes.total()) for device in devices)
    return HostLink(frozenset(sizes), speed, int(free) + offloaded)


def _bytes_per_ms(device: torch.device, weight_bytes: int) -> float:
    """Times copies there and back, of a size that takes next to nothing of the device's memory."""
    size = max(1, min(_MOST_PROBE_BYTES, weight_bytes // 64))
    on_host, seconds = (
        torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"),
        [],
    )
    for _ in range(3):
        start = time.perf_counter()
        on_host.copy_(on_host.to(device))  # Copying back waits for the device.
        seconds.append(time.perf_counter() - start)
    return 2 * size / (min(seconds) * 1e3)


class Offload:
    """Makes every update that backward has not made, so that the optimizer's own step finds nothing to do."""

    def __init__(self, trainer: Any, updates: StepInBackward) -> None:
        self.updates, self._optimizer = updates, trainer.optimizers[0]
        self._hidden = HiddenGradients()
        updates.offloads = True
        for weight, state in self._optimizer.state.items():
            partial_update.send_to_host(state, weight)
        # Outside a sharded optimizer's hook, so that only this rank's weights are left.
        self._hooks = StepHooks(trainer, Order.MEMORY)
        self._hooks.on(Point.BEFORE_UPDATE, self._update)

    def _update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._hidden.hide(self.updates.update_the_rest())
        return result

    def after_update(self) -> None:
        self.updates.end_step()
        self._hidden.restore()

    def close(self, brings_back: bool) -> None:
        self._hooks.close()
        self.updates.offloads = False
        for weight, state in self._optimizer.state.items() if brings_back else ():
            partial_update.fetch(state, weight)
