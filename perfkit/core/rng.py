"""Saves and restores the states of random generators, and leaves cuDNN's RNN dropout alone.

cuDNN keeps the state of that dropout to itself. It seeds it anew, from the device's generator, after each
`set_state` or `manual_seed` on that generator, which would give other masks than plain training draws.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.core.host_rng import HostState, host_state, set_host_state


def default_generator(device: torch.device) -> torch.Generator | None:
    """Returns the device's generator, or None for a kind of device that does not show it."""
    if device.type != "cuda":
        return torch.default_generator if device.type == "cpu" else None
    torch.cuda.init()
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def unseen_by_cudnn(generator: torch.Generator) -> torch.Generator:
    """Returns a generator that shares this one's state. Setting or seeding it does not reseed cuDNN."""
    return generator.graphsafe_get_state() if generator.device.type == "cuda" else generator


class RandomState:
    """The state that a generator has now. With no generator given, it is the device's."""

    __slots__ = ("get", "set", "state")

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        generator = generator or default_generator(device)
        self.get: Callable[[], Tensor]
        self.set: Callable[[Tensor], Any]
        if generator is not None:
            self.get = generator.get_state
            self.set = lambda state: unseen_by_cudnn(generator).set_state(state)
        else:
            module = torch.get_device_module(device)
            self.get = lambda: module.get_rng_state(device)
            self.set = lambda state: module.set_rng_state(state, device)
        self.state = self.get()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Draws from the saved state, and then goes on from the present one."""
        present = self.get()
        self.set(self.state)
        try:
            yield
        finally:
            self.set(present)


def rnns_with_cudnn_dropout(model: nn.Module) -> list[nn.RNNBase]:
    rnns = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return [rnn for rnn in rnns if rnn.training and rnn.dropout and _is_on_cuda(rnn)]


def _is_on_cuda(rnn: nn.RNNBase) -> bool:
    return any(weight.is_cuda for weight in rnn.parameters())


@contextmanager
def without_cudnn_dropout(model: nn.Module) -> Iterator[None]:
    """Switches cuDNN's RNN dropout off for a dry run, since what it draws cannot be put back."""
    rates = {rnn: rnn.dropout for rnn in rnns_with_cudnn_dropout(model)}
    for rnn in rates:
        rnn.dropout = 0.0
    try:
        yield
    finally:
        for rnn, rate in rates.items():
            rnn.dropout = rate


TorchState = tuple[bytes, ...]


class Randomness:
    """All the global generators that a step may draw from. Their states compare with `==`, and pickle."""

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

    def of_all(self) -> tuple[TorchState, HostState]:
        return self.of_torch(), host_state()

    def set_all(self, states: tuple[TorchState, HostState]) -> None:
        self.set_torch(states[0])
        set_host_state(states[1])

    def seed_torch(self, seed: int) -> None:
        for generator in self._generators:
            unseen_by_cudnn(generator).manual_seed(seed)

    def seed_host(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)

    def restorer(self) -> Callable[[], None]:
        """Returns a call that puts all the states back as they are now. It is cheaper than `of_all`."""
        states, hosts = [generator.get_state() for generator in self._generators], host_state()

        def restore() -> None:
            for generator, state in zip(self._generators, states, strict=True):
                unseen_by_cudnn(generator).set_state(state)
            set_host_state(hosts)

        return restore

    @contextmanager
    def forked(self) -> Iterator[None]:
        restore = self.restorer()
        try:
            yield
        finally:
            restore()


def generator_access(item: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Returns the getter and setter of any kind of random generator's state, or None for another object."""
    if isinstance(item, np.random.Generator):
        return lambda: item.bit_generator.state, functools.partial(setattr, item.bit_generator, "state")
    if isinstance(item, torch.Generator):
        state = RandomState(item, item.device)
        return state.get, state.set
    if item is np.random or isinstance(item, np.random.RandomState):
        return functools.partial(item.get_state, legacy=False), item.set_state
    if item is random or type(item) is random.Random:
        return item.getstate, item.setstate
    return None
