"""The global random generators that a step may draw from."""

from __future__ import annotations

import random
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.runtime.random_state import default_generator, unseen_by_cudnn

TorchState = tuple[bytes, ...]
HostState = tuple[Any, ...]


class Randomness:
    """States are plain values, which compare with `==` and travel in a note."""

    def __init__(self, device: torch.device) -> None:
        generators = (default_generator(each) for each in dict.fromkeys((torch.device("cpu"), device)))
        self._generators = [generator for generator in generators if generator is not None]

    def of_torch(self) -> TorchState:
        with no_torch_function(), no_dispatch():
            return tuple(generator.get_state().numpy().tobytes() for generator in self._generators)

    def set_torch(self, states: TorchState) -> None:
        with no_torch_function(), no_dispatch():
            for generator, state in zip(self._generators, states, strict=True):
                unseen_by_cudnn(generator).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def of_host(self) -> HostState:
        """Python's and NumPy's."""
        version, words, gauss = random.getstate()
        kind, keys, *rest = np.random.get_state()
        return version, array("I", words), gauss, kind, keys.tobytes(), rest  # type: ignore[attr-defined]

    def set_host(self, state: HostState) -> None:
        version, words, gauss, kind, keys, (position, has_gauss, cached) = state
        random.setstate((version, tuple(words), gauss))
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_gauss, cached))

    def of_all(self) -> tuple[TorchState, HostState]:
        return self.of_torch(), self.of_host()

    def set_all(self, states: tuple[TorchState, HostState]) -> None:
        self.set_torch(states[0])
        self.set_host(states[1])

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            unseen_by_cudnn(generator).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    @contextmanager
    def forked(self) -> Iterator[None]:
        states = self.of_all()
        try:
            yield
        finally:
            self.set_all(states)
