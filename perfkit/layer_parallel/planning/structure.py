"""A network as nested chains and forks, found by Jia's node and edge elimination.

A part lies between two layers, and does not hold them. Where elimination gets stuck, as in a DenseNet,
a fork is tied to the join after it: the two then share a configuration, and elimination goes on.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from perfkit.layer_parallel.planning.layers import Input, Network


@dataclass(eq=False)
class ChainLink:
    """An edge: one tensor that moves to the layer at index `target`."""

    target: int
    moved: Input


@dataclass(eq=False)
class ChainNode:
    """A layer, or tied layers with the parts that lie between them, in order."""

    steps: list[int | Part]

    @property
    def layers(self) -> list[int]:
        return [step for step in self.steps if isinstance(step, int)]


@dataclass(eq=False)
class Chain:
    """Nodes in series. `parts[i]` leads to `nodes[i]`, and the last part out of the chain."""

    parts: list[Part]
    nodes: list[ChainNode]

    @property
    def inner_parts(self) -> list[Part]:
        return self.parts + [step for node in self.nodes for step in node.steps if not isinstance(step, int)]


@dataclass(eq=False)
class Fork:
    """Parallel paths between the same two layers: chains, and direct edges."""

    branches: list[Chain] = field(default_factory=list)  # in the order that they run
    shortcuts: list[ChainLink] = field(default_factory=list)


Part = ChainLink | Chain | Fork


def contents(part: Part) -> Iterator[ChainLink | ChainNode]:
    """Yields the edges and nodes of a part, at every depth."""
    if isinstance(part, ChainLink):
        yield part
    elif isinstance(part, Fork):
        for branch in part.branches:
            yield from contents(branch)
        for shortcut in part.shortcuts:
            yield from contents(shortcut)
    else:
        yield from part.nodes
        for leg in part.inner_parts:
            yield from contents(leg)


def structure_of(network: Network) -> Part:
    """Returns what lies between the first layer and the last."""
    graph = _Elimination(network)
    while len(graph.nodes) > 2:
        if not graph.eliminate_nodes():
            graph.tie()
    return graph.after[0][len(network.layers) - 1]


class _Elimination:
    def __init__(self, network: Network) -> None:
        indices = range(len(network.layers))
        self.nodes = {index: ChainNode([index]) for index in indices}  # in an order in which they can run
        self.after: dict[int, dict[int, Part]] = {index: {} for index in indices}
        self.before: dict[int, set[int]] = {index: set() for index in indices}
        for target, layer in enumerate(network.layers):
            for moved in layer.inputs:
                self._connect(moved.source, target, ChainLink(target, moved))

    def _connect(self, source: int, target: int, part: Part) -> None:
        if target in self.after[source]:
            fork = Fork()
            for each in (self.after[source][target], part):
                fork.branches += each.branches if isinstance(each, Fork) else []
                fork.shortcuts += each.shortcuts if isinstance(each, Fork) else []
                if isinstance(each, Chain):
                    fork.branches.append(each)
                elif isinstance(each, ChainLink):
                    fork.shortcuts.append(each)
            fork.branches.sort(key=lambda branch: min(branch.nodes[0].layers))
            part = fork
        self.after[source][target] = part
        self.before[target].add(source)

    def _cut(self, source: int, target: int) -> Part:
        self.before[target].remove(source)
        return self.after[source].pop(target)

    def eliminate_nodes(self) -> bool:
        count = len(self.nodes)
        for node in list(self.nodes):
            if len(self.before[node]) == len(self.after[node]) == 1:
                (source,), (target,) = self.before[node], self.after[node]
                first, second = (
                    part if isinstance(part, Chain) else Chain([part], [])
                    for part in (self._cut(source, node), self._cut(node, target))
                )
                nodes = [*first.nodes, self.nodes.pop(node), *second.nodes]
                self._connect(source, target, Chain(first.parts + second.parts, nodes))
        return len(self.nodes) < count

    def tie(self) -> None:
        """Ties the first join to the last layer that feeds it. No other path lies between those two."""
        join = next(node for node in self.nodes if len(self.before[node]) > 1)
        fork = max(self.before[join])
        self.nodes[fork].steps += [self._cut(fork, join), *self.nodes.pop(join).steps]
        for source in sorted(self.before[join]):
            self._connect(source, fork, self._cut(source, join))
        for target in list(self.after[join]):
            self._connect(fork, target, self._cut(join, target))
