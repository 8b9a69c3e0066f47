"""Divides one real step among the model's modules, without touching the model or any op.

forward     Python's profile hook sees each module's call. Module hooks would make compiled code
            compile again, and turn off torch's fused Transformer kernels.
backward    Autograd numbers its nodes as forward makes them, which names each node's module.
recompute   perfkit's replays name their module. Any other module that runs in backward is recomputed.
"""

from __future__ import annotations

import bisect
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import nn

from perfkit._torch.autograd import next_node_number, node_number, wrap_backward
from perfkit._torch.compiler import compiles_backward, never_compiled, on_compiling
from perfkit._torch.modules import MODULE_CALL
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.formats.step_profile import ModuleCost
from perfkit.measure import allocations
from perfkit.measure.listeners import REPEATED_PRODUCTS
from perfkit.measure.step_clock import StepClock
from perfkit.patches import Patches
from perfkit.profiler.advice.facts import BackwardNode, StepOutline
from perfkit.profiler.flops import EVERYTHING, GRADIENTS, NOTHING, FlopCount
from perfkit.recompute import values
from perfkit.recompute.saved_tensors import kept_storages, nodes_under

_FORWARD, _BACKWARD, _RECOMPUTE = _PASSES = range(3)
_ROOT = 0


class ModuleProfiler:
    """Measures each module's time and saved bytes in one step.

    Only what runs in `forward` or in a backward pass is charged, and nothing while it is paused.
    """

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[torch.device],
        batch: Any,
        outline: StepOutline | None = None,
        in_microbatches: bool = False,
    ) -> None:
        """It fills in `outline`, if it gets one. Micro-batches keep their tensors one after another."""
        self.outline, self._in_microbatches = outline, in_microbatches
        named = list(model.named_modules())
        self._rows = [(path, type(module).__name__) for path, module in named]
        self._by_id = {id(module): row for row, (_, module) in enumerate(named)}
        self._by_path = {path: row for row, (path, _) in enumerate(named)}
        self._not_activations = [*model.parameters(), *model.buffers(), *tensors_in(batch)]
        self._no_module = len(named) * len(_PASSES)  # The clock has a phase for each module and pass.
        self._clock: StepClock[None] = StepClock(devices, self._no_module)
        self._count = FlopCount()
        self._counted = [NOTHING]
        self._calls: Counter[int] = Counter()
        self._kept: Counter[int] = Counter()
        self._open_calls: list[tuple[int, int]] = []  # the frame's id, the module's row
        # For each thread, since each numbers its own nodes: from which number on they are whose.
        self._owners: dict[int, list[tuple[int, int]]] = defaultdict(lambda: [(0, _ROOT)])
        self._inspected: set[int] = set()
        self._backward_depth = 0
        self._is_paused = False
        self._hook = never_compiled(self._on_event)
        self._installed = ExitStack()
        self.is_valid = False
        self.flops: int | None = None

    def start(self, *, count: bool) -> bool:
        """Starts measuring, with operations if `count`. Returns False if a Python profiler runs."""
        if sys.getprofile() is not None:
            return False
        self._installed.callback(self._count.abandon)
        if count:
            self._count.start()
        patches = Patches()
        self._installed.callback(patches.undo)
        wrap_backward(patches, torch.compiler.disable(self._run_backward))
        self._listen(values.replay_listeners, self._replaying)
        self._installed.enter_context(REPEATED_PRODUCTS.adding(self._repeating))
        self._listen(allocations.start_listeners, self._give_way)
        self._installed.enter_context(on_compiling(self._invalidate))
        self._clock.begin(self._no_module)
        self.is_valid = True
        sys.setprofile(self._hook)
        return True

    def _listen(self, listeners: list[Any], listener: Callable[..., Any]) -> None:
        listeners.append(listener)
        self._installed.callback(listeners.remove, listener)

    def stop(self) -> None:
        self.is_valid &= sys.getprofile() is self._hook
        self._unhook()
        self._hook = None  # type: ignore[assignment]
        self._not_activations = []
        with self._installed:
            if self.is_valid:
                self._clock.end(None)
                self.flops = self._count.stop()

    @property
    def extent(self) -> tuple[int, int]:
        """The numbers of module calls and of backward nodes. Steps that ran the same ops have the same."""
        return self._calls.total(), len(self._inspected)

    def costs(self, *, wait: bool) -> list[ModuleCost] | None:
        """Returns each module's costs, after `stop`. None until the devices have got through the step."""
        for _, ms in self._clock.finished(wait=wait):
            return [
                ModuleCost(
                    name=name,
                    kind=kind,
                    calls=self._calls[row],
                    forward_ms=times[_FORWARD],
                    backward_ms=times[_BACKWARD],
                    recompute_ms=times[_RECOMPUTE],
                    kept_bytes=self._kept[row],
                )
                for row, (name, kind) in enumerate(self._rows)
                if any(times := ms[_phase(row, 0) : _phase(row + 1, 0)]) or self._calls[row]
            ]
        return None

    def forward(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._calls[_ROOT] += 1
        return self._during(_phase(_ROOT, _FORWARD), EVERYTHING, step, *args, **kwargs)

    def set_paused(self, paused: bool) -> None:
        if paused != self._is_paused:
            self._is_paused = paused
            self._enter(self._no_module, NOTHING) if paused else self._leave()

    # Giving up on this step.

    def _invalidate(self, *_: Any) -> None:
        self.is_valid = False
        self._unhook()

    def _unhook(self) -> None:
        if sys.getprofile() is self._hook:
            sys.setprofile(None)

    def _give_way(self) -> None:
        """Gives up torch's profiler to a planner, whose plan must not depend on this one being here."""
        self._invalidate()
        self._count.abandon()

    # Charging.

    def _enter(self, phase: int, counted: str) -> None:
        self._counted.append(counted)
        self._count.mark(counted)
        self._clock.enter(phase)

    def _leave(self) -> None:
        self._clock.leave()
        self._counted.pop()
        self._count.mark(self._counted[-1])

    def _during(
        self, phase: int, counted: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._enter(phase, counted)
        try:
            return work(*args, **kwargs)
        finally:
            self._leave()

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is not MODULE_CALL:
            return
        if self._hook is None:  # Another hook lay over this one at the end, and has put it back.
            sys.setprofile(None)
        elif event == "call":
            row = self._by_id.get(id(frame.f_locals["self"]), _ROOT)
            if row == _ROOT or self._clock.phase == self._no_module:
                return
            self._open_calls.append((id(frame), row))
            self._calls[row] += not self._backward_depth
            if self.outline and (inputs := frame.f_locals["args"][:1]) and type(inputs[0]) is torch.Tensor:
                self.outline.input_shapes[self._rows[row][0]] = () if inputs[0].is_nested else inputs[0].shape
            self._note_owner(row)
            self._clock.enter(_phase(row, _RECOMPUTE if self._backward_depth else _FORWARD))
        elif event == "return" and self._open_calls and self._open_calls[-1][0] == id(frame):
            self._clock.leave()
            self._open_calls.pop()
            self._note_owner(self._open_calls[-1][1] if self._open_calls else _ROOT)

    def _note_owner(self, row: int) -> None:
        self._owners[threading.get_ident()].append((next_node_number(), row))

    def _owner(self, node: Any) -> int:
        owners = self._owners[threading.get_ident()]
        return owners[bisect.bisect_right(owners, node_number(node), key=lambda entry: entry[0]) - 1][1]

    def _replaying(self, value: values.LiveValue) -> AbstractContextManager[None]:
        (path, *_), _ = value.name or (("",), 0)
        return self._recomputing(self._by_path.get(path, _ROOT))

    def _repeating(self) -> AbstractContextManager[None]:
        if (phase := self._clock.phase) is None or phase == self._no_module:
            return nullcontext()
        return self._recomputing(phase // len(_PASSES))

    @contextmanager
    def _recomputing(self, row: int) -> Iterator[None]:
        self._enter(_phase(row, _RECOMPUTE), NOTHING)
        try:
            yield
        finally:
            self._leave()

    def _run_backward(
        self, run: Callable[..., Any], roots: Any, gradients: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.is_valid:
            return run(roots, gradients, *args, **kwargs)
        create_graph = args[1] if len(args) > 1 else kwargs.get("create_graph")
        with ExitStack() as hooks:
            self._clock.enter(self._no_module)
            try:
                self._watch(roots, hooks)
            except Exception:  # This runs inside the user's step.
                self._invalidate()
            self._clock.leave()
            self._backward_depth += 1
            try:
                counted = EVERYTHING if create_graph else GRADIENTS
                # Between the nodes lie these hooks' own time and the wait for other ranks.
                between = _phase(_ROOT, _BACKWARD) if compiles_backward() else self._no_module
                return self._during(between, counted, run, roots, gradients, *args, **kwargs)
            finally:
                self._backward_depth -= 1

    def _watch(self, roots: Any, hooks: ExitStack) -> None:
        nodes = nodes_under(roots)
        if not self._backward_depth:  # What a nested pass reads was recomputed, not kept.
            new = [node for node in nodes if node_number(node) not in self._inspected]
            self._inspected.update(node_number(node) for node in new)
            kept, by_row = Counter[Any](), Counter[int]()
            for node, storage in kept_storages(new, distinct_storages(self._not_activations)):
                by_row[self._owner(node)] += storage.nbytes()
                kept[node] += storage.nbytes()
            self._kept = self._kept | by_row if self._in_microbatches else self._kept + by_row
            if self.outline and not self.outline.nodes:
                places: dict[Any, int] = {}
                for place, node in enumerate(new):
                    sources = [places[source] for source, _ in node.next_functions if source in places]
                    module = self._rows[self._owner(node)][0]
                    self.outline.nodes.append(BackwardNode(node.name(), module, kept[node], sources))
                    places[node] = place
        if compiles_backward():  # It would compile the hooks into its graph.
            return
        begins, ends = never_compiled(self._node_begins), never_compiled(self._node_ends)
        for node in nodes:
            hooks.callback(node.register_prehook(functools.partial(begins, self._owner(node))).remove)
            hooks.callback(node.register_hook(functools.partial(ends, threading.get_ident())).remove)

    def _node_begins(self, row: int, gradients: Any) -> None:
        if self.is_valid and sys.getprofile() is None:  # An accelerator's backward has a thread of its own.
            sys.setprofile(self._hook)
        self._clock.enter(_phase(row, _BACKWARD))

    def _node_ends(self, caller: int, inputs: Any, outputs: Any) -> None:
        self._clock.leave()
        if threading.get_ident() != caller:
            self._unhook()


def _phase(row: int, kind: int) -> int:
    return row * len(_PASSES) + kind
