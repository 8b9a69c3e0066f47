"""What the simulator knows of a model: layers, the tensors between them, and cost tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from perfkit.formats.device_graph import Device

FORWARD, BACKWARD = 0, 1


@dataclass(frozen=True, slots=True)
class Layer:
    """A part of the model that runs as one forward job and one backward job. Sizes are in bytes."""

    name: str
    owner: str  # the name that a placement gives a device; a module that runs twice owns two layers
    parents: tuple[int, ...]
    output: int  # what crosses a link
    gradient: int  # what crosses back
    resident: int = 0  # throughout: weights and, for a real model, their gradients and optimizer state
    passing_parents: frozenset[int] = frozenset()  # inputs that backward does not need
    keeps_output: bool = False  # its own backward needs its output
    saved: int = 0  # anything else that it holds from forward to backward
    workspace: tuple[int, int] = (0, 0)  # on top of everything, while forward or backward runs
    update: int = 0  # temporary memory of the optimizer's step, once activations are gone


@dataclass(frozen=True)
class LayerGraph:
    """A model as the simulator sees it: its layers, how they connect, and their times on each device."""

    model: str
    layers: list[Layer]  # parents first
    children: list[list[int]]  # in the order that they are served
    times_ms: np.ndarray  # direction x layer x device
    input_shapes: list[list[int]] = field(default_factory=list)
    ties: list[list[str]] = field(default_factory=list)  # owners that a search keeps together

    def owners(self) -> list[str]:
        return list(dict.fromkeys(layer.owner for layer in self.layers))

    def lasting_bytes(self) -> list[int]:
        """Returns the bytes that each layer holds at the end of forward, with all layers on one device."""
        sizes = []
        for at, layer in enumerate(self.layers):
            kept = layer.keeps_output or any(
                at not in self.layers[c].passing_parents for c in self.children[at]
            )
            sizes.append(layer.resident + layer.saved + kept * layer.output)
        return sizes


def roofline_ms(
    flops: np.ndarray, traffic: np.ndarray, devices: Sequence[Device], efficiency: float
) -> np.ndarray:
    """Returns the time for arithmetic plus memory traffic, on each device.

    The last axis of `traffic` holds each tensor's bytes.
    """
    tick, gflops, bandwidth = np.array(
        [(device.tick_ms, device.peak_gflops, device.mem_bandwidth) for device in devices]
    ).T

    def at_least_a_tick(ms: np.ndarray) -> np.ndarray:
        return np.where(ms > 0, np.maximum(tick, ms), 0.0)

    arithmetic = at_least_a_tick(flops[..., None] / 10**9 / gflops * 1000 / efficiency)
    moving = at_least_a_tick(traffic[..., None] / 2**30 / bandwidth * 1000 / efficiency)
    return arithmetic + moving.sum(axis=-2)
