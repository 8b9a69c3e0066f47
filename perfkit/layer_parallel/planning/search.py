"""The searches: one dynamic programme over the network's parts, with three ways to treat a fork.

Each part gets a table of its least time for each configuration of the layers before and after it.

    chain        all layers inside a fork share one configuration, so that it is one link of a chain
    jia          branches are planned apart, and take turns on all the devices
    multi_chain  a set of branches either takes turns on its block of devices, or divides it in two:

        devices 0-1  | a | c |     |
        devices 2-3  |   b   |  d  |      d takes its turn, on all four, after a and c ran beside b

Each search's plans include those of the one before. Turns keep the order of the model's code, which
the strategy cannot change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from perfkit.layer_parallel.planning.costs import Costs, DeviceBlock
from perfkit.layer_parallel.planning.structure import Chain, ChainLink, ChainNode, Fork, Part, contents

Method = Literal["chain", "jia", "multi_chain"]
Branches = tuple[Chain, ...]
# A wider fork is divided only between neighbouring branches, and one wider still only in the middle.
WIDEST_EXACT_FORK, _WIDEST_CUT_ANYWHERE = 8, 24


class Site(NamedTuple):
    """Where a part runs: its own devices, and those of the layers before and after it."""

    own: DeviceBlock
    before: DeviceBlock
    after: DeviceBlock


@dataclass
class AllowedCosts:
    """The costs, with infinity for what a search may not choose."""

    costs: Costs
    layer_ms: Callable[[int, DeviceBlock], np.ndarray]
    link_ms: Callable[[ChainLink, DeviceBlock, DeviceBlock], np.ndarray]


@dataclass
class SplitSchedule:
    """A search's result: each layer's configuration, devices and start."""

    ms: float
    chosen: dict[int, tuple[int, DeviceBlock]] = field(default_factory=dict)  # each layer's configuration
    start_ms: dict[int, float] = field(default_factory=dict)
    transfer_ms: dict[int, float] = field(default_factory=dict)


class SplitSearch:
    """One search for the fastest configuration of every layer, by dynamic programming."""

    def __init__(self, whole: Part, allowed: AllowedCosts, method: Method) -> None:
        self._whole, self._allowed, self._method = whole, allowed, method
        self._costs = allowed.costs
        self._all = DeviceBlock(0, self._costs.machine.devices)
        self._tables: dict[tuple[Part | Branches, Site], np.ndarray] = {}

    @functools.cached_property
    def best_ms(self) -> float:
        data_parallel, last = self._costs.data_parallel, len(self._costs.network.layers) - 1
        ends = sum(self._allowed.layer_ms(layer, self._all)[data_parallel] for layer in (0, last))
        return float(
            ends
            + self._table(self._whole, Site(self._all, self._all, self._all))[data_parallel, data_parallel]
        )

    def best_schedule(self) -> SplitSchedule:
        """Returns the choices behind `best_ms`. Only for the methods jia and multi_chain."""
        self._schedule = SplitSchedule(self.best_ms)
        data_parallel, last = self._costs.data_parallel, len(self._costs.network.layers) - 1
        now = self._place_node(ChainNode([0]), self._all, data_parallel, 0.0)
        now = self._place(
            self._whole, Site(self._all, self._all, self._all), data_parallel, data_parallel, now
        )
        self._place_node(ChainNode([last]), self._all, data_parallel, now)
        return self._schedule

    # Least times.

    def _table(self, part: Part | Branches, site: Site) -> np.ndarray:
        table = self._tables.get((part, site))
        if table is None:
            table = self._tables[part, site] = self._solve(part, site)
        return table

    def _solve(self, part: Part | Branches, site: Site) -> np.ndarray:
        if isinstance(part, ChainLink):
            return self._allowed.link_ms(part, site.before, site.after)
        if isinstance(part, Chain):
            first, *legs = (self._table(*leg) for leg in _legs(part, site))
            for node, leg in zip(part.nodes, legs, strict=True):
                first = _through(first + self._node_ms(node, site.own), leg)
            return first
        if isinstance(part, Fork):
            if self._method == "chain" and part.branches:
                return self._as_one_link(part, site)
            return sum(self._table(inner, site) for inner in _in_turn(part))  # type: ignore[return-value]
        if len(part) == 1:
            return self._table(part[0], site)
        return functools.reduce(
            np.minimum,
            (
                join(self._table(*one), self._table(*other))
                for join, one, other in self._divisions(part, site)
            ),
        )

    def _node_ms(self, node: ChainNode, block: DeviceBlock) -> np.ndarray:
        return sum(  # type: ignore[return-value]
            self._allowed.layer_ms(step, block)
            if isinstance(step, int)
            else self._table(step, Site(block, block, block)).diagonal()
            for step in node.steps
        )

    def _divisions(
        self, branches: Branches, site: Site
    ) -> Iterator[tuple[np.ufunc, tuple[Branches, Site], tuple[Branches, Site]]]:
        """Each way to make two groups of them, and how the groups' times combine."""
        count, side_by_side = len(branches), self._method == "multi_chain" and site.own.size > 1
        cuts = range(1, count) if side_by_side and count <= _WIDEST_CUT_ANYWHERE else [count // 2]
        for cut in cuts:
            yield np.add, (branches[:cut], site), (branches[cut:], site)
        if side_by_side:
            left, right = (Site(half, site.before, site.after) for half in site.own.halves())
            if self._widths[branches[0]] <= WIDEST_EXACT_FORK:
                pairs = _bisections(branches)
            else:
                pairs = [(branches[:cut], branches[cut:]) for cut in cuts]
            for one, other in pairs:
                yield np.maximum, (one, left), (other, right)

    @functools.cached_property
    def _widths(self) -> dict[Chain, int]:
        return {branch: len(fork.branches) for fork in _forks(self._whole) for branch in fork.branches}

    def _as_one_link(self, fork: Fork, site: Site) -> np.ndarray:
        count, inside = self._costs.fitting(self._all), list(contents(fork))
        layers, every = self._costs.network.layers, np.arange(count)
        taken: dict[int, np.ndarray] = {}  # each layer's configuration, by the fork's
        for node in (item for item in inside if isinstance(item, ChainNode)):
            is_fixed = any(layers[layer].is_fixed for layer in node.layers)
            taken |= dict.fromkeys(
                node.layers, np.full(count, self._costs.data_parallel) if is_fixed else every
            )
        entering, leaving, passing = np.zeros((3, count, count))
        for layer, own in taken.items():
            entering += self._allowed.layer_ms(layer, self._all)[own]
        for link in (item for item in inside if isinstance(item, ChainLink)):
            table, source, target = (
                self._table(link, site),
                taken.get(link.moved.source),
                taken.get(link.target),
            )
            if source is None and target is None:
                passing += table
            elif target is None:
                leaving += table[source]
            else:
                entering += table[:, target] if source is None else table[source, target]
        return _through(entering, leaving) + passing

    # The choices behind them. Each takes the time at which it may start, and returns when it ends.

    def _place(self, part: Part | Branches, site: Site, before: int, after: int, now: float) -> float:
        if isinstance(part, ChainLink):
            ms, transfers = float(self._table(part, site)[before, after]), self._schedule.transfer_ms
            transfers[part.target] = transfers.get(part.target, 0.0) + ms
            return now + ms
        if isinstance(part, Chain):
            return self._place_chain(part, site, before, after, now)
        if isinstance(part, Fork):
            for inner in _in_turn(part):
                now = self._place(inner, site, before, after, now)
            return now
        if len(part) == 1:
            return self._place(part[0], site, before, after, now)
        join, one, other = min(
            self._divisions(part, site),
            key=lambda way: way[0](self._table(*way[1])[before, after], self._table(*way[2])[before, after]),
        )
        end = self._place(*one, before, after, now)
        return max(end, self._place(*other, before, after, end if join is np.add else now))

    def _place_chain(self, chain: Chain, site: Site, before: int, after: int, now: float) -> float:
        legs = _legs(chain, site)
        arrivals, best_previous = self._table(*legs[0])[before], []
        for node, leg in zip(chain.nodes, legs[1:], strict=True):
            totals = (arrivals + self._node_ms(node, site.own))[:, None] + self._table(*leg)
            arrivals = totals.min(axis=0)
            best_previous.append(totals.argmin(axis=0))
        path = [after]
        for previous in reversed(best_previous):
            path.append(int(previous[path[-1]]))
        path = [before, *reversed(path)]
        for index, leg in enumerate(legs):
            now = self._place(*leg, path[index], path[index + 1], now)
            if index < len(chain.nodes):
                now = self._place_node(chain.nodes[index], site.own, path[index + 1], now)
        return now

    def _place_node(self, node: ChainNode, block: DeviceBlock, configuration: int, now: float) -> float:
        for step in node.steps:
            if isinstance(step, int):
                self._schedule.chosen[step], self._schedule.start_ms[step] = (configuration, block), now
                now += float(self._allowed.layer_ms(step, block)[configuration])
            else:
                now = self._place(step, Site(block, block, block), configuration, configuration, now)
        return now


def _through(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The min-plus product: the best configuration for the layer between two parts."""
    return (first[:, :, None] + second[None]).min(axis=1)


def _legs(chain: Chain, site: Site) -> list[tuple[Part, Site]]:
    blocks = [site.before, *[site.own] * len(chain.nodes), site.after]
    return [(part, Site(site.own, blocks[at], blocks[at + 1])) for at, part in enumerate(chain.parts)]


def _in_turn(fork: Fork) -> list[ChainLink | Branches]:
    return [*([tuple(fork.branches)] if fork.branches else []), *fork.shortcuts]


def _bisections(branches: Branches) -> list[tuple[Branches, Branches]]:
    pairs: list[tuple[Branches, Branches]] = [((), ())]
    for branch in branches:
        pairs = [pair for one, other in pairs for pair in (((*one, branch), other), (one, (*other, branch)))]
    return pairs[1:-1]


def _forks(part: Part) -> Iterator[Fork]:
    if isinstance(part, Fork):
        yield part
        for branch in part.branches:
            yield from _forks(branch)
    elif isinstance(part, Chain):
        for leg in part.inner_parts:
            yield from _forks(leg)
