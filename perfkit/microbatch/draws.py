"""Gives every micro-batch its share of what the step does to its inputs for the whole batch.

A random tensor is drawn at the whole batch's size, and sliced. Anything else that mixes the inputs before the
first event, such as mixup, is taken from a run of those first lines on the whole batch: the *head*.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit._torch.autograd import is_checkpoint_hook, top_saved_tensor_hooks
from perfkit.core.rng import Randomness, TorchState
from perfkit.core.trees import tensors_among, tensors_in
from perfkit.microbatch.events import OpCall, in_custom_function
from perfkit.microbatch.inputs import Share, differing_dim
from perfkit.microbatch.rules import is_close

LIKE = frozenset(("rand_like", "randn_like", "randint_like"))  # They read only their operand's shape.
_FILLS = frozenset(("normal_", "uniform_"))
SIZED = LIKE | _FILLS | {"rand", "randn", "randint"}
RANDOM = SIZED | {
    *("randperm", "bernoulli", "bernoulli_", "multinomial", "normal", "poisson", "binomial", "dropout"),
    *("_standard_gamma", "_sample_dirichlet", "exponential_", "random_", "cauchy_", "log_normal_"),
}
_ORDERS = frozenset(("randperm", "argsort", "arange"))  # The whole batch's would index past a micro-batch.


def is_drawn_again_in_backward() -> bool:
    """Whether `torch.utils.checkpoint` will run this code again, from the global generator."""
    hooks = top_saved_tensor_hooks()
    return in_custom_function() or (bool(hooks) and is_checkpoint_hook(hooks[0]))


def drawn_shape(call: OpCall) -> tuple[int, ...]:
    if call.name in LIKE or call.name in _FILLS:
        return tuple(call.operands[0].shape)
    size = call.kwargs.get("size", call.args[-1] if call.args else ())
    return tuple(size if isinstance(size, list | tuple) else call.args)


def draw(call: OpCall, shape: tuple[int, ...]) -> Tensor:
    """Makes one of the `SIZED` draws at another shape."""
    if call.name in LIKE or call.name in _FILLS:
        like = call.operands[0]
        kwargs = {name: item for name, item in call.kwargs.items() if item is not like}
        return call.func(torch.empty(shape, dtype=like.dtype, device=like.device), *call.args[1:], **kwargs)
    bounds = () if call.name != "randint" else call.args if "size" in call.kwargs else call.args[:-1]
    return call.func(*bounds, **call.kwargs | {"size": shape})


def draw_share(call: OpCall, whole_shape: tuple[int, ...], share: Share) -> Tensor:
    own = drawn_shape(call)
    if (dim := differing_dim(own, whole_shape)) is None:
        return draw(call, own) if call.name in LIKE else call.run()
    rows = draw(call, whole_shape).narrow(dim, share.offset(whole_shape[dim]), own[dim])
    return call.operands[0].copy_(rows) if call.name in _FILLS else rows.clone()


class StepStream:
    """The random numbers of the step's own code, which are the same in every run on one batch.

    The global generator is left to the events, whose dropout must differ from one micro-batch to the next.
    """

    def __init__(self, randomness: Randomness, state: TorchState) -> None:
        self._randomness, self.state = randomness, state

    def __enter__(self) -> None:
        self._events = self._randomness.of_torch()
        self._randomness.set_torch(self.state)

    def __exit__(self, *exception: object) -> None:
        self.state = self._randomness.of_torch()
        self._randomness.set_torch(self._events)


class Head(NamedTuple):
    """The tensors that the step holds at its first event, on the whole batch, and the random state there."""

    tensors: dict[Hashable, Tensor]
    random_state: TorchState


class FirstLines:
    """Notes the tensors that one run makes before its first event."""

    def __init__(self, batch: Any) -> None:
        self._made: dict[Hashable, weakref.ref[Tensor]] = dict(enumerate(map(weakref.ref, tensors_in(batch))))
        self._calls: Counter[str] = Counter()

    def note(self, name: str, result: Any) -> None:
        self._calls[name] += 1
        for at, tensor in enumerate(() if name in _ORDERS else tensors_among([result])):
            self._made[name, self._calls[name], at] = weakref.ref(tensor)

    def held(self) -> dict[Hashable, Tensor]:
        return {place: tensor for place, ref in self._made.items() if (tensor := ref()) is not None}

    def take_share(self, head: Head, share: Share) -> bool:
        """Gives each tensor its rows of the head's. True if that changed any."""
        changed = False
        for place, own in self.held().items():
            whole = head.tensors.get(place)
            if whole is None or whole.dtype != own.dtype or own.grad_fn is not None or own.is_nested:
                continue
            if (dim := differing_dim(own.shape, whole.shape)) is not None:
                if share.whole_size(own.size(dim)) != whole.size(dim):
                    continue
                whole = whole.narrow(dim, share.offset(whole.size(dim)), own.size(dim))
            if whole.shape == own.shape and not is_close(own, whole):
                own.data, changed = whole.detach().clone(), True
        return changed
