"""Runs the step on one micro-batch, where one device holds the whole model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.tensors import storage_id
from perfkit._torch.transforms import may_be_transformed, running_transforms
from perfkit.core.rng import TorchState
from perfkit.core.saved_hooks import lift_for_transforms
from perfkit.core.storages import storages_of
from perfkit.core.trees import tensors_among
from perfkit.microbatch.detaching import enter, with_aliases, without_graph
from perfkit.microbatch.events import BACKWARD_PASSES, EventMode, ModelView, OpCall
from perfkit.microbatch.recording import Observer
from perfkit.microbatch.rules import NotExact
from perfkit.patches import Patches

_BACKWARD_IN_STEP = "the step runs a backward pass of its own, as for a gradient penalty"


class WrittenWeights:
    """Copies a weight just before the step first writes it, as a teacher's update does."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = weights
        self._by_storage: dict[int, Tensor] | None = None
        self._saved: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # the weight, its data, and their copy

    def unsaved_in(self, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        """Returns the weights without a copy whose memory these tensors share, with their storages' ids."""
        if self._by_storage is None:
            self._by_storage = {storage_id(storage): w for w in self._weights for storage in storages_of(w)}
        keys = {storage_id(storage) for tensor in tensors for storage in storages_of(tensor)}
        return [(key, self._by_storage[key]) for key in keys & self._by_storage.keys() - self._saved.keys()]

    def save(self, tensors: list[Tensor]) -> None:
        for key, weight in self.unsaved_in(tensors):
            self._saved[key] = weight, weight.detach(), weight.detach().clone()

    def rewind(self) -> None:
        for weight, data, copy in self._saved.values():
            weight.data = data.copy_(copy)


class Forward(EventMode):
    """Shows an observer the step's ops, and refuses those that would see a part of the gradient."""

    def __init__(
        self, model: ModelView, observer: Observer | None, sees_functions: bool, written: WrittenWeights
    ) -> None:
        super().__init__(model, sees_functions)
        self._observer, self._written = observer, written
        self._random_state: TorchState | None = None  # at the first event
        self.draws = False  # whether an event drew. The step's own draws come from the observer's stream.

    def run(self, step: Callable[[], Any]) -> Any:
        with self.active():
            output = step()
        self.draws = self._random_state not in (None, self.model.randomness.of_torch())
        return output

    def on_call(self, call: OpCall) -> Any:
        observer = self._observer
        if call.func in BACKWARD_PASSES:
            raise NotExact(_BACKWARD_IN_STEP)
        if call.name in ("grad", "grad=") and id(call.operands[0]) in self.model.names:
            raise NotExact("the step reads or sets a weight's gradient")
        if observer is None:
            return self._event(call)
        if observer.is_draw(call) or not (call.is_unit or any(map(observer.tracks, call.operands))):
            return observer.on_input_op(call)
        if may_be_transformed() and (transforms := running_transforms()):
            raise NotExact(f"the step applies torch.func.{transforms[0]} between the model's blocks")
        self._random_state = self._random_state or self.model.randomness.of_torch()
        return observer.on_event(call, self._event)

    def _event(self, call: OpCall) -> Any:
        if (written := call.written) is not None:
            self._written.save(tensors_among(call.args[:1]) if "_foreach_" in call.name else [written])
        self.in_event = True
        try:
            return self.execute(call)
        finally:
            self.in_event = False

    def execute(self, call: OpCall) -> Any:
        return call.run()


class DetachedForward(Forward):
    """Drops each event's autograd graph as the event ends."""

    def __init__(self, model: ModelView, observer: Observer, written: WrittenWeights) -> None:
        super().__init__(model, observer, True, written)
        self._results: dict[int, tuple[weakref.ref[Tensor], bool]] = {}  # with whether it needs a gradient

    def execute(self, call: OpCall) -> Any:
        aliases = {}
        for key, tensor in {id(tensor): tensor for tensor in call.operands}.items():
            if key in self._results and self._results[key][0]() is tensor:
                aliases[key] = tensor.detach()
                if self._results[key][1]:
                    enter(aliases[key])
        args, kwargs = with_aliases((call.args, call.kwargs), aliases)
        return without_graph(call.func(*args, **kwargs), call.operands, aliases, self.model.names, self._note)

    def _note(self, tensor: Tensor, needs_gradient: bool) -> None:
        self._results[id(tensor)] = weakref.ref(tensor), needs_gradient


@contextmanager
def saving_nothing() -> Iterator[None]:
    """Lets autograd build its graph, but keep no tensor. Under `no_grad`, layers may take other kernels."""

    def refuse(_: None) -> Tensor:
        raise NotExact(_BACKWARD_IN_STEP)

    hooks, patches = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse), Patches()
    with ExitStack() as stack:
        stack.enter_context(hooks)
        stack.callback(patches.undo)
        lift_for_transforms(hooks, patches)
        yield
