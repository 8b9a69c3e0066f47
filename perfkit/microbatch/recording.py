"""Records one micro-batch's run: what the tail reads, and enough to replay every other event."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perfkit._torch.tensors import base_of, no_torch_function
from perfkit.core.rng import TorchState
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.distributed.skeleton import take_apart
from perfkit.microbatch import draws, outside, sums
from perfkit.microbatch.draws import FirstLines, Head, StepStream
from perfkit.microbatch.events import ModelView, OpCall
from perfkit.microbatch.inputs import Inputs, Share, inputs_of
from perfkit.microbatch.labels import TAIL, EventId, Origins, Verdict
from perfkit.microbatch.rules import Kind, Label, NotExact, Rules, Sum, describe, site_of

Execute = Callable[[OpCall], Any]


class Entry(NamedTuple):
    """An event outside the tail, as one micro-batch ran it."""

    sources: list[Hashable]  # the values that it read
    inputs: Inputs
    outputs: list[tuple[torch.Size, torch.dtype, torch.device]]
    result: Any  # a note in place of its one tensor, or its pickled skeleton. Only the first record has it.


@dataclass
class Kept:
    """A tensor that the tail reads. With a `count`, it is one term of a sum, to be taken so many times."""

    tensor: Tensor
    label: Label
    count: int | None = None
    needs_gradient: bool = False


@dataclass
class RecordedRun:
    """What the whole batch's run needs of one micro-batch."""

    share: Share
    entries: dict[EventId, Entry] = field(default_factory=dict)
    kept: dict[Hashable, Kept] = field(default_factory=dict)

    def whole_batch_bytes(self) -> int:
        """Returns what all micro-batches' records and the run on them hold, if the others are like this."""
        inputs = distinct_storages(tensors_in([entry.inputs for entry in self.entries.values()]))
        rows = [kept for kept in self.kept.values() if isinstance(kept.label, int)]
        # Each is held in parts and joined, and some have a gradient too.
        own = sum(2 * storage.nbytes() for storage in inputs)
        return self.share.whole_size(own + sum((2 + k.needs_gradient) * k.tensor.nbytes for k in rows))

    def detach(self, needs_gradient: Callable[[Tensor], bool]) -> dict[Hashable, Tensor]:
        """Returns the kept tensors from which backward can start, and holds only their data from now on."""
        roots = {key: kept.tensor for key, kept in self.kept.items() if needs_gradient(kept.tensor)}
        for key, kept in self.kept.items():
            kept.tensor, kept.needs_gradient = kept.tensor.detach(), key in roots
        return roots


class Observer:
    """Sees each op of one run, and gives it the whole batch's random numbers and mixed inputs."""

    def __init__(
        self, model: ModelView, batch: Any, share: Share, random_state: TorchState, head: Head | None
    ) -> None:
        """`random_state` is torch's as the batch began."""
        self._model, self._share, self._head = model, share, head
        self._origins = Origins(model.names)
        self._stream = StepStream(model.randomness, random_state)
        self._first_lines = FirstLines(batch) if head is not None else None
        self.took_from_head = False

    def tracks(self, tensor: Tensor) -> bool:
        return not self._origins.is_input(tensor)

    def is_draw(self, call: OpCall) -> bool:
        """Whether the op is no event although it has an event's result as its operand."""
        return call.name in draws.LIKE and not draws.is_drawn_again_in_backward()

    def on_input_op(self, call: OpCall) -> Any:
        """Runs an op that is no event."""
        if call.name not in draws.RANDOM or draws.is_drawn_again_in_backward():
            result = call.run()
        else:
            with self._stream:
                is_sized = call.name in draws.SIZED
                result = (
                    draws.draw_share(call, self.whole_shape(call), self._share) if is_sized else call.run()
                )
        if self._first_lines is not None:
            self._first_lines.note(call.name, result)
        return result

    def on_event(self, call: OpCall, execute: Execute) -> Any:
        if self._first_lines is not None:
            first_lines, self._first_lines = self._first_lines, None
            self.end_first_lines(first_lines)
        for tensor in call.operands:
            if tensor.grad_fn is not None and self._origins.is_input(tensor):
                raise NotExact(
                    f"{call.name.removesuffix('()')} reads a result that a layer stored in an attribute or "
                    "passed to a hook, as a router does with its statistics"
                )
        return self.observe(call, execute)

    def end_first_lines(self, first_lines: FirstLines) -> None:
        assert self._head is not None
        self.took_from_head = first_lines.take_share(self._head, self._share)
        self._stream.state = self._head.random_state

    def whole_shape(self, call: OpCall) -> tuple[int, ...]:
        """Returns the shape that a draw has on the whole batch."""
        raise NotImplementedError

    def observe(self, call: OpCall, execute: Execute) -> Any:
        raise NotImplementedError


class Recorder(Observer):
    """Makes one micro-batch's `RecordedRun`. The tail runs too, so that the step goes on, but is not used."""

    def __init__(
        self,
        model: ModelView,
        rules: Rules,
        batch: Any,
        share: Share,
        random_state: TorchState,
        head: Head | None,
        state_tensors: Collection[int],
        reaches_the_end: bool,
    ) -> None:
        """`state_tensors` has the ids of those that outlive the step. A run cut short needs no entries."""
        self._makes_entries = reaches_the_end
        super().__init__(model, batch, share, random_state, head)
        self._rules, self._state_tensors = rules, state_tensors
        self.record = RecordedRun(share)
        self._in_the_tail: dict[int, Tensor] = {}  # bases of which the tail has a view, or has written one

    @property
    def has_unknown_events(self) -> bool:
        return self._origins.has_unknown_events

    def whole_shape(self, call: OpCall) -> tuple[int, ...]:
        shape = list(draws.drawn_shape(call))
        if (dim := self._rules.draw_dims.get(site_of(call), len(shape))) < len(shape):
            shape[dim] = self._share.whole_size(shape[dim])
        return tuple(shape)

    def observe(self, call: OpCall, execute: Execute) -> Any:
        verdict = self._origins.judge(call, self._rules)
        if verdict.rule is None:
            return self._in_tail(call, verdict, execute)
        assert verdict.event is not None
        self._check_aliases(call, verdict)
        sources = [origin.value for origin in verdict.origins if origin.label is not Kind.INPUT]
        inputs = inputs_of(call, self._origins.is_input) if self._makes_entries else {}
        if verdict.rule.sum is not None:
            self.record.entries[verdict.event] = Entry(sources, inputs, [], None)
            return self._as_term(call, verdict, execute)
        exchanges = outside.exchanges()
        result = execute(call)
        if outside.exchanges() > exchanges:
            raise NotExact(f"{describe(verdict.event[0])} has begun to run a collective", verdict.event[0])
        outputs = self._origins.outputs_of(call, result)
        if len(outputs) != len(verdict.rule.outputs):
            raise NotExact(f"{describe(verdict.event[0])} gives other results than it did", verdict.event[0])
        noted = (
            self._skeleton(call, result, outputs) if self._makes_entries and self._share.start == 0 else None
        )
        specs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in outputs]
        self.record.entries[verdict.event] = Entry(sources, inputs, specs, noted)
        self._origins.label_outputs(call, outputs, verdict)
        for tensor in outputs if self._rules.always_kept else ():
            if self._origins.of(tensor).value in self._rules.always_kept:
                self._keep(tensor, execute)
        return result

    def _check_aliases(self, call: OpCall, verdict: Verdict) -> None:
        """The tail works on copies, so a write is not seen on both sides."""
        assert verdict.event is not None
        if (written := call.written) is not None:
            base = _base(written)
            if id(base) in self._in_the_tail or id(base) in self._state_tensors:
                raise NotExact(f"{describe(verdict.event[0])} writes the step's state", verdict.event[0])

    def _as_term(self, call: OpCall, verdict: Verdict, execute: Execute) -> Tensor:
        assert verdict.rule is not None
        if verdict.rule.sum is Sum.MEAN_OF_TARGETS:
            term, count = execute(sums.as_total(call)), 1
            weight = sums.target_weight(call)
            shown = OpCall.of("div", torch.div, (term, weight + (weight == 0)))
        else:
            term = execute(call)
            count = 1 if verdict.rule.sum is Sum.TOTAL else sums.rows_in(call, verdict.labels)
            shown = OpCall.of("clone", torch.clone, (term,))  # The step may write to it.
        self.record.kept[verdict.event] = Kept(term, Kind.TAIL, count)
        self._origins.set(result := execute(shown), TAIL)
        return result

    def _in_tail(self, call: OpCall, verdict: Verdict, execute: Execute) -> Any:
        written, others = call.written, []
        for tensor, origin in zip(call.operands, verdict.origins, strict=True):
            if origin.value is None:
                continue
            if tensor is written and (origin.label is Kind.SHARED or base_of(tensor) is not None):
                raise NotExact(f"{call.name} writes what the whole batch gives into a weight or a view")
            others.append(_base(tensor))
            self._keep(tensor, execute)
        result = execute(call)
        for tensor in self._origins.outputs_of(call, result):
            self._in_the_tail.update((id(base), base) for base in others if base is _base(tensor))
        self._origins.label_tail(call, result)
        return result

    def _keep(self, tensor: Tensor, execute: Execute) -> None:
        origin = self._origins.of(tensor)
        if (key := self._origins.keep_key(origin)) not in self.record.kept:
            self.record.kept[key] = Kept(execute(OpCall.of("clone", torch.clone, (tensor,))), origin.label)

    def _skeleton(self, call: OpCall, result: Any, outputs: list[Tensor]) -> Any:
        def stand_in(item: Any) -> tuple[Any, ...] | None:
            if not isinstance(item, Tensor | nn.Module):
                return None
            if id(item) in self._model.names:
                return ("weight" if isinstance(item, Tensor) else "module"), self._model.names[id(item)]
            output = next((at for at, tensor in enumerate(outputs) if tensor is item), None)
            operand = next((at for at, tensor in enumerate(call.operands) if tensor is item), None)
            return None if output is None and operand is None else ("tensor", output, operand)

        if isinstance(result, torch.utils.hooks.RemovableHandle):
            return "handle", result
        return stand_in(result) if isinstance(result, Tensor) else take_apart(result, stand_in)

    def keep_escaped(self, holders: Any) -> None:
        """Keeps the events' results that outlive the step, such as those that it returns or stores."""
        for tensor in tensors_in(holders):
            origin = self._origins.of(tensor)
            if isinstance(origin.birth, tuple):
                self.record.kept["escaped", origin.birth] = Kept(tensor, origin.label)


def _base(tensor: Tensor) -> Tensor:
    with no_torch_function():
        return tensor if (base := base_of(tensor)) is None else base
