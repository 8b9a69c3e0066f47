"""The layer graph of a real model: its traced step, grouped by module.

Ops of a module without working children belong to that module. Any other op, such as a residual
add, goes where the runtime would run it: with its weight, else with its largest input. Neighbouring
ops of one owner make a layer, which ends wherever a result leaves it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from perfkit.formats.device_graph import Device, DeviceGraph
from perfkit.formats.graph import StepGraph
from perfkit.formats.names import lineage
from perfkit.formats.placement_plan import ROOT
from perfkit.formats.run_config import SimulatorOptions
from perfkit.simulator.layer_graph import Layer, LayerGraph, roofline_ms


@dataclass
class _Node:
    owner: str
    ops: list[int] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)


def graph_of_step(
    step: StepGraph,
    hardware: DeviceGraph,
    options: SimulatorOptions,
    *,
    timed_on: Callable[[str], Device] | None = None,
    update_share: float = 0.0,
) -> LayerGraph:
    """Returns the simulator's layer graph for a traced step.

    `timed_on` gives the device on which a module was traced. With it, the traced times are scaled to each
    device. Without it, times come from FLOPs and bytes. `update_share` is the temporary memory of the
    optimizer's step, for each trainable byte.
    """
    flow = _Flow(step)
    nodes = flow.nodes()
    node_of = {value: at for at, node in enumerate(nodes) for value in node.values}
    layers = [_layer(node, flow, node_of, update_share) for node in nodes]
    children: list[list[int]] = [[] for _ in nodes]
    for at, layer in enumerate(layers):
        for parent in layer.parents:
            children[parent].append(at)
    times = np.zeros((2, len(nodes), len(hardware.devices)))
    for at, node in enumerate(nodes):
        for op in node.ops:
            reference = timed_on(node.owner) if timed_on else None
            times[:, at] += flow.op_ms(op, hardware.devices, reference) / options.simulator_comp_penalty
    return LayerGraph(step.model, layers, children, times, step.input_shapes, flow.ties())


def _layer(node: _Node, flow: _Flow, node_of: dict[int, int], update_share: float) -> Layer:
    step, own = flow.step, set(node.ops)
    leaving = [value for value in node.values if not flow.readers[value] <= own]
    inner = [value for value in node.values if value not in leaving]
    reads = [(value, op) for op in node.ops for value in flow.inputs[op] if step.values[value].op not in own]
    parents = tuple(dict.fromkeys(node_of[value] for value, _ in reads))
    needed = {node_of[value] for value, op in reads if (value, op) in flow.saved_for}

    def sizes(values: list[int]) -> list[int]:
        return sorted(step.values[value].nbytes for value in values)

    saved = sum(sizes([value for value in inner if value in flow.saved]))
    fresh = [value for value in leaving if step.values[value].overwrites is None]
    passing = sum(sizes([value for value in inner if value not in flow.saved])[-2:])
    kernel = max((flow.workspace[op] for op in node.ops), default=0)
    weights = [step.weights[weight] for weight in node.weights]
    trainable = sum(weight.nbytes for weight in weights if weight.trainable)
    read_weights = [step.weights[weight] for op in node.ops for weight in step.ops[op].weights]
    backward = max((weight.nbytes for weight in read_weights if weight.trainable), default=0)
    backward += sum(sizes([value for value in {*inner} if flow.has_gradient(value)])[-2:])
    backward += sum(sizes([value for value in {value for value, _ in reads} if flow.has_gradient(value)]))
    return Layer(
        name=f"{node.owner or step.model}:{step.ops[node.ops[0]].name}"
        if node.ops
        else node.owner or "batch",
        owner=node.owner,
        parents=parents,
        output=sum(sizes(leaving)),
        gradient=sum(sizes([value for value in leaving if flow.has_gradient(value)])),
        resident=sum(weight.nbytes for weight in weights)
        + round(trainable * (1 + step.optimizer_state_share)),
        passing_parents=frozenset(parents) - needed,
        keeps_output=not node.ops or any(value in flow.kept_by_maker for value in leaving),
        saved=saved,
        workspace=(saved + sum(sizes(fresh)) + passing + kernel, backward + kernel if backward else 0),
        update=round(trainable * update_share),
    )


class _Flow:
    """Which ops read, save and own each value, ignoring the copies that the traced placement made."""

    def __init__(self, step: StepGraph) -> None:
        self.step = step
        self.made: dict[int | None, list[int]] = defaultdict(list)
        for index, value in enumerate(step.values):
            self.made[value.op].append(index)
        self._original: dict[int, int] = {}
        self.inputs: dict[int, list[int]] = {}  # of each op that counts
        self.readers: dict[int, set[int]] = defaultdict(set)
        for index, op in enumerate(step.ops):
            # An op reads only what came before it. That also keeps a damaged file free of cycles.
            earlier = [
                value
                for value in op.inputs
                if (step.values[value].op or 0) < index or step.values[value].op is None
            ]
            inputs = list(dict.fromkeys(self._original.get(value, value) for value in earlier))
            sizes = {step.values[value].nbytes for value in (*inputs, *self.made[index])}
            if op.name == "_to_copy" and len(inputs) == len(self.made[index]) == len(sizes) == 1:
                self._original[self.made[index][0]] = inputs[0]
                continue
            self.inputs[index] = inputs
            for read in inputs:
                self.readers[read].add(index)
        self._read_moments()
        self._find_owners()

    def _read_moments(self) -> None:
        """Works out which op each value is saved for, and each op's workspace.

        Autograd saves an op's inputs just before it and its outputs just after. If in doubt, both ops count.
        """
        self.saved: set[int] = set()
        self.kept_by_maker: set[int] = set()
        self.saved_for: set[tuple[int, int]] = set()  # value, reader
        self.workspace: dict[int, int] = defaultdict(int)
        last, between = -1, list[int]()

        def settle(following: int) -> None:
            for value in between:
                if is_input := value in self.inputs.get(following, ()):
                    self.saved_for.add((value, following))
                if self.step.values[value].op == last or not is_input:
                    self.kept_by_maker.add(value)
            self.saved.update(between)
            between.clear()

        for moment in self.step.moments:
            if moment.event == "save":
                between.append(self._original.get(moment.subject, moment.subject))
            elif moment.event == "op" and moment.subject in self.inputs:
                settle(moment.subject)
                last = moment.subject
                self.workspace[last] = max(0, sum(moment.peak_bytes) - sum(moment.start_bytes))
        settle(-1)

    def _find_owners(self) -> None:
        step = self.step
        working = {step.ops[op].module for op in self.inputs}
        leaves = working - {ancestor for module in working for ancestor in lineage(module)[1:]} - {ROOT}
        self.holders: list[list[str]] = []  # of each weight, first its home
        for weight in step.weights:
            modules = [lineage(name)[1:] or [ROOT] for name in weight.names or [ROOT]]
            self.holders.append([next((at for at in names if at in leaves), names[0]) for names in modules])
        self.users: dict[int, set[str]] = defaultdict(set)
        for op in self.inputs:
            for index in step.ops[op].weights:
                self.users[index].add(step.ops[op].module)
        self.owner: dict[int | None, str] = {None: ROOT}
        previous = ROOT
        for op, inputs in self.inputs.items():
            weights = [index for index in step.ops[op].weights if self._binds(index)]
            if step.ops[op].module in leaves:
                previous = step.ops[op].module
            elif weights:
                previous = self.holders[max(weights, key=lambda index: step.weights[index].nbytes)][0]
            elif inputs:
                largest = max(inputs, key=lambda value: (step.values[value].nbytes, value))
                previous = self.owner[step.values[largest].op]
            self.owner[op] = previous

    def _binds(self, weight: int) -> bool:
        """Whether a weight's users must share a device. A constant that many read is copied instead."""
        return self.step.weights[weight].trainable or len(self.users[weight]) <= 2

    def has_gradient(self, value: int) -> bool:
        op = self.step.values[value].op
        return op is not None and self.step.ops[op].backward_ms > 0

    def ties(self) -> list[list[str]]:
        """Returns groups that must share a device: a weight's users, or an in-place op and its target."""
        groups = [
            holders.copy() if self._binds(at) else holders[:1] for at, holders in enumerate(self.holders)
        ]
        for op in self.inputs:
            for weight in filter(self._binds, self.step.ops[op].weights):
                groups[weight].append(self.owner[op])
            for value in self.made[op]:
                if (target := self.step.values[value].overwrites) is not None:
                    maker = self.step.values[self._original.get(target, target)].op
                    groups.append([self.owner[op], self.owner.get(maker, ROOT)])
        return [group for group in groups if len(set(group)) > 1]

    def nodes(self) -> list[_Node]:
        batch = [_Node(ROOT, values=[value]) for value in self.made[None]] or [_Node(ROOT)]
        nodes = [*batch, *reversed(list(self._nodes_backwards()))]
        first = {node.owner: node for node in reversed(nodes)}
        for weight, holders in enumerate(self.holders):
            for holder in holders:
                if holder not in first:  # It never ran, and still needs a home.
                    nodes.append(first.setdefault(holder, _Node(holder)))
            first[holders[0]].weights.append(weight)
        return nodes

    def _nodes_backwards(self) -> Iterator[_Node]:
        node, inside = None, set[int]()
        for op in reversed(self.inputs):
            stays = all(self.readers[value] <= inside for value in self.made[op])
            if node is None or node.owner != self.owner[op] or not stays:
                node, inside = _Node(self.owner[op]), set()
                yield node
            node.ops.insert(0, op)
            node.values += self.made[op]
            inside.add(op)

    def op_ms(self, index: int, devices: list[Device], timed_on: Device | None) -> np.ndarray:
        """Returns an op's time, by direction and device."""
        step, op = self.step, self.step.ops[index]
        values = (*self.inputs[index], *self.made[index])
        weights = (
            () if op.name == "embedding" else op.weights
        )  # A look-up reads only the rows that it returns.
        traffic = sum(step.values[at].nbytes for at in values) + sum(
            step.weights[at].nbytes for at in weights
        )
        expected = roofline_ms(
            np.array(float(op.flops)), np.array([traffic]), [*devices, timed_on or devices[0]], 1
        )
        if timed_on is None:
            # A product's backward is two products, one for each operand's gradient.
            return np.outer([1, (op.backward_ms > 0) * (2 if op.flops else 1)], expected[:-1])
        slowdown = expected[:-1] / expected[-1] if expected[-1] else np.ones(len(devices))
        return np.outer([op.forward_ms, op.backward_ms], slowdown)
