"""Runs a hook on all ranks as if each had every weight and gradient.

A rank gets a stand-in, with a shape and no data, for each tensor that it lacks. For an op on such tensors the
ranks meet, in a *round*:

- A read runs on the holder. A small result, such as a norm, goes to all. A large one stays where it is.
- A write waits until no rank has anything left to read, and then runs on the holder.
- Operands travel only if they lie on different ranks, or once the ranks have gone different ways, as when
  rank 0 alone logs.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfkit._torch.compiler import never_compiled
from perfkit._torch.dispatch import top_function_mode, without_top_function_mode
from perfkit._torch.tensors import no_torch_function
from perfkit.core.source_lines import refuse_call
from perfkit.distributed.skeleton import Spec, is_dense
from perfkit.errors import PerfkitError
from perfkit.microbatch.draws import RANDOM
from perfkit.microbatch.events import KIND_QUERIES, SHAPE_QUERIES, OpCall, name_of
from perfkit.pipeline.runtime import tensor_ops
from perfkit.pipeline.runtime.remote_parameter import READS_NO_VALUES
from perfkit.pipeline.runtime.weights import Ranks, StageWeight, StageWeights

Key = Hashable  # ("weight", name), ("grad", name), or ("result", round, index)
_SMALL = 16  # elements
_LOCAL = SHAPE_QUERIES | KIND_QUERIES | {"requires_grad", "requires_grad_", "grad_fn", "is_leaf", "nbytes"}
_NEEDS_MEMORY = frozenset({"untyped_storage", "storage", "data_ptr", "__reduce_ex__", "__dlpack__"})
_KEPT = frozenset({"clone", "__deepcopy__"})  # Their results usually outlive the hook, so all ranks get them.
_BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_READ, _WRITE, _GRADIENTS, _BUFFERS, _WAIT, _END = range(6)


class _Value(NamedTuple):
    holders: Ranks
    spec: Spec
    tensor: Tensor | None  # on a holder


class _Turn(NamedTuple):
    """What one rank brings to a round."""

    kind: int
    op: Hashable
    wanted: Sequence[Key]  # the operands that it lacks
    answers: dict[int, Any] | None  # of the reads that it ran for all, or None if operands must travel
    alive: list[Key]  # the results for which it still has stand-ins
    writes: int


class JointRun(TorchFunctionMode):
    """One run of a hook on one rank. Use it through `jointly`."""

    def __init__(self, weights: StageWeights, hook: str) -> None:
        super().__init__()
        self._weights, self._group, self._hook = weights, weights.group, hook
        self._everyone = tuple(range(weights.group.size))
        self._reset()

    def _reset(self) -> None:
        self._values: dict[Key, _Value] = {}
        self._keys: dict[int, tuple[Key, weakref.ref[Tensor]]] = {}  # by id
        self._stand_ins: dict[Key, list[weakref.ref[Tensor]]] = {}
        self._results: set[Key] = set()
        self._gradients: dict[str, Tensor | None] | None = None
        self._rounds = self._writes = 0
        self._is_apart = self._is_writing = self._has_cut_a_graph = False

    # Which tensors some ranks lack.

    def _key_of(self, tensor: Tensor) -> Key | None:
        if (weight := self._weights.by_id.get(id(tensor))) is not None:
            if len(weight.holders) == self._group.size:
                return None
            if (key := ("weight", weight.name)) not in self._values:
                own = tensor if self._group.rank in weight.holders else None
                self._values[key] = _Value(weight.holders, weight.spec, own)
            return key
        known, reference = self._keys.get(id(tensor), (None, None))
        return known if reference is not None and reference() is tensor and known in self._values else None

    def _handle(self, key: Key, own: Tensor | None) -> Tensor:
        """Returns what the hook gets for a value: the holder's `own` tensor, or else a new stand-in."""
        if own is None:
            spec = self._values[key].spec
            unset = math.nan if spec.dtype.is_floating_point else 0
            own = torch.full((), unset, dtype=spec.dtype, device=spec.home(self._group.device))
            own = own.expand(spec.shape).detach()
            self._stand_ins.setdefault(key, []).append(weakref.ref(own))
        self._keys[id(own)] = key, weakref.ref(own)
        return own

    def _holders(self, *tensors: Tensor) -> Ranks:
        """Returns the ranks that have them all."""
        each = [self._values[key].holders for key in map(self._key_of, tensors) if key is not None]
        return tuple(rank for rank in self._everyone if all(rank in holders for holders in each))

    def _lacking(self, call: OpCall) -> dict[int, Key]:
        return {id(t): self._key_of(t) for t in call.operands if self._group.rank not in self._holders(t)}

    def _alive(self, key: Key) -> list[Tensor]:
        return [tensor for reference in self._stand_ins.get(key, ()) if (tensor := reference()) is not None]

    # Rounds.

    def _round(
        self,
        kind: int,
        op: Hashable = None,
        wanted: Sequence[Key] = (),
        answers: dict[int, Any] | None = None,
    ) -> tuple[list[_Turn], dict[Key, Tensor]]:
        """Returns every rank's turn, and the wanted tensors unless the turns' answers make them needless."""
        alive = [key for key in self._results if self._alive(key)]
        turns = self._group.all_gather_object(_Turn(kind, op, wanted, answers, alive, self._writes))
        self._rounds, self._is_writing = self._rounds + 1, False
        self._is_apart |= any((turn.kind, turn.op) != (kind, op) for turn in turns)
        if any(turn.writes != self._writes for turn in turns):
            raise self._unlike()
        if not self._is_apart:
            for key in self._results.difference(*(turn.alive for turn in turns)):
                self._results.remove(key)
                del self._values[key]
        if any(turn.kind == _GRADIENTS for turn in turns):
            self._list_gradients()
        if any(turn.kind == _BUFFERS for turn in turns):
            self._weights.agree_on_buffers()
        copies = {}
        for rank, turn in enumerate(turns if self._is_apart or answers is None else ()):
            for key in turn.wanted:
                holders, _, tensor = self._values.get(key) or self._weight_value(key)
                if self._group.rank == holders[0] and tensor is not None:
                    self._group.send(tensor.detach(), rank)
                elif self._group.rank == rank:
                    copies[key] = self._group.receive(holders[0])
        return turns, copies

    def _weight_value(self, key: Any) -> _Value:
        """For a weight that only another rank has come to."""
        self._key_of(next(weight.parameter for weight in self._weights if weight.name == key[1]))
        return self._values[key]

    def _wait(self, kind: int, op: Hashable = None) -> None:
        """Serves the ranks that still read, until all have come as far as this one."""
        while True:
            turns, _ = self._round(kind, op)
            if all((turn.kind, turn.op) == (kind, op) for turn in turns):
                return
            if all(turn.kind in (_WRITE, _WAIT, _END) for turn in turns):
                if kind == _WAIT:
                    return
                if all(turn.kind != _WAIT for turn in turns):
                    raise self._unlike()

    def _unlike(self) -> PerfkitError:
        return refuse_call(
            f"{self._hook} changes weights or gradients on one rank otherwise than on another. Under "
            "PipelineStrategy each rank holds a part of them, so all ranks must make the same changes. Let "
            "only what comes before or after those changes depend on the rank."
        )

    def before_collective(self) -> None:
        """Serves the ranks that could not otherwise reach a collective of the hook's own."""
        with no_torch_function():
            self._wait(_WAIT)

    def need_buffers(self) -> None:
        """Gives every rank the buffers of the rank that writes them. One rank may call it alone."""
        if not self._weights.buffers_agree:
            with no_torch_function():
                self._round(_BUFFERS)

    def finish(self) -> None:
        """Waits for all ranks, and gives data to the stand-ins that the hook has kept."""
        with no_torch_function():
            self._gradients = self._gradients and {}
            if kept := [key for key in self._stand_ins if self._alive(key)]:
                self._fill(kept)
            self._wait(_END)
        self._reset()

    def _fill(self, keys: list[Key]) -> None:
        for key, copy in self._round(_READ, ("fill", self._group.rank), keys)[1].items():
            for stand_in in self._alive(key):
                stand_in.data = copy

    # Gradients.

    def _list_gradients(self) -> None:
        rank, self._gradients = self._group.rank, {}
        partial = [weight for weight in self._weights if len(weight.holders) < self._group.size]
        own = {w.name: w.parameter.grad for w in partial if rank in w.holders}
        # A sparse gradient goes to all ranks as it is.
        notes = {name: Spec.of(g) if g is not None and is_dense(g) else g for name, g in own.items()}
        gathered = self._group.all_gather_object(notes)
        for weight in partial:
            key, note = ("grad", weight.name), gathered[weight.holders[0]][weight.name]
            if isinstance(note, Spec):
                self._values[key] = _Value(weight.holders, note, own.get(weight.name))
                self._gradients[weight.name] = self._handle(key, own.get(weight.name))
            else:
                self._gradients[weight.name] = own.get(weight.name, note)

    def _on_gradient(self, weight: StageWeight, call: OpCall) -> Any:
        if self._gradients is None:
            self._round(_GRADIENTS)
        assert self._gradients is not None
        if call.name == "grad":
            return self._gradients[weight.name] if weight.name in self._gradients else call.run()
        value = call.args[1]
        self._wait(_WRITE, ("grad=", weight.name))
        if value is not None and not set(weight.holders) <= set(self._holders(value)):
            value = self._on_all(value)
        if self._group.rank in weight.holders:
            weight.parameter.grad = value
        if weight.name in self._gradients:
            self._gradients[weight.name] = value
        return None

    # Ops.

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OpCall.of(name := name_of(func), func, args, kwargs)
        if name in _LOCAL or self._weights.is_lending or self._weights.is_in_step:
            return call.run()
        if func in _BACKWARD and self._has_cut_a_graph:
            raise refuse_call(
                f"{self._hook} runs backward through weights that other ranks of the pipeline hold. Add "
                "that term to the loss in training_step."
            )
        if name in ("grad", "grad=") and (weight := self._weights.by_id.get(id(args[0]))):
            return self._on_gradient(weight, call)
        if not any(map(self._key_of, call.operands)):
            return call.run()
        first = call.operands[0]
        if name in READS_NO_VALUES and isinstance(first, nn.Parameter):
            return call.run()
        if name in tensor_ops.ALIASES:
            return self._handle(self._key_of(first), None if self._lacking(call) else call.run())
        if name in _NEEDS_MEMORY:
            if self._lacking(call):
                self._fill([self._key_of(first)])
            return call.run()
        if name.endswith("_like") or name.startswith("new_"):
            specs = {at: self._values[key].spec for at, key in self._lacking(call).items()}
            shells = {at: spec.empty(spec.home(self._group.device)) for at, spec in specs.items()}
            return tensor_ops.with_operands(call, shells).run()
        calls = tensor_ops.single_calls(call)
        op = name, tuple(map(self._key_of, call.operands))
        if name in RANDOM or (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            self._wait(_WRITE, op)  # All ranks must run it.
            return tensor_ops.with_operands(call, {id(t): self._on_all(t) for t in call.operands}).run()
        if tensor_ops.target_of(call) is not None:
            self._write(op, calls)
            return args[0] if tensor_ops.is_foreach(call) else tensor_ops.result_of_write(call)
        results = self._read(op, calls)
        return tuple(results) if tensor_ops.is_foreach(call) else results[0]

    def _on_all(self, tensor: Tensor) -> Tensor:
        """Collective. Returns the tensor itself on its holders, and a copy on the other ranks."""
        holders = self._holders(tensor)
        if holders == self._everyone:
            return tensor
        copy = self._group.broadcast(tensor.detach() if self._group.rank == holders[0] else None, holders[0])
        return tensor if self._group.rank in holders else copy

    def _write(self, op: Hashable, calls: list[OpCall]) -> None:
        targets: list[Any] = [tensor_ops.target_of(call) for call in calls]
        holders = [self._holders(target) for target in targets]
        is_local = [own == self._holders(*call.operands) for own, call in zip(holders, calls, strict=True)]
        keys: list[Any] = [self._key_of(target) for target in targets]
        if all(key is None for key in keys) and not self._are_alike(op):
            for call in calls:  # To a tensor of this rank's own, such as a running total.
                self._with_copies(call)
            return
        # An average of weights makes thousands of these in a row, and only the first needs a round.
        is_routine = all(is_local) and not self._is_apart and all(key and key[0] == "weight" for key in keys)
        if any(keys) and not (is_routine and self._is_writing):
            self._wait(_WRITE, op)
        self._writes, self._is_writing = self._writes + any(keys), True
        for call, target, own, local in zip(calls, targets, holders, is_local, strict=True):
            sources = {} if local else {id(t): self._on_all(t) for t in call.operands if t is not target}
            if self._group.rank in own:
                tensor_ops.with_operands(call, sources).run()

    def _are_alike(self, op: Hashable) -> bool:
        """Whether all ranks are at this op."""
        if not self._is_apart:
            self._round(_READ, op)
        return not self._is_apart

    def _with_copies(self, call: OpCall, op: Hashable = None) -> Any:
        lacking, copies = self._lacking(call), dict[Key, Tensor]()
        if lacking or not self._is_apart:
            _, copies = self._round(_READ, op, list(dict.fromkeys(lacking.values())))
        return tensor_ops.with_operands(call, {at: copies[key] for at, key in lacking.items()}).run()

    def _read(self, op: Hashable, calls: list[OpCall]) -> list[Any]:
        rank, holders = self._group.rank, [self._holders(*call.operands) for call in calls]

        def one(call: OpCall, result: Any) -> Any:
            return result[0] if tensor_ops.is_foreach(call) else result

        if torch.is_grad_enabled():
            self._has_cut_a_graph |= any(t.requires_grad for call in calls for t in call.operands)
        if self._is_apart or not all(holders):
            return [one(call, self._with_copies(call, op)) for call in calls]
        own = {at: one(call, call.run()) for at, call in enumerate(calls) if rank in holders[at]}
        answers = {
            at: _answer(calls[at], result)
            for at, result in own.items()
            if rank == holders[at][0] and holders[at] != self._everyone
        }
        turns, _ = self._round(_READ, op, (), answers)
        if self._is_apart:
            return [own[at] if at in own else one(c, self._with_copies(c)) for at, c in enumerate(calls)]
        results = []
        for at, call in enumerate(calls):
            kind, content = (turns[holders[at][0]].answers or {}).get(at, ("value", None))
            if kind == "stays":
                self._results.add(key := ("result", self._rounds, at))
                self._values[key] = _Value(holders[at], content, own.get(at))
                results.append(self._handle(key, own.get(at)))
            else:
                results.append(call.operands[content] if kind == "operand" else own.get(at, content))
        return results


def _answer(call: OpCall, result: Any) -> tuple[str, Any]:
    """Returns what a holder tells the other ranks of an op's result."""
    for at, operand in enumerate(call.operands):
        if result is operand:  # as from `.float()`
            return "operand", at
    if not is_dense(result):
        return "value", result
    if result.numel() > _SMALL and call.name not in _KEPT:
        return "stays", Spec.of(result)
    return "value", result.detach()


@contextmanager
def jointly(weights: StageWeights, hook: str) -> Iterator[None]:
    """Collective. Within it, code may read and write every rank's weights and gradients."""
    if weights.joint_run is not None or weights.is_lending or weights.group.size == 1:
        yield
        return
    weights.joint_run = joint_run = JointRun(weights, hook)
    try:
        with weights.shapes_shown(), joint_run:
            yield
    finally:
        weights.joint_run = None
    joint_run.finish()


@contextmanager
def separately(weights: StageWeights) -> Iterator[None]:
    """Collective. Surrounds work that a hook starts and that each rank does on its own part."""
    if (joint_run := weights.joint_run) is None:
        yield
        return
    weights.joint_run, weights.shows_shapes = None, False
    try:
        joint_run.finish()
        with without_top_function_mode() if top_function_mode() is joint_run else nullcontext():
            yield
    finally:
        weights.joint_run, weights.shows_shapes = joint_run, True
