"""Learns where samples meet, by comparing a step on two micro-batches with the same step on their union.

An event is outside the tail if its results on the union are the parts' results side by side, its gradients
are the parts' sum, and none of its ATen ops reduces over the samples. The last test holds whatever the data
are, as when a layer starts from zero.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perfkit._torch.tensors import base_of
from perfkit.core.rng import TorchState
from perfkit.core.storages import leaves_under
from perfkit.core.trees import tensors_in
from perfkit.microbatch import draws, outside, sums
from perfkit.microbatch.digests import Digest
from perfkit.microbatch.draws import Head
from perfkit.microbatch.events import ModelView, OpCall
from perfkit.microbatch.inputs import InputChecker, Inputs, Share, differing_dim, inputs_of
from perfkit.microbatch.labels import Origin
from perfkit.microbatch.op_watch import FIRST_ROWS, OpWatch, meeting_op
from perfkit.microbatch.recording import Execute, Observer
from perfkit.microbatch.rules import (
    SHAPE_OPS,
    Key,
    Kind,
    Label,
    NotExact,
    Rule,
    Rules,
    Sum,
    describe,
    dims_named,
    key_of,
    site_of,
)
from perfkit.microbatch.state import ModuleState

_HALF_TOLERANCE = 1e-1
_REDUCED_TOLERANCE = {"tf32": 1e-2, "bf16": _HALF_TOLERANCE}  # where float32 kernels round their operands
# They read no value of an operand with samples in it.
_READS_NO_VALUES = frozenset(
    {"requires_grad", "is_leaf", "is_contiguous", "stride", "register_hook", "retain_grad", "grad", "type"}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "type_as", "to", "is_inference"}
)


class SamplesMeetInUnit(NotExact):
    """Samples meet inside the unit that `key` names."""

    units_after = 0  # how many calls of units follow


@dataclass
class _Event:
    site: Key
    dims: tuple[int, ...]
    call: OpCall  # with tensors that have only a shape
    sources: list[Any]  # for each operand: a label, or the event that made it and which output it is
    inputs: Inputs
    watch: OpWatch
    outputs: list[Digest] = field(default_factory=list)
    gradients: np.ndarray | None = None
    writes_state: bool = False
    exchanges: bool = False  # with another process
    hooked: list[Digest] | None = None  # what a hook that it registers makes of a gradient


class Trace(Observer):
    """Notes each event of one dry run. The first run is on the union, and the others follow it."""

    def __init__(
        self,
        model: ModelView,
        batch: Any,
        share: Share,
        random_state: TorchState,
        head: Head | None,
        union: Trace | None,
        state_tensors: set[int],
    ) -> None:
        super().__init__(model, batch, share, random_state, head)
        self.share, self._union, self._state_tensors = share, union, state_tensors
        self.events: dict[tuple[Key, int], _Event] = {}
        self.draws: dict[tuple[Key, int], tuple[int, ...]] = {}
        self._seen: Counter[Key] = Counter()

    def _next(self, site: Key) -> tuple[Key, int]:
        self._seen[site] += 1
        return site, self._seen[site]

    def whole_shape(self, call: OpCall) -> tuple[int, ...]:
        place = self._next(site_of(call))
        own = self.draws[place] = draws.drawn_shape(call)
        return own if self._union is None else self._union.draws.get(place, own)

    def observe(self, call: OpCall, execute: Execute) -> Any:
        origins, site, watch = self._origins, site_of(call), OpWatch()
        sources = [o.value if isinstance(o.value, tuple) else o.label for o in map(origins.of, call.operands)]
        event = _Event(
            site, dims_named(call), _shapes_only(call), sources, inputs_of(call, origins.is_input), watch
        )
        if (written := call.written) is not None:
            event.writes_state = not self._state_tensors.isdisjoint(map(id, (written, base_of(written))))

        def watched(*args: Any, **kwargs: Any) -> Any:
            with watch:
                result = call.func(*args, **kwargs)
            if call.name == "register_hook" and id(call.operands[0]) not in self._model.names:
                event.hooked, event.writes_state = self._try_hook(watch, *args, **kwargs)
            if call.is_unit or call.name.endswith(".apply"):
                event.gradients = _gradient_digest(tensors_in(result), self._model)
            return result

        exchanges = outside.exchanges()
        result = execute(call._replace(func=watched))
        event.exchanges = outside.exchanges() > exchanges
        place = self._next(site)
        for at, tensor in enumerate(origins.outputs_of(call, result)):
            event.outputs.append(Digest.of(tensor))
            origins.set(tensor, Origin(Kind.TAIL, (place, at)))
        self.events[place] = event
        return result

    def _try_hook(self, watch: OpWatch, tensor: Tensor, hook: Any) -> tuple[list[Digest], bool]:
        """Returns what it gives for a made-up gradient, and whether it writes into a module."""
        state = ModuleState(self._model.modules, (), restorable=False)
        with watch, torch.enable_grad():
            result = hook(_made_up_gradient(tensor).requires_grad_())
        return [Digest.of(each.detach()) for each in tensors_in(result)], bool(state.written_values())


def _made_up_gradient(tensor: Tensor) -> Tensor:
    """Each sample's follows from its own values."""
    return tensor.detach().nan_to_num(0.0, 0.0, 0.0).tanh_().add_(0.5)


def _shapes_only(call: OpCall) -> OpCall:
    def shell(item: Any) -> Any:
        return torch.empty(item.shape, dtype=item.dtype, device="meta") if isinstance(item, Tensor) else item

    kwargs = {name: item for name, item in call.kwargs.items() if isinstance(item, str | bool)}
    args = (
        () if call.is_unit else tuple(shell(item) for item in call.args if not isinstance(item, list | tuple))
    )
    return OpCall(call.name, _shapes_only, args, kwargs, [shell(tensor) for tensor in call.operands])


def _gradient_digest(outputs: list[Tensor], model: ModelView) -> np.ndarray | None:
    """Returns figures that add up over samples unless backward injects a gradient, or couples them."""
    outputs = [tensor for tensor in outputs if tensor.grad_fn is not None and tensor.is_floating_point()]
    leaves = leaves_under(outputs)
    if not leaves:
        return None
    leaves.sort(key=lambda leaf: model.names.get(id(leaf), ""))
    seeds = list(map(_made_up_gradient, outputs))
    try:
        with torch.autocast(model.device.type, enabled=False):
            gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    except RuntimeError:  # A reentrant checkpoint allows only `backward`.
        return None
    figures = np.zeros((2, 1))
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None and id(leaf) in model.names:
            figures += Digest.of(gradient).whole
        elif gradient is not None:
            figures += [[gradient.sum().item()], [gradient.norm().item()]]
    return figures


class RunComparison:
    """Derives rules from the traces of a union and of its parts."""

    def __init__(self, union: Trace, parts: Sequence[Trace], tolerance: float) -> None:
        self._union, self._parts, self._tolerance = union, parts, tolerance
        self._checker = InputChecker([part.share for part in parts])
        self._labels: dict[Hashable, Label] = {}

    def teach(self, rules: Rules) -> None:
        """Adds what the traces show, or raises `NotExact` if samples meet inside the model."""
        occurrences: Counter[Key] = Counter()
        met: dict[Hashable, str] = {}  # where samples first met, for each result in the tail
        for place, event in self._union.events.items():
            labels = [
                self._labels[source] if isinstance(source, tuple) else source for source in event.sources
            ]
            key, name = key_of(event.site, labels, event.dims), event.call.name.removesuffix("()")
            rules.sees_functions |= name.endswith(".apply")
            cause = next((met[source] for source in event.sources if source in met), None)
            parts = [part.events.get(place) for part in self._parts]
            if (
                cause is None
                and event.hooked is not None
                and not self._hook_is_row_wise(event, parts, labels)
            ):
                raise NotExact("a tensor's hook needs the whole batch's gradient, or writes the step's state")
            rule: Rule | str = cause or self._rule(event, parts, labels)
            if cause is None:
                rules.learn(key, occurrences[key], rule if isinstance(rule, Rule) else None)
                occurrences[key] += 1
            if isinstance(rule, str) and event.call.is_unit:
                if cause is None:
                    error = SamplesMeetInUnit(f"{name} {rule}", key)
                    later = list(self._union.events.values())[list(self._union.events).index(place) + 1 :]
                    error.units_after = sum(other.call.is_unit for other in later)
                    raise error
                raise NotExact(f"{cause} depends on the whole batch, and {name} reads its result")
            for at in range(len(event.outputs)):
                is_tail = isinstance(rule, str) or rule.sum is not None
                self._labels[place, at] = Kind.TAIL if is_tail else rule.outputs[at]  # type: ignore[union-attr]
                if is_tail:
                    met[place, at] = cause or describe(key)
        rules.needs_head |= any(part.took_from_head for part in self._parts)
        for place, shape in self._union.draws.items():
            if (dim := differing_dim(self._parts[0].draws.get(place, shape), shape)) is not None:
                rules.draw_dims[place[0]] = dim

    def _rule(self, whole: _Event, found: list[_Event | None], labels: list[Label]) -> Rule | str:
        """Returns the event's rule, or why it has none."""
        parts, call = [part for part in found if part is not None], whole.call
        if call.name == "alias_copy":
            return "is logged"
        if len(parts) < len(found) or any(len(part.outputs) != len(whole.outputs) for part in parts):
            return "does not run alike on every micro-batch"
        if whole.exchanges:
            return "runs a collective over the replicas"
        if whole.watch.normalises_batch:
            return "normalises over the batch (batch norm in training mode)"
        verdicts = self._checker.compare(whole.inputs, [part.inputs for part in parts], call.is_unit)
        different = {place for place, verdict in verdicts.items() if verdict == "different"}
        may_be_sized = call.is_unit or call.name in SHAPE_OPS
        sized = frozenset(place for place in different if may_be_sized and _is_size(whole.inputs.get(place)))
        if different - sized or whole.writes_state:
            return "gets an argument that depends on the whole batch, such as a mask that a hook stored"
        has_rows = any(isinstance(label, int) for label in labels)
        if (
            has_rows
            and (kind := sums.possible_sum(call, labels))
            and self._adds_up(kind, whole, parts, labels)
        ):
            return Rule(sum=kind)
        if op := meeting_op(whole.watch.ops, parts[0].watch.ops):
            if op == FIRST_ROWS:
                return (
                    "takes as many rows of a stored tensor as there are samples, as of a mask for the batch"
                )
            return f"computes a statistic over the samples ({op}), as a router does"
        outputs = [
            self._label(digest, [p.outputs[at] for p in parts]) for at, digest in enumerate(whole.outputs)
        ]
        if Kind.TAIL in outputs:
            return "gives a sample another result beside other samples, as with a mask stored for the batch"
        reads_rows = has_rows or "rows" in verdicts.values()
        loses_rows = not outputs or Kind.SHARED in outputs
        if reads_rows and loses_rows and not call.is_unit and call.name not in _READS_NO_VALUES:
            return "reduces over the samples"
        if reads_rows and Kind.SHARED not in outputs and not self._gradients_add_up(whole, parts):
            return "injects a gradient in backward, as a router's auxiliary loss does"
        return Rule(tuple(outputs), None, sized, call.is_unit and "rows" in verdicts.values())

    def _hook_is_row_wise(self, whole: _Event, parts: list[_Event | None], labels: list[Label]) -> bool:
        """It will get each micro-batch's gradient in turn."""
        found = [part.hooked for part in parts if part is not None and part.hooked is not None]
        if whole.writes_state or len(found) < len(parts) or not isinstance(labels[0], int):
            return False
        assert parts[0] is not None and whole.hooked is not None
        results = zip(whole.hooked, *found, strict=False)
        return not meeting_op(whole.watch.ops, parts[0].watch.ops) and all(
            self._label(digest, others) == labels[0] for digest, *others in results
        )

    def _label(self, whole: Digest, parts: list[Digest]) -> Label:
        if all(part.shape == whole.shape and self._agree(whole.whole, part.whole) for part in parts):
            return Kind.SHARED
        dims = {differing_dim(part.shape, whole.shape) for part in parts if part.shape != whole.shape}
        if len(dims) != 1 or (dim := dims.pop()) is None:
            return Kind.TAIL
        joined = np.concatenate([part.slices[dim] for part in parts], 1)
        return dim if self._agree(whole.slices[dim], joined) else Kind.TAIL

    def _agree(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Each has projections over norms. An error counts against the norm, or else the usual norm."""
        if first.shape != second.shape or not first.size:
            return first.shape == second.shape
        scale = np.maximum(first[1], first[1].mean())
        return bool((abs(first - second) <= self._tolerance * scale).all())

    def _adds_up(self, kind: Sum, whole: _Event, parts: list[_Event], labels: list[Label]) -> bool:
        if len(whole.outputs) != 1 or any(part.outputs[0].shape != whole.outputs[0].shape for part in parts):
            return False
        if kind is Sum.MEAN_OF_TARGETS:
            return True
        rows = sums.rows_in(whole.call, labels)
        counts = [1.0 if kind is Sum.TOTAL else sums.rows_in(p.call, labels) / max(rows, 1) for p in parts]
        figures = [part.outputs[0].whole * count for part, count in zip(parts, counts, strict=True)]
        return self._is_total(whole.outputs[0].whole, figures)

    def _gradients_add_up(self, whole: _Event, parts: list[_Event]) -> bool:
        figures = [part.gradients for part in parts if part.gradients is not None]
        return whole.gradients is None or self._is_total(whole.gradients, figures)

    def _is_total(self, whole: np.ndarray, parts: list[np.ndarray]) -> bool:
        total = sum(parts, np.zeros_like(whole))
        return bool(abs(whole[0, 0] - total[0, 0]) <= self._tolerance * total[1, 0])


def _is_size(item: Any) -> bool:
    return type(item) is int or (isinstance(item, list) and all(type(part) is int for part in item))


def tolerance_of(model: nn.Module, precision: str) -> float:
    """Returns how far, relative to its norm, a result may change when its kernel runs at another size."""
    weights = [weight for weight in model.parameters() if weight.dtype.is_floating_point]
    if "16" in precision or any(weight.dtype.itemsize < 4 for weight in weights):
        return _HALF_TOLERANCE
    if all(weight.dtype is torch.float64 for weight in weights):
        return 1e-5  # Many layers compute in float32 all the same.
    modes = float32_modes(weights[0].device)
    return max(2e-4, *(_REDUCED_TOLERANCE.get(mode, 0.0) for mode in modes))


def float32_modes(device: torch.device) -> list[str]:
    """Returns how products, convolutions and RNNs compute. cuDNN uses TF32 by default."""
    backends: Any = torch.backends
    library = backends.cudnn if device.type == "cuda" else backends.mkldnn
    products = backends.cuda.matmul if device.type == "cuda" else library.matmul
    return [kind.fp32_precision for kind in (products, library.conv, library.rnn)]
