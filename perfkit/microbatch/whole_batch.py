"""Runs the step on the whole batch, from its micro-batches' records.

The tail runs for real, so the loss, the logs and the state are the whole batch's. Every other event is
replayed, after a check that each micro-batch gave it its share of the same arguments.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.tensors import is_held, tree_map_only
from perfkit.core.storages import leaves_under
from perfkit.distributed.skeleton import put_together
from perfkit.microbatch import draws, sums
from perfkit.microbatch.draws import FirstLines, Head
from perfkit.microbatch.events import EventMode, ModelView, OpCall, PlaceholderTensor
from perfkit.microbatch.inputs import InputChecker, inputs_of
from perfkit.microbatch.labels import TAIL, Origin, Origins, Verdict
from perfkit.microbatch.recording import Entry, Kept, RecordedRun
from perfkit.microbatch.rules import Kind, Label, NotExact, NotKept, NotLinear, Rules, Sum, describe, is_close

Gradients = dict[Hashable, Tensor]  # of the loss, by the key of the kept tensor


class _ReachedAnEvent(BaseException):
    """Unwinds the user's step, past its `except Exception`."""


class HeadRun(EventMode):
    """Runs the step on the whole batch as far as its first event."""

    def run(self, step: Callable[[], Any], batch: Any) -> Head | None:
        self._first_lines, self._head = FirstLines(batch), None
        try:
            with self.active():
                step()
        except _ReachedAnEvent:
            pass
        return self._head

    def on_call(self, call: OpCall) -> Any:
        if call.is_unit or any(id(tensor) in self.model.names for tensor in call.operands):
            self._head = Head(self._first_lines.held(), self.model.randomness.of_torch())  # type: ignore[assignment]
            raise _ReachedAnEvent
        self._first_lines.note(call.name, result := call.run())
        return result


class WholeBatchRun(EventMode):
    """With the first record alone it gives an estimate, whose gradients are right if the loss is linear."""

    def __init__(self, model: ModelView, rules: Rules, records: Sequence[RecordedRun]) -> None:
        super().__init__(model, rules.sees_functions)
        self._rules, self._records = rules, records
        self._is_estimate = records[-1].share.stop < records[-1].share.total
        self._origins, self._checker = Origins(model.names), InputChecker([r.share for r in records])
        self._leaves: dict[Hashable, Tensor] = {}
        self._written: dict[int, tuple[Tensor, Tensor]] = {}  # placeholders that the tail wrote, and data
        self._placeholders: list[weakref.ref[Tensor]] = []

    def run(self, step: Callable[[], Any]) -> Any:
        with self.active():
            output = step()
        output = self._with_data(output)
        self._written.clear()
        return output

    def check_nothing_escaped(self) -> None:
        """Raises if the step has stored a placeholder where no record saw it."""
        for _ in range(2):
            if (held := next((ref() for ref in self._placeholders if is_held(ref)), None)) is None:
                return
            maker, held = held.maker, None  # type: ignore[attr-defined]
            gc.collect()
        raise NotExact(f"the step stores a result of {maker.removesuffix('()')} outside the model")

    def on_call(self, call: OpCall) -> Any:
        if not call.is_unit and all(map(self._origins.is_input, call.operands)):
            return call.run()
        if call.name in draws.LIKE and not draws.is_drawn_again_in_backward():
            return draws.draw(call, draws.drawn_shape(call))
        verdict = self._origins.judge(call, self._rules)
        if verdict.rule is None:
            return self._in_tail(call, verdict)
        entries = self._checked_entries(call, verdict)
        return self._total(call, verdict) if verdict.rule.sum else self._replay(call, verdict, entries)

    # Events outside the tail.

    def _checked_entries(self, call: OpCall, verdict: Verdict) -> list[Entry]:
        assert verdict.event is not None and verdict.rule is not None
        key, rule = verdict.event[0], verdict.rule
        entries = [entry for record in self._records if (entry := record.entries.get(verdict.event))]
        sources = [origin.value for origin in verdict.origins if origin.label is not Kind.INPUT]
        if len(entries) < len(self._records) or any(entry.sources != sources for entry in entries):
            raise NotExact(f"a micro-batch takes another path than the whole batch, at {describe(key)}", key)
        whole = inputs_of(call, self._origins.is_input)
        found = self._checker.compare(whole, [e.inputs for e in entries], call.is_unit, rule.sized).values()
        reads_rows = "rows" in found or any(isinstance(label, int) for label in verdict.labels)
        gives_rows = rule.sum is not None or any(isinstance(label, int) for label in rule.outputs)
        if "different" in found or (gives_rows and not (reads_rows or rule.sized or "unknown" in found)):
            raise NotExact(f"an argument of {describe(key)} depends on the whole batch", key)
        if "rows" in found and rule.outputs and not gives_rows and not rule.gets_the_batch:
            raise NotExact(f"{describe(key)} has begun to read the batch", key)
        return entries

    def _replay(self, call: OpCall, verdict: Verdict, entries: list[Entry]) -> Any:
        assert verdict.rule is not None
        first, labels = entries[0], verdict.rule.outputs
        made: dict[int, Tensor] = {}
        if call.written is not None:
            made = dict(enumerate(self._origins.outputs_of(call, None)))

        def original(note: tuple[Any, ...]) -> Any:
            if note[0] != "tensor":
                holders = {"weight": self.model.weights, "module": self.model.modules}
                return note[1] if note[0] == "handle" else holders[note[0]][note[1]]
            _, at, operand = note
            if operand is not None:
                return (
                    made.setdefault(at, call.operands[operand]) if at is not None else call.operands[operand]
                )
            if at not in made:
                made[at] = self._output(
                    call, (verdict.event, at), labels[at], [e.outputs[at] for e in entries]
                )
            return made[at]

        noted = first.result
        result = original(noted) if isinstance(noted, tuple) else put_together(noted, original)
        self._origins.label_outputs(call, [made[at] for at in range(len(labels))], verdict)
        return result

    def _output(self, call: OpCall, birth: Hashable, label: Label, specs: list[Any]) -> Tensor:
        shape, dtype, device = specs[0]
        if isinstance(label, int):
            size = sum(spec[0][label] for spec in specs)
            shape = (
                *shape[:label],
                self._estimated(call, size) if self._is_estimate else size,
                *shape[label + 1 :],
            )
        if ("escaped", birth) in self._records[0].kept:
            return self._joined(("escaped", birth), shape).clone()
        placeholder = PlaceholderTensor.of(call.name, shape, dtype, device)
        self._placeholders.append(weakref.ref(placeholder))
        return placeholder

    def _estimated(self, call: OpCall, size: int) -> int:
        """Returns the whole batch's size, from the first micro-batch's. A mask selects as many as it has."""
        mask = call.operands[-1] if call.name in ("__getitem__", "masked_select") else None
        if mask is not None and mask.dtype is torch.bool and self._origins.is_input(mask):
            rest = 1 if call.name == "__getitem__" else call.operands[0].numel() // max(mask.numel(), 1)
            if mask.shape[:1] == call.operands[0].shape[:1] and not isinstance(call.args[-1], tuple):
                return int(mask.sum()) * rest
        share = self._records[0].share
        for tensor in call.operands:  # After such a selection, sizes no longer follow the samples.
            origin = self._origins.of(tensor)
            if isinstance(origin.label, int) and isinstance(origin.value, tuple):
                event, at = origin.value
                own = self._records[0].entries[event].outputs[at][0][origin.label]
                if own or not size:
                    return size * tensor.size(origin.label) // own if own else tensor.size(origin.label)
        return share.whole_size(size)

    def _total(self, call: OpCall, verdict: Verdict) -> Tensor:
        assert verdict.rule is not None
        terms = self._kept(verdict.event)
        total = sums.add_up([term.tensor for term in terms], [term.count or 0 for term in terms])
        if self._is_estimate:
            total = (total * self._records[0].share.total / self._records[0].share.stop).to(total.dtype)
        total = self._leaf(verdict.event, total, terms)
        if verdict.rule.sum is Sum.MEAN_OF_ROWS:
            total = total / sums.rows_in(call, verdict.labels)
        elif verdict.rule.sum is Sum.MEAN_OF_TARGETS:
            total = total / sums.target_weight(call)
        self._origins.set(result := total.to(terms[0].tensor.dtype, copy=True), TAIL)
        return result

    # The tail.

    def _in_tail(self, call: OpCall, verdict: Verdict) -> Any:
        data = {}
        for tensor, origin in zip(call.operands, verdict.origins, strict=True):
            if origin.value is not None:
                data[id(tensor)] = self._joined(self._kept_as(origin), tensor.shape)
                if tensor is call.written:
                    data[id(tensor)] = data[id(tensor)].clone()
                    self._written[id(tensor)] = tensor, data[id(tensor)]
            elif id(tensor) in self._written:
                data[id(tensor)] = self._written[id(tensor)][1]
        args, kwargs = call.args, call.kwargs
        if data:
            args, kwargs = tree_map_only(Tensor, lambda tensor: data.get(id(tensor), tensor), (args, kwargs))
        self.in_event = True
        try:
            result = call.func(*args, **kwargs)
        finally:
            self.in_event = False
        handed_back = next((t for t in call.operands if data.get(id(t), t) is result), result)
        self._origins.label_tail(call, handed_back)
        return handed_back

    def _with_data(self, output: Any) -> Any:
        if not self._written:
            return output
        return tree_map_only(Tensor, lambda t: self._written.get(id(t), (t, t))[1], output)

    def _kept_as(self, origin: Origin) -> Hashable:
        for key in (self._origins.keep_key(origin), self._origins.keep_key(origin, with_gradient=True)):
            if all(key in record.kept for record in self._records):
                return key
        error = NotKept("a micro-batch takes another path than the whole batch, in the loss or the logs")
        error.value = origin.value
        raise error

    def _kept(self, key: Hashable) -> list[Kept]:
        kept = [record.kept[key] for record in self._records if key in record.kept]
        if len(kept) < len(self._records):
            raise NotExact("a micro-batch takes another path than the whole batch, in the loss or the logs")
        return kept

    def _joined(self, key: Hashable, shape: Sequence[int]) -> Tensor:
        if key not in self._leaves:
            kept = self._kept(key)
            whole, dim = kept[0].tensor.detach(), kept[0].label
            if isinstance(dim, int) and self._is_estimate:  # Any rows will do.
                rows = torch.arange(shape[dim], device=whole.device) % max(whole.size(dim), 1)
                whole = whole.index_select(dim, rows) if whole.size(dim) else whole.new_zeros(shape)
            elif isinstance(dim, int):
                whole = torch.cat([part.tensor for part in kept], dim)
            self._leaf(key, whole, kept)
        return self._leaves[key]

    def _leaf(self, key: Hashable, tensor: Tensor, kept: list[Kept]) -> Tensor:
        self._leaves[key] = tensor.requires_grad_(any(part.needs_gradient for part in kept))
        return tensor

    # Backward.

    def gradients(self, loss: Tensor | None, scale: float | Tensor) -> Gradients:
        """Returns those of `loss * scale`. An estimate raises `NotLinear` if its own could be wrong."""
        if loss is None or not loss.requires_grad:
            return {}
        reached = set(map(id, leaves_under([loss])))
        leaves = {key: leaf for key, leaf in self._leaves.items() if id(leaf) in reached}
        if len(leaves) < len(reached):
            raise NotExact("the loss needs the gradient of a tensor that is no weight of the model")
        if self._is_estimate and any(isinstance(self._records[0].kept[key].label, int) for key in leaves):
            raise NotLinear
        seed = torch.ones_like(loss) * scale
        with torch.autocast(self.model.device.type, enabled=False):
            found = torch.autograd.grad(
                loss, list(leaves.values()), seed, create_graph=self._is_estimate, allow_unused=True
            )
        if any(gradient is not None and gradient.requires_grad for gradient in found):
            raise NotLinear
        return {key: gradient for key, gradient in zip(leaves, found, strict=True) if gradient is not None}


def check_estimate(estimated: Gradients, true: Gradients) -> None:
    if estimated.keys() != true.keys() or not all(is_close(estimated[key], true[key]) for key in true):
        raise NotLinear


def share_of(gradients: Gradients, records: Sequence[RecordedRun]) -> Gradients:
    """Returns the gradients from which backward starts in the last of these micro-batches."""
    *earlier, record = records
    own = {}
    for key, gradient in gradients.items():
        if (kept := record.kept.get(key)) is None or not kept.needs_gradient:
            continue
        if kept.count:
            own[key] = (gradient * kept.count).to(kept.tensor.dtype)
        elif isinstance(dim := kept.label, int):
            offset = sum(other.kept[key].tensor.size(dim) for other in earlier)
            own[key] = gradient.narrow(dim, offset, kept.tensor.size(dim))
        elif kept.label is Kind.SHARED and not earlier:  # A term with no samples in it counts once.
            own[key] = gradient
    return own
