"""What each layer costs under each configuration, and what moving a tensor between two of them costs.

All layers share one list of configurations, fewest devices first, so that those which fit a block of
devices are a prefix of it. One that a layer cannot take costs infinity.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from perfkit.formats.parallel_plan import SPLITS
from perfkit.layer_parallel.planning.configurations import (
    SINGLE,
    Configuration,
    data_parallel,
    held_boxes,
    largest_share,
    needed_boxes,
    output_bytes,
    shards_of_layer,
)
from perfkit.layer_parallel.planning.hardware import Machine, Shard, Time, Timer
from perfkit.layer_parallel.planning.layers import Input, Network

Candidates = Sequence[Sequence[Configuration]]  # for each layer


class DeviceBlock(NamedTuple):
    """Neighbouring devices that one branch has to itself. Its layers begin at the first."""

    first: int
    size: int

    def halves(self) -> tuple[DeviceBlock, DeviceBlock]:
        left = 1 << (self.size - 1).bit_length() - 1
        return DeviceBlock(self.first, left), DeviceBlock(self.first + left, self.size - left)


@dataclass(frozen=True)
class LayerCost:
    """One layer's times under one configuration, and the kernels whose time was not measured."""

    compute_ms: float
    sync_ms: float
    estimated: list[str]
    scaled: list[str]


def shards_of(network: Network, candidates: Candidates) -> list[Shard]:
    pairs = zip(network.layers, candidates, strict=True)
    return list(
        dict.fromkeys(s for layer, own in pairs for each in own for s in shards_of_layer(layer, each))
    )


class Costs:
    """The tables of layers' and moves' times that the searches read."""

    def __init__(self, network: Network, machine: Machine, timer: Timer, candidates: Candidates) -> None:
        self.network, self.machine, self._timer = network, machine, timer
        every = {SINGLE, *(each for own in candidates for each in own)}
        self.configurations = sorted(every, key=lambda each: (each.devices, SPLITS.index(each.by)))
        self.counts = np.array([each.devices for each in self.configurations])
        self.data_parallel = self.configurations.index(data_parallel(machine.devices))
        self._times = timer.times(shards_of(network, candidates))
        self.layer_ms = np.full((len(candidates), len(self.configurations)), np.inf)
        for index, own in enumerate(candidates):
            for each in own:
                cost = self.of_layer(index, each)
                self.layer_ms[index, self.configurations.index(each)] = cost.compute_ms + cost.sync_ms
        self._boxes: dict[Any, np.ndarray] = {}
        self._moves: dict[Any, np.ndarray] = {}

    def fitting(self, block: DeviceBlock) -> int:
        """Returns how many of the configurations fit in the block."""
        return bisect_right(self.configurations, block.size, key=lambda each: each.devices)

    def of_layer(self, index: int, configuration: Configuration) -> LayerCost:
        layer, machine, count = self.network.layers[index], self.machine, configuration.devices
        named: list[tuple[str, Time]] = [
            (s.kernel.op, self._times[s]) for s in shards_of_layer(layer, configuration)
        ]
        of_weights = largest_share(layer.shape[1], count) if configuration.divides_weights else 1.0
        of_batch = largest_share(self.network.batch_size, count)
        for op in layer.traced:
            named.append((op.name, self._timer.traced_time(op, of_weights if op.on_weights else of_batch)))
        compute = sum(time.ms for _, time in named) + len(named) * machine.kernel_overhead_ms
        compute *= 1 + machine.noise_margin * (configuration != data_parallel(machine.devices))
        compute += machine.update_ms(layer.weight_bytes * of_weights)
        sync = 0.0
        if not configuration.divides_weights and count > 1:
            sync = (
                machine.gradient_sync_ms(layer.weight_bytes, count)
                + 2 * layer.batch_norms * machine.latency_ms
            )
        elif configuration.by == "channel" and layer.kernels[0].filters:
            # Partial sums are reduced and scattered, and their gradient gathered.
            sync = 2 * machine.exchange_ms(output_bytes(layer) * (count - 1) / count)
        estimated, scaled = (
            list(dict.fromkeys(name.strip("_") for name, time in named if time.origin == origin))
            for origin in ("estimated", "scaled")
        )
        return LayerCost(compute, sync, estimated, scaled)

    def move_ms(self, target: int, moved: Input, sender: DeviceBlock, receiver: DeviceBlock) -> np.ndarray:
        """The source's configuration × the target's: the slowest device's time, forward and backward.

        Branches side by side all talk to their fork's devices at once. So a block that is a quarter
        of the other gets a quarter of that one's bandwidth.
        """
        if not moved.shape:
            return np.zeros((self.fitting(sender), self.fitting(receiver)))
        layer = self.network.layers[target]
        head = None if layer.is_fixed else layer.kernels[0]
        made = self.network.layers[moved.source].shape or moved.shape
        offset = receiver.first - sender.first
        key = (
            made,
            head,
            moved.shape,
            moved.itemsize,
            moved.needs_gradient,
            offset,
            sender.size,
            receiver.size,
        )
        if key not in self._moves:
            held = self._stack(made, sender, lambda each: held_boxes(made, each), len(made))
            needed = self._stack(
                (head, moved.shape),
                receiver,
                lambda each: needed_boxes(head, moved.shape, each),
                len(moved.shape),
            )
            sent, received = _busiest(held, needed, offset)
            ratio = sender.size / receiver.size
            nbytes = np.maximum(sent * max(1, ratio), received * max(1, 1 / ratio))
            nbytes *= prod(moved.shape) * moved.itemsize
            ms = (self.machine.latency_ms + nbytes / self.machine.bandwidth) * (1 + moved.needs_gradient)
            # Devices compare their batches' sizes, or their places in the code, as a tensor leaves or
            # enters the data-parallel layout.
            ms[self.data_parallel : self.data_parallel + 1] += self.machine.latency_ms
            ms[:, self.data_parallel : self.data_parallel + 1] += self.machine.latency_ms
            self._moves[key] = np.where(received > 1e-12, ms, 0.0)
        return self._moves[key]

    def _stack(
        self, key: Any, block: DeviceBlock, boxes_of: Callable[[Configuration], np.ndarray], dimensions: int
    ) -> np.ndarray:
        """Configuration × device × axis × (start, stop). A device that takes no part has an empty box."""
        if key not in self._boxes:
            self._boxes[key] = np.zeros((len(self.configurations), self.machine.devices, 4, 2))
            for index, each in enumerate(self.configurations):
                if each.axis < dimensions:
                    self._boxes[key][index, : each.devices] = boxes_of(each)
        return self._boxes[key][: self.fitting(block), : block.size]


def _busiest(held: np.ndarray, needed: np.ndarray, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """The most that a device sends, and the most that one receives, as shares of the tensor."""
    has, needs = ((boxes[..., 1] - boxes[..., 0]).prod(-1) for boxes in (held, needed))
    # Each element is taken to have the average number of readers, which is exact but for halos.
    sent = has[:, None, :] * needs.sum(-1)[None, :, None]
    received = np.repeat(needs[None], len(has), axis=0)
    start, stop = max(0, offset), min(held.shape[1], offset + needed.shape[1])
    if start < stop:
        own, wanted = held[:, None, start:stop], needed[None, :, start - offset : stop - offset]
        sides = np.minimum(own[..., 1], wanted[..., 1]) - np.maximum(own[..., 0], wanted[..., 0])
        kept = sides.clip(min=0).prod(-1)
        sent[..., start:stop] -= kept
        received[..., start - offset : stop - offset] -= kept
    return sent.max(-1), received.max(-1)
