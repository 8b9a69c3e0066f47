"""Follows which event made each tensor, in one run of the step."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit._torch.tensors import base_of
from perfkit.core.trees import tensors_in
from perfkit.microbatch.events import OpCall, in_custom_function
from perfkit.microbatch.rules import Key, Kind, Label, NotExact, Rule, Rules, dims_named, key_of, site_of

EventId = tuple[Key, int]  # with how often that key came before


class Origin(NamedTuple):
    """Where a tensor comes from. The same tensor of any run on one batch has the same origin."""

    label: Label
    value: Hashable = None  # the event that made or last wrote it, and which of its outputs it is
    birth: Hashable = None  # the same, before any write


INPUT, TAIL = Origin(Kind.INPUT), Origin(Kind.TAIL)


class Verdict(NamedTuple):
    """What an event is in this run. Without a rule it belongs to the tail."""

    origins: list[Origin]
    event: EventId | None
    rule: Rule | None

    @property
    def labels(self) -> list[Label]:
        return [origin.label for origin in self.origins]


class Origins:
    """Labels tensors by identity, and holds none of them."""

    def __init__(self, weight_names: Mapping[int, str]) -> None:
        self._weight_names = weight_names
        self._known: dict[int, tuple[Origin, weakref.ref[Tensor]]] = {}
        self._occurrences: Counter[Key] = Counter()
        self._writes = 0  # A write through one view changes the others.
        self.has_unknown_events = False

    def of(self, tensor: Tensor) -> Origin:
        origin, reference = self._known.get(id(tensor), (INPUT, None))
        if reference is not None and reference() is tensor:
            return origin
        name = self._weight_names.get(id(tensor))
        return INPUT if name is None else Origin(Kind.SHARED, name, name)

    def is_input(self, tensor: Tensor) -> bool:
        return self.of(tensor) is INPUT

    def set(self, tensor: Tensor, origin: Origin) -> None:
        if id(tensor) not in self._weight_names:
            self._known[id(tensor)] = origin, weakref.ref(tensor)

    def judge(self, call: OpCall, rules: Rules) -> Verdict:
        """Looks the event up, and raises if samples would meet where only one micro-batch can be had."""
        origins = [self.of(tensor) for tensor in call.operands]
        verdict, labels = Verdict(origins, None, None), [origin.label for origin in origins]
        if Kind.TAIL not in labels and call.func is not torch.alias_copy:
            key = key_of(site_of(call), labels, dims_named(call))
            occurrence = self._occurrences[key]
            self._occurrences[key] += 1
            self.has_unknown_events |= key not in rules
            verdict = Verdict(origins, (key, occurrence), rules.find(key, occurrence))
        if verdict.rule is None and call.is_unit:
            raise NotExact(f"samples meet in or before {call.name.removesuffix('()')}")
        if in_custom_function() and (verdict.rule is None or verdict.rule.sum):
            raise NotExact(f"samples meet in {call.name}, inside a custom autograd Function")
        return verdict

    def keep_key(self, origin: Origin, *, with_gradient: bool = False) -> Hashable:
        """Names a tensor's present content."""
        return origin.value, self._writes, with_gradient or torch.is_grad_enabled()

    def outputs_of(self, call: OpCall, result: Any) -> list[Tensor]:
        """Returns the tensors that an event gives or writes, but no weight or input that it hands back."""
        written = call.written
        tensors = [result] if isinstance(result, Tensor) else tensors_in(result)
        handed_back = {id(t) for t in call.operands if t is not written and self.is_input(t)}
        if written is not None:
            base = base_of(written) if self.is_input(written) else None
            tensors = list({id(t): t for t in (written, *tensors, base) if t is not None}.values())
        return [t for t in tensors if id(t) not in handed_back and id(t) not in self._weight_names]

    def label_outputs(self, call: OpCall, outputs: list[Tensor], verdict: Verdict) -> None:
        assert verdict.rule is not None
        self._writes += call.written is not None
        for at, (tensor, label) in enumerate(zip(outputs, verdict.rule.outputs, strict=True)):
            value = verdict.event, at
            self.set(tensor, Origin(label, value, self.of(tensor).birth or value))

    def label_tail(self, call: OpCall, result: Any) -> None:
        for tensor in self.outputs_of(call, result):
            if tensor is call.written or self.is_input(tensor):  # `.float()` may hand back its operand.
                self.set(tensor, TAIL)
