"""A stage's part of the autograd graph: where it begins and ends, and its backward, whole or in halves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch.pipelining import backward_for_inputs, backward_for_weights
from perfkit.core.storages import leaves_under


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.zeros((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:
        return ctx.gradient


class Graph:
    """A stage's autograd graph for one micro-batch. It holds none of the outputs' memory."""

    def __init__(self, anchors: Mapping[int, Tensor], outputs: Mapping[Any, Tensor]) -> None:
        self._anchors = dict(anchors)
        with torch.enable_grad():
            self._ends = {n: _Leave.apply(output) for n, output in outputs.items() if output.requires_grad}
        self._root: Tensor | None = None
        self._groups: list[dict[str, Any]] | None = None
        self._inputs_are_done = False

    def take(self, gradients: Mapping[Any, Tensor]) -> None:
        ends = [end for number, end in self._ends.items() if number in gradients]
        for number, end in self._ends.items():
            end.grad_fn.gradient = gradients.get(number)
        with torch.enable_grad():
            self._root = sum(ends[1:], ends[0]) if ends else None
        self._ends.clear()

    def backward(self) -> dict[int, Tensor]:
        """The gradients of the inputs that have one."""
        root, self._root = self._root, None
        if root is not None:
            root.backward()
        return self._input_gradients()

    def backward_inputs(self, weights: Sequence[nn.Parameter]) -> dict[int, Tensor]:
        # Before 2.13, torch raises for an input that the outputs do not depend on.
        reached = set() if self._root is None else set(map(id, leaves_under([self._root])))
        anchors = [anchor for anchor in self._anchors.values() if id(anchor) in reached]
        if self._root is not None and anchors:
            with torch.enable_grad():
                _, groups = backward_for_inputs([self._root.clone()], None, anchors, iter(weights))
            self._inputs_are_done = True
            # Torch's second half miscounts a weight that serves several ops, and misses one that it
            # cannot reach from the inputs. One pass for the weights takes its place then.
            simple = all(len(g["intermediates"]) == 1 and _has_gradients(g) for g in groups)
            members = [weight for group in groups for weight in group["params"]]
            if simple and self._input_gradients() and len(members) == len(set(members)):
                self._groups = groups
        return self._input_gradients()

    def backward_weights(self, weights: Sequence[nn.Parameter]) -> None:
        root, self._root = self._root, None
        if root is None or not weights:
            return
        grouped = {id(node.variable) for group in self._groups or () for node in group["params"]}
        if not self._groups or any(
            isinstance(leaf, nn.Parameter) and id(leaf) not in grouped for leaf in leaves_under([root])
        ):
            root.backward(inputs=list(weights) if self._inputs_are_done else None)
            return
        with torch.enable_grad():
            for weight in (node.variable for group in self._groups for node in group["params"]):
                if weight.grad is None:  # Torch would take a tensor that others still use, and add to it.
                    weight.grad = torch.zeros_like(weight)
            backward_for_weights(iter(weights), self._groups, retain_graph=True)

    def _input_gradients(self) -> dict[int, Tensor]:
        return {number: anchor.grad for number, anchor in self._anchors.items() if anchor.grad is not None}


def _has_gradients(group: dict[str, Any]) -> bool:
    """Only for its node's first output, since torch takes every gradient for that one's."""
    ((first, *others),), (node,) = group.get("grads") or [(None,)], group["intermediates"]
    is_torchs_own = not isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_torchs_own and first is not None and all(gradient is None for gradient in others)
