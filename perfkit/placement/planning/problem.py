"""Connects a model and its devices to the search: from layers to genes, and from genes to a plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import DeviceGraph
from perfkit.formats.names import nearest_names
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.run_config import SharedOptions, SimulatorOptions
from perfkit.placement.exprimo.net import Devices, Net
from perfkit.placement.exprimo.net_graph import graph_of_net, most_shards, placed_net
from perfkit.placement.planning.search import Space
from perfkit.simulator.layer_graph import LayerGraph
from perfkit.simulator.schedule import Schedule
from perfkit.simulator.simulator import Scores, Simulation, Simulator


@dataclass(frozen=True)
class PlacementProblem:
    """One model to place on one set of devices, with the simulator that scores its placements."""

    graph: LayerGraph
    hardware: DeviceGraph
    options: SimulatorOptions = field(default_factory=SimulatorOptions)
    shared: SharedOptions = field(default_factory=SharedOptions)
    schedule: Schedule | None = None  # by default, the options' batches under Exprimo's rule
    net: Net | None = None  # Only a net's layers can be sharded.

    @classmethod
    def of_net(
        cls, net: Net, hardware: DeviceGraph, options: SimulatorOptions, shared: SharedOptions
    ) -> PlacementProblem:
        return cls(graph_of_net(net, hardware, options), hardware, options, shared, net=net)

    @cached_property
    def genes(self) -> dict[str, int]:
        """Each owner's gene. Owners that must stay together share one."""
        owners = self.graph.owners()
        groups = [*self.graph.ties, *(self._named(group, owners) for group in self.shared.colocation_groups)]
        if heuristic := self.shared.colocation_heuristic:
            firsts: dict[str, str] = {}
            groups += [[firsts.setdefault(heuristic.key(owner), owner), owner] for owner in owners]
        return _joined(owners, groups)

    @staticmethod
    def _named(group: list[str], owners: list[str]) -> list[str]:
        """Returns the owners in a colocation group. A block's or module's name covers all within it."""
        members = []
        for name in group:
            inside = [
                owner for owner in owners if owner == name or owner.startswith((f"{name}/", f"{name}."))
            ]
            if not inside:
                raise PerfkitError(
                    f"colocation_groups: there is no layer {name!r}. "
                    f"The nearest are {nearest_names(name, owners)}."
                )
            members += inside
        return members

    @cached_property
    def simulator(self) -> Simulator:
        settings = {"schedule": self.schedule, "genes": self.genes, "threads": self.shared.n_threads}
        return Simulator(self.graph, self.hardware, self.options, **settings)  # type: ignore[arg-type]

    @cached_property
    def space(self) -> Space:
        layers, devices = self.graph.layers, len(self.hardware.devices)
        if devices == 1 and not self.shared.allow_cpu:
            raise PerfkitError(
                "allow_cpu is false, which excludes device 0, the only device. Set it to true."
            )
        gene_of, count = [self.genes[layer.owner] for layer in layers], max(self.genes.values()) + 1
        edges = [
            (gene_of[parent], gene, layers[parent].output / len(self.graph.children[parent]) ** 0.5)
            for gene, layer in zip(gene_of, layers, strict=True)
            for parent in layer.parents
            if gene_of[parent] != gene
        ]
        table = np.array(edges).reshape(-1, 3)
        gene_ms, shards = np.zeros((count, devices)), np.full(count, devices)
        np.add.at(gene_ms, gene_of, self.graph.times_ms.sum(axis=0))
        limits = [most_shards(self.net.layers[layer.name].spec) if self.net else 1 for layer in layers]
        np.minimum.at(shards, gene_of, limits)
        return Space(
            device_count=devices,
            allowed=np.arange(0 if self.shared.allow_cpu else 1, devices, dtype=np.int32),
            edges=table[:, :2].astype(np.int64),
            edge_bytes=table[:, 2],
            gene_ms=gene_ms,
            gene_bytes=np.bincount(gene_of, self.graph.lasting_bytes()),
            capacity=self.simulator.capacity,
            batches=self.simulator.schedule.batches,
            jobs_per_placement=self.simulator.jobs_per_placement,
            most_shards=shards,
        )

    def evaluate(self, rows: np.ndarray, cutoffs_ms: np.ndarray | None = None) -> Scores:
        if not self.space.shard_sets:
            return self.simulator(rows, cutoffs_ms)
        sharded = rows.max(axis=1) >= self.space.device_count
        scores = self.simulator(np.where(sharded[:, None], self.space.allowed[0], rows))
        for at in np.flatnonzero(sharded):  # Shards change the graph, so each such row needs its own.
            simulator, row = self._simulator_for(self.placement_of(rows[at]))
            (scores.ms[at],), (scores.overflow_bytes[at],) = simulator(row[None])
        return scores

    def placement_of(self, row: np.ndarray) -> dict[str, Devices]:
        values = [self.space.devices_of(value) for value in row.tolist()]
        return {
            name: list(values[at]) if values[at][1:] else values[at][0] for name, at in self.genes.items()
        }

    def simulate(self, placement: Mapping[str, Devices]) -> Simulation:
        """Simulates any placement, including one that separates layers which a search keeps together."""
        simulator, row = self._simulator_for(placement)
        return simulator.trace(row)

    def _simulator_for(self, placement: Mapping[str, Devices]) -> tuple[Simulator, np.ndarray]:
        simulator = self._ungrouped_simulator
        if lists := [name for name, devices in placement.items() if isinstance(devices, list)]:
            if self.net is None:
                raise PerfkitError(
                    f"{lists[0]!r} has a list of devices, but only a net's layers can be sharded."
                )
            net = placed_net(self.net, placement)
            graph, placement = graph_of_net(net, self.hardware, self.options), net.placement()
            simulator = Simulator(graph, self.hardware, self.options)
        return simulator, np.array([placement[owner] for owner in simulator.genes])

    @cached_property
    def _ungrouped_simulator(self) -> Simulator:
        return Simulator(self.graph, self.hardware, self.options, schedule=self.schedule)

    def plan_of(self, placement: Mapping[str, Devices], outcome: Simulation) -> PlacementPlan:
        shards = {name: devices for name, devices in placement.items() if isinstance(devices, list)}
        return PlacementPlan(
            model=self.graph.model,
            input_shapes=self.graph.input_shapes,
            devices=self.hardware.names(),
            placement={name: at[0] if isinstance(at, list) else at for name, at in placement.items()},
            shards=shards,
            predicted_ms=outcome.makespan_ms,
            predicted_peak_bytes=outcome.peak_bytes,
        )


def _joined(owners: list[str], groups: Iterable[list[str]]) -> dict[str, int]:
    """Numbers the owners in order, with one number for those that any chain of groups connects."""
    leader = {owner: owner for owner in owners}

    def find(owner: str) -> str:
        while leader[owner] != owner:
            leader[owner] = leader[leader[owner]]
            owner = leader[owner]
        return owner

    for group in groups:
        for member in group[1:]:
            leader[find(member)] = find(group[0])
    numbers: dict[str, int] = {}
    return {owner: numbers.setdefault(find(owner), len(numbers)) for owner in owners}
