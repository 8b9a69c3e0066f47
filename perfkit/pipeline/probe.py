"""Runs the step on one micro-batch to find its calls, though no rank holds the model.

All ranks run it together, and each weight is lent to them while it is used. Every event has an autograd
graph of its own, which is dropped at once, so a rank needs room for just one unit's activations.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.autograd import in_func_transform, is_checkpoint_hook, top_saved_tensor_hooks
from perfkit._torch.dispatch import DispatchMode, OpOverload
from perfkit._torch.distributed import COLLECTIVE_NAMESPACES
from perfkit._torch.transforms import running_transforms
from perfkit.core.saved_hooks import lift_for_transforms
from perfkit.core.storages import distinct_storages, storages_of
from perfkit.core.trees import tensors_among, tensors_in
from perfkit.measure.step_clock import Stamp
from perfkit.microbatch.detaching import enter, with_aliases, without_graph
from perfkit.microbatch.events import Args, Kwargs, ModelView, OpCall, in_custom_function
from perfkit.microbatch.recording import Observer
from perfkit.patches import Patches
from perfkit.pipeline.planning.call_sequence import ModuleCall
from perfkit.pipeline.runtime.collectives import collective_error
from perfkit.pipeline.runtime.executor import Journal, StageExecutor
from perfkit.pipeline.runtime.remote_parameter import RemoteParameter
from perfkit.pipeline.runtime.weights import StageWeights
from perfkit.recompute import ops

_NO_END = 2**31


class Probe(StageExecutor):
    """It notes the positions and their sizes. With `timed`, it also runs each event's backward."""

    def __init__(
        self,
        model: ModelView,
        weights: StageWeights,
        observer: Observer | None = None,
        sees_functions: bool = False,
        *,
        timed: bool = False,
    ) -> None:
        super().__init__(model, Journal(0), None, lambda call: False, observer, sees_functions)
        self.positions = [ModuleCall(("", 0))]
        self.saved_buffers: set[str] = set()
        self.before_unit: Callable[[ModuleCall, nn.Module, Args, Kwargs], None] | None = None
        self._weights, self._timed = weights, timed
        self._seen: Counter[str] = Counter()
        self._differentiable: set[int] = set()
        self._counted: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def execute(self, call: OpCall) -> Any:
        name, func, args, kwargs, operands = call
        unit = self.model.units.get(name.removesuffix("()")) if name.endswith("()") else None
        used = [tensor for tensor in operands if id(tensor) in self.model.names]
        if unit is not None:
            self._begin_position(name.removesuffix("()"), unit, operands)
            used += [*unit.parameters(), *unit.buffers()]
        position = self.positions[-1]
        position.reads.update(
            self.model.names[id(tensor)] for tensor in used if id(tensor) in self.model.names
        )
        with self._weights.lent(used):
            aliases = {id(t): t.detach() for t in operands if self.number_of(t) is not None}
            anchors = [
                enter(aliases[key])
                for key, tensor in {id(tensor): tensor for tensor in operands}.items()
                if self.number_of(tensor) in self._differentiable and not in_func_transform()
            ]
            if aliases:
                args, kwargs = with_aliases((args, kwargs), aliases)
            if unit is not None and self.before_unit is not None:
                self.before_unit(position, unit, args, kwargs)
            with self.watching(name, used, operands, (args, kwargs)), self._counting_saved(position, used):
                start = self._stamp()
                result = func(*args, **kwargs)
                end = self._stamp()
            changed = [aliases.get(id(t), t) for t in operands if name.endswith("_") and t is operands[0]]
            outputs = [tensor for tensor in (*tensors_in(result), *changed) if tensor.grad_fn is not None]
            largest = max((tensor.nbytes for tensor in (*outputs, *anchors)), default=0)
            gradient = max((tensor.nbytes for tensor in used if tensor.requires_grad), default=0)
            position.workspace_bytes = max(position.workspace_bytes, 2 * largest + gradient)
            if self._timed:
                position.forward_ms += start.ms_until(end)
                position.backward_ms += self._backward_ms(outputs, anchors, used)
            return self._without_graph(result, operands, aliases)

    def is_differentiable(self, tensor: Tensor) -> bool:
        """Whether it would need a gradient in a real step."""
        return self.number_of(tensor) in self._differentiable

    def admits_vmap(self) -> bool:
        return True

    @contextmanager
    def watching(self, name: str, used: list[Tensor], operands: list[Tensor], inputs: Any) -> Iterator[None]:
        yield

    def _stamp(self) -> Stamp:
        return Stamp(self.model.device if self.model.device.type == "cuda" else None)

    def _begin_position(self, name: str, unit: nn.Module, operands: list[Tensor]) -> None:
        if self._seen:
            self.positions.append(ModuleCall(("", 0)))
        position, held = self.positions[-1], self.held_values()
        position.call = name, self._seen[name]
        self._seen[name] += 1
        position.held = self.journal.numbered, frozenset(held)
        position.crossing_bytes = sum(tensor.nbytes for tensor in held.values())
        passed = {self.number_of(tensor) for tensor in operands} & self._differentiable
        position.gradient_bytes = sum(tensor.nbytes for number, tensor in held.items() if number in passed)
        shapes = [(tuple(tensor.shape), tensor.requires_grad) for tensor in (*unit.parameters(), *operands)]
        position.likeness = repr((type(unit), shapes))

    @contextmanager
    def _counting_saved(self, position: ModuleCall, used: list[Tensor]) -> Iterator[None]:
        weights = {id(storage): tensor for tensor in used for storage in storages_of(tensor)}

        def count(tensor: Tensor) -> Tensor:
            for storage in storages_of(tensor):
                if id(storage) in weights:
                    self.saved_buffers.add(self.model.names.get(id(weights[id(storage)]), ""))
                elif storage not in self._counted:
                    self._counted.add(storage)
                    position.saved_bytes += storage.nbytes()
            return tensor.detach()

        with ExitStack() as stack:
            hooks, patches = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), Patches()
            stack.enter_context(hooks)
            stack.callback(patches.undo)
            lift_for_transforms(hooks, patches)
            yield

    def _backward_ms(self, outputs: list[Tensor], anchors: list[Tensor], used: list[Tensor]) -> float:
        trained = list({id(tensor): tensor for tensor in used if tensor.requires_grad}.values())
        if not outputs or not (anchors or trained):
            return 0.0
        seeds = [torch.ones_like(output) for output in outputs]
        start = self._stamp()
        with torch.autocast(self.model.device.type, enabled=False):
            gradients = torch.autograd.grad(outputs, [*trained, *anchors], seeds, allow_unused=True)
        with torch.no_grad():  # As long as adding to the gradient that is there takes.
            for weight, gradient in zip(trained, gradients, strict=False):
                if gradient is not None:
                    weight.add_(gradient, alpha=0)
        return start.ms_until(self._stamp())

    def _without_graph(self, result: Any, operands: list[Tensor], aliases: dict[int, Tensor]) -> Any:
        def note(tensor: Tensor, needs_gradient: bool) -> None:
            number = self.number_of(tensor)
            number = self._number(tensor) if number is None else number
            if needs_gradient:
                self._differentiable.add(number)

        return without_graph(result, operands, aliases, self.model.names, note)


class Inspection(Probe):
    """Also watches every ATen op, for what would go wrong across a cut."""

    def __init__(
        self,
        model: ModelView,
        weights: StageWeights,
        observer: Observer | None = None,
        sees_functions: bool = False,
    ) -> None:
        super().__init__(model, weights, observer, sees_functions)
        self.written: set[str] = set()
        self._events = 0
        self._event_name = ""
        self._allowed: set[int] = set()
        self._obstacles: list[tuple[int, int, str]] = []  # after a position, up to another
        self._regions: dict[Any, int] = {}  # of torch.utils.checkpoint, and where each begins
        self._makers = weakref.WeakKeyDictionary[UntypedStorage, tuple[int, int, str]]()
        self._weight_names = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self._aliased_at = weakref.WeakKeyDictionary[UntypedStorage, list[int]]()

    def run(self, step: Callable[[], Any]) -> Any:
        with _Watcher(self):
            result = super().run(step)
        for name in self.written:
            users = [at for at, position in enumerate(self.positions) if name in position.reads]
            cause = f"{name} changes during the step, and is used on both sides of the cut"
            self._obstacles.append((min(users), max(users), cause))
        for first, last, cause in self._obstacles:
            for position in self.positions[first + 1 : last + 1]:
                position.why_no_cut = position.why_no_cut or cause
        return result

    def admits_vmap(self) -> bool:
        cause = "torch.func.vmap runs layers between the model's blocks, which only the last stage can"
        self._obstacles.insert(0, (len(self.positions) - 1, _NO_END, cause))
        return True

    def _begin_position(self, name: str, unit: nn.Module, operands: list[Tensor]) -> None:
        super()._begin_position(name, unit, operands)
        at = len(self.positions) - 1
        if in_custom_function():
            self.positions[
                -1
            ].why_no_cut = (
                "it runs inside an autograd Function, as under torch.utils.checkpoint with use_reentrant=True"
            )
        counts = Counter(storage for tensor in self.held_values().values() for storage in storages_of(tensor))
        for storage in (storage for storage, count in counts.items() if count > 1):
            self._aliased_at.setdefault(storage, []).append(at)

    @contextmanager
    def watching(self, name: str, used: list[Tensor], operands: list[Tensor], inputs: Any) -> Iterator[None]:
        at = len(self.positions) - 1
        hooks = top_saved_tensor_hooks()
        if hooks is not None and is_checkpoint_hook(hooks[0]):
            first = self._regions.setdefault(hooks[0], at)
            self._obstacles.append((first, at, "it is inside a region of torch.utils.checkpoint"))
        handed = [t for t in (*operands, *tensors_in(inputs)) if self.number_of(t) is not None]
        self._allowed = set(map(id, distinct_storages(handed)))
        for tensor in used:
            if id(tensor) in self.model.names:
                self._weight_names.update(dict.fromkeys(storages_of(tensor), self.model.names[id(tensor)]))
        self._events, self._event_name = self._events + 1, name
        try:
            yield
        finally:
            self._event_name = ""

    def see(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func.namespace in COLLECTIVE_NAMESPACES:
            raise collective_error(str(func))
        at, info = len(self.positions) - 1, ops.describe(func)
        read = distinct_storages(tensors_among((args, kwargs)))
        if self._event_name or not self.in_event:
            for storage in read:
                self._check_read(storage, at)
            for storage in distinct_storages(
                info.written(args, kwargs) if info.writes or info.statistics else ()
            ):
                self._check_write(storage, at)
        result = func(*args, **kwargs)
        if self._event_name:
            for storage in distinct_storages(tensors_among([result])):
                if not any(storage is old for old in read):
                    self._makers[storage] = self._events, at, self._event_name
        return result

    def _check_read(self, storage: UntypedStorage, at: int) -> None:
        event, made_at, maker = self._makers.get(storage, (0, 0, ""))
        if not event or (self._event_name and (event == self._events or id(storage) in self._allowed)):
            return
        reader = self._event_name or "code that perfkit cannot follow"
        cause = (
            f"{maker} passes a tensor to {reader} through an attribute, a hook or a shared object, and only "
            "what modules return can cross a cut"
        )
        if transforms := running_transforms():
            cause = f"torch.func.{transforms[0]} takes a result of {maker}, so both must be in one stage"
        # Only a stage that has executed the maker can get past glue that reads it.
        self._obstacles.append((made_at, at if self._event_name.endswith("()") else _NO_END, cause))

    def _check_write(self, storage: UntypedStorage, at: int) -> None:
        if (name := self._weight_names.get(storage)) is not None:
            self.written.add(name)
            self.positions[at].reads.add(name)
        cause = "two views of one tensor would cross the cut apart, and one of them is then written to"
        self._obstacles += [(cut - 1, cut, cause) for cut in self._aliased_at.get(storage, ())]


class _Watcher(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inspection: Inspection) -> None:
        super().__init__()
        self._inspection = inspection

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = isinstance(func, OpOverload) and RemoteParameter not in types
        return self._inspection.see(func, args, kwargs or {}) if is_plain else func(*args, **kwargs or {})
