"""The tracer: watches one real step, within a memory budget, and gives its `StepGraph`."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.flop_counter import flop_registry

from perfkit._torch.autograd import next_node_number, node_number
from perfkit._torch.tensors import address_of, is_used_by_a_tensor, storage_id, weak_ref
from perfkit.core.rng import without_cudnn_dropout
from perfkit.core.snapshot import preserve_state
from perfkit.core.storages import storages_of
from perfkit.core.trees import shapes_in, tensors_among, tensors_in
from perfkit.formats.checkpoint_plan import OpKey
from perfkit.formats.graph import Operand, StepGraph
from perfkit.measure.cold_steps import starts_cold
from perfkit.measure.memory import MemoryMeter
from perfkit.measure.step_clock import Stamp
from perfkit.recompute import pointer_escapes
from perfkit.recompute.checked import CheckedTape, Output, ReplayChecks
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.ops import Args, Kwargs, OpInfo, outputs_of
from perfkit.recompute.saved_tensors import nodes_under
from perfkit.recompute.shortcuts import Shortcut
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tape import ModulePaths
from perfkit.recompute.trace_log import OpEntry, ReplayEntry, ReplayTrial, TraceLog, ValueEntry, weights_of
from perfkit.recompute.trace_to_graph import build_graph
from perfkit.recompute.values import LiveValue, Recipe, ValueView
from perfkit.recompute.write_guards import witness_in_handler


def trace_step(model: nn.Module, step: Callable[[], Tensor], batch: Any) -> StepGraph:
    """Returns the graph of `step`, which gives the loss, and its backward. It needs no trainer.

    The model and the random state stay as they were.
    """
    if starts_cold(model):
        _trace_once(model, step, batch)
    return _trace_once(model, step, batch)


def _trace_once(model: nn.Module, step: Callable[[], Tensor], batch: Any) -> StepGraph:
    with without_cudnn_dropout(model), preserve_state(model, batch), torch.enable_grad():
        meter = MemoryMeter(model, batch=batch)
        tape = TracingTape(model, batch, meter, ReplayChecks(), FirstStepPolicy(math.inf, share=0.5))
        with RecordedStep(tape, meter) as recorded:
            step().backward()
    return build_graph(tape.log, recorded.allocations, tape.checks, {})


class _Watched:
    """What autograd holds on a traced step, so that reading and letting go of it are seen."""

    __slots__ = ("__weakref__", "index", "packed", "tape")

    def __init__(self, tape: TracingTape, index: int, packed: Any) -> None:
        self.tape, self.index, self.packed = tape, index, packed

    def __del__(self) -> None:
        self.tape.note("release", self.index)


class TracingTape(CheckedTape):
    """A checked tape that also notes each op, each value and its lifetime in a `TraceLog`."""

    _probes_reads = False  # It takes addresses itself.

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        meter: MemoryMeter,
        checks: ReplayChecks,
        wanted: Mapping[Output, bool] | FirstStepPolicy,
        offloaded: Container[Output] = (),
    ) -> None:
        super().__init__(ModulePaths(model), checks, wanted, offloaded)
        weights, self._weight_indices = weights_of(model)
        self.log = TraceLog(type(model).__name__, shapes_in(batch), weights)
        self._mark = meter.log.mark
        self._open = True
        self._indices: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._in_users_hands: dict[int, weakref.ref[UntypedStorage]] = {}
        self._source_indices: dict[int, int | None] = {}
        self._preparations: dict[int, tuple[Stamp, Stamp]] = {}
        self._ops_by_node: dict[int, int] = {}
        self._handles: dict[int, weakref.WeakSet[_Watched]] = defaultdict(weakref.WeakSet)
        self._overhead_depth = 0
        self._key: OpKey = ("", "", 0)
        for number, tensor in enumerate(tensors_in(batch)):
            for storage in storages_of(tensor):
                self._add_value(storage, tensor, ("", "batch", number), 0, None)

    def close(self) -> None:
        self._poll()
        self._open = False
        super().close()

    def note(self, event: str, subject: int = 0) -> None:
        if self._open:
            self.log.events.append((event, subject, self._mark()))

    def _poll(self) -> None:
        """Finds the values that only perfkit still holds: plain training would hold them just if saved."""
        for index, ref in list(self._in_users_hands.items()):
            storage = ref()
            if storage is None or not is_used_by_a_tensor(storage):
                if self._in_users_hands.pop(index, None):
                    self.note("forget", index)
            elif storage.nbytes() != self.log.values[index].nbytes:
                self.log.note_resized(index)

    def _add_value(
        self, storage: UntypedStorage, tensor: Tensor, key: OpKey, output: int, op: int | None
    ) -> None:
        previous = self._indices.get(storage)
        index = self._indices[storage] = len(self.log.values)
        shape = [] if tensor.is_nested else list(tensor.shape)
        place = str(storage.device), address_of(storage)
        self.log.values.append(ValueEntry((key, output), op, storage.nbytes(), shape, *place, previous))
        if op is not None:
            self._in_users_hands[index] = weak_ref(storage)
            self._in_users_hands.pop(-1 if previous is None else previous, None)

    # Forward.

    def _is_of_interest(self, output: Output) -> bool:
        return True

    @contextmanager
    def _overhead(self) -> Iterator[None]:
        outermost = not self._overhead_depth and self._open
        start = (self._mark(), Stamp(self.log.running_device())) if outermost else None
        self._overhead_depth += 1
        try:
            with super()._overhead():
                yield
        finally:
            self._overhead_depth -= 1
            if start:
                self.log.add_overhead(start[0], self._mark(), start[1], Stamp(start[1].device))

    def _run_checking(self, info: OpInfo, key: OpKey, args: Args, kwargs: Kwargs) -> Any:
        self._poll()
        self._key = key
        self._source_indices.clear()
        self._preparations.clear()
        return super()._run_checking(info, key, args, kwargs)

    def _call(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        tensors = list(tensors_among((args, kwargs)))
        read = [storage for tensor in tensors for storage in storages_of(tensor)]
        inputs = [self._indices[storage] for storage in read if storage in self._indices]
        weights = [self._weight_indices[storage_id(s)] for s in read if storage_id(s) in self._weight_indices]
        arguments = [self._operand(tensor) for tensor in tensors], [_setting(arg) for arg in args]
        number = len(self.log.ops)
        written = {  # Two views of one storage, as in an all-gather in place, make one new value.
            storage: tensor
            for tensor in (info.written(args, kwargs) if info.writes else ())
            for storage in storages_of(tensor)
            if self._indices.get(storage) in self._in_users_hands
        }
        # Autograd holds a storage, so what it saved before a write holds the new value after it.
        moved = [(handle, s) for s in written for handle in self._handles.pop(self._indices[s], ())]
        for handle, _ in moved:
            self.note("release", handle.index)
        self.note("op", number)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        start = Stamp(device)
        result = info.call(*args, **kwargs)
        timing = start, Stamp(device)
        signature = info.func, *((tuple(t.shape), t.dtype) for t in tensors if not t.is_nested)
        flops = _count_flops(info, args, kwargs, result)
        self.log.ops.append(
            OpEntry(self._key, inputs, weights, timing, signature, flops, self._mark(), *arguments)
        )
        self._ops_by_node.setdefault(next_node_number() - 1, number)
        for storage, tensor in written.items():
            self._add_value(storage, tensor, self._key, 0, number)
        for handle, storage in moved:
            self._note_save(handle, self._indices[storage])
        for output, tensor in enumerate(outputs_of(result)):
            for storage in storages_of(tensor) if isinstance(tensor, Tensor) else ():
                if storage.nbytes() and storage not in self._indices and all(storage is not s for s in read):
                    self._add_value(storage, tensor, self._key, output, number)
        return result

    def _operand(self, tensor: Tensor) -> Operand:
        storage = next(storages_of(tensor), None)
        return Operand(
            shape=[] if tensor.is_nested else list(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            itemsize=tensor.dtype.itemsize,
            value=None if storage is None else self._indices.get(storage),
            weight=None if storage is None else self._weight_indices.get(storage_id(storage)),
            needs_gradient=tensor.requires_grad,
        )

    def _source(self, tensor: Tensor, is_new: bool = False) -> ValueView:
        source = super()._source(tensor, is_new)
        storage = next(storages_of(tensor))
        if storage in self._indices and (source.value.recipe or source.value.storage is storage):
            self._source_indices[id(source)] = self._indices[storage]
        elif source.value.storage is not storage or storage_id(storage) in self._born:
            self._source_indices[id(source)] = None  # a snapshot, which the recipe owns
        else:
            self._source_indices.pop(id(source), None)
        return source

    def _witness_of_kept(self, value: LiveValue, tensor: Tensor) -> Callable[[], Tensor | None]:
        return witness_in_handler(tensor)  # Holding the tensor would hide when the user lets go of it.

    def _shortcut_recipe(self, shortcut: Shortcut, args: Args, outputs: Any) -> Recipe | None:
        start = Stamp(self.log.running_device())
        recipe = super()._shortcut_recipe(shortcut, args, outputs)
        self._preparations[id(recipe)] = start, Stamp(start.device)
        return recipe

    def _try(self, output: Output, recipe: Recipe) -> UntypedStorage:
        device = self.log.running_device()
        first_mark, start = self._mark(), Stamp(device)
        storage = super()._try(output, recipe)
        self.log.trials[output] = ReplayTrial((start, Stamp(device)), first_mark, self._mark())
        return storage

    def _after_op(self, info: OpInfo, key: OpKey, result: Any, recipes: dict[int, Recipe]) -> None:
        for output, recipe in recipes.items():
            index = self._indices.get(next(storages_of(outputs_of(result)[output])))
            if index is None or self.log.values[index].output != (key, output):
                continue
            known = [
                (s, self._source_indices[id(s)]) for s in recipe.sources if id(s) in self._source_indices
            ]
            residue = sum(source.value.nbytes for source, at in known if at is None)
            residue += sum(tensor.nbytes for tensor in recipe.own_tensors())
            self.log.values[index].replay = ReplayEntry(
                inputs=[at for _, at in known if at is not None],
                residue_bytes=residue + (recipe.random.state.nbytes if recipe.random else 0),
                overwrites=next((at for source, at in known if source is recipe.target), None),
                preparation=self._preparations.get(id(recipe)),
            )

    # Backward.

    def _value_to_save(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue | None:
        # Holding just the storage leaves its use count to the user's own tensors.
        return self._value_of(tensor, storage) if self._indices.get(storage) in self._in_users_hands else None

    def pack(self, tensor: Tensor) -> Any:
        packed = super().pack(tensor)
        with pointer_escapes.profile_hook(None):
            index = next((self._indices.get(storage) for storage in storages_of(tensor)), None)
            if index not in self._in_users_hands:
                return packed
            assert index is not None
            return self._note_save(_Watched(self, index, packed), index)

    def _note_save(self, handle: _Watched, index: int) -> _Watched:
        handle.index = index
        self._handles[index].add(handle)
        self.note("save", index)
        return handle

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is not _Watched:
            return super().unpack(packed)
        self.note("read", packed.index)
        return super().unpack(packed.packed)

    @contextmanager
    def in_backward(self, roots: Any) -> Iterator[None]:
        with super().in_backward(roots):
            hooks = [node.register_prehook(self._node_hook(node)) for node in nodes_under(roots)]
            self._begin_node(None)
            try:
                yield
            finally:
                self._begin_node(None)
                for hook in hooks:
                    hook.remove()

    def _node_hook(self, node: Any) -> Callable[[Any], None]:
        op = self._ops_by_node.get(node_number(node))
        return lambda gradients: self._begin_node(op)

    def _begin_node(self, op: int | None) -> None:
        self._poll()
        self.note("other")
        self.log.begin_node(
            op, None if op is None else self.log.ops[op].timing[0].device, len(self.log.events) - 1
        )


def _setting(argument: Any) -> int | list[int] | None:
    if isinstance(argument, list | tuple) and all(isinstance(item, int) for item in argument):
        return [int(item) for item in argument]
    return int(argument) if isinstance(argument, int) else None


def _count_flops(info: OpInfo, args: Args, kwargs: Kwargs, result: Any) -> int:
    formula = flop_registry.get(info.func.overloadpacket)
    if formula is None or any(tensor.is_nested for tensor in tensors_among((args, kwargs))):
        return 0
    return int(formula(*args, **kwargs, out_val=result))
