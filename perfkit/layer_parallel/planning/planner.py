"""Finds the fastest plan for a network on a machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from perfkit.errors import PerfkitError
from perfkit.formats.parallel_plan import LayerKey, ParallelPlan, PlannedLayer, Split
from perfkit.layer_parallel.planning.configurations import Configuration, configurations_of, data_parallel
from perfkit.layer_parallel.planning.costs import Costs, DeviceBlock, shards_of
from perfkit.layer_parallel.planning.hardware import Machine, Shard, Timer
from perfkit.layer_parallel.planning.layers import Network
from perfkit.layer_parallel.planning.search import AllowedCosts, Method, SplitSchedule, SplitSearch
from perfkit.layer_parallel.planning.structure import ChainLink, ChainNode, Part, contents, structure_of

Allows = Callable[[LayerKey, Split], bool]
_ROUNDING = 1 + 1e-9


def shards_to_time(network: Network, devices: int, allows: Allows | None = None) -> list[Shard]:
    """Returns all that a search asks its timer for, with each kernel once."""
    shards = shards_of(network, _candidates(network, devices, allows))
    return list({shard.kernel: shard for shard in shards}.values())


def plan_parallel(
    network: Network,
    machine: Machine,
    timer: Timer,
    *,
    amplification_limit: float | None = None,
    side_by_side: bool = True,
    allows: Allows | None = None,
) -> ParallelPlan:
    """Returns the multi-chain search's plan, or without `side_by_side` Jia's, with every search's time."""
    if amplification_limit is not None and not amplification_limit >= 1:
        raise PerfkitError(f"The amplification limit is {amplification_limit}. Give 1 or more, such as 2.")
    costs = Costs(network, machine, timer, _candidates(network, machine.devices, allows))
    whole = structure_of(network)
    allowed = allowed_costs(costs, whole, amplification_limit)
    methods: list[Method] = ["chain", "jia", "multi_chain"] if side_by_side else ["chain", "jia"]
    searches = [SplitSearch(whole, allowed, method) for method in methods]
    if math.isinf(searches[-1].best_ms):
        raise PerfkitError(
            f"Some layer of {network.model} fits in no configuration on {machine.devices} devices. "
            "Use a smaller batch, more devices or a higher amplification limit."
        )
    totals = {"data_parallel": float(costs.layer_ms[:, costs.data_parallel].sum())}
    totals |= {method: search.best_ms for method, search in zip(methods, searches, strict=True)}
    # The same plan's sum differs in its last bits from one search to the next.
    least = math.inf
    for method, ms in totals.items():
        totals[method] = least = least if least <= ms <= least * _ROUNDING else ms
    schedule = searches[-1].best_schedule()
    schedule.ms = totals[methods[-1]]
    return _plan_of(costs, schedule, totals)


def allowed_costs(costs: Costs, whole: Part, limit: float | None) -> AllowedCosts:
    """Returns the costs, with infinity for what breaks the amplification limit.

    A layer's time with its inputs' moves, times its devices, is at most `limit` times its time on one
    device. Fixed layers have no choice, so they and their moves are exempt.
    """
    layers = costs.network.layers
    allowed_ms = np.full(costs.layer_ms.shape, np.inf)
    exempt = {0, len(layers) - 1}
    if limit is not None:
        for node in (item for item in contents(whole) if isinstance(item, ChainNode)):
            exempt.update(node.layers if any(layers[at].is_fixed for at in node.layers) else ())
        allowed_ms = costs.layer_ms[:, :1] * limit * _ROUNDING / costs.counts
        allowed_ms[list(exempt)] = np.inf
    layer_ms = np.where(costs.layer_ms <= allowed_ms, costs.layer_ms, np.inf)

    def link_ms(link: ChainLink, sender: DeviceBlock, receiver: DeviceBlock) -> np.ndarray:
        ms = costs.move_ms(link.target, link.moved, sender, receiver)
        if limit is None or link.moved.source in exempt:
            return ms
        own = link.target, slice(costs.fitting(receiver))
        within = layer_ms[own] + ms * len(layers[link.target].inputs) <= allowed_ms[own]
        return np.where(within, ms, np.inf)

    return AllowedCosts(costs, lambda layer, block: layer_ms[layer, : costs.fitting(block)], link_ms)


def _candidates(network: Network, devices: int, allows: Allows | None) -> list[list[Configuration]]:
    return [
        [
            each
            for each in configurations_of(layer, devices)
            if allows is None or each == data_parallel(devices) or allows(layer.key, each.at(0))
        ]
        for layer in network.layers
    ]


def _plan_of(costs: Costs, schedule: SplitSchedule, totals: Mapping[str, float]) -> ParallelPlan:
    network, overhead = costs.network, costs.machine.step_overhead_ms
    planned = []
    for index, layer in enumerate(network.layers):
        configuration, block = schedule.chosen[index]
        cost = costs.of_layer(index, costs.configurations[configuration])
        planned.append(
            PlannedLayer(
                module=layer.key[0],
                op=layer.key[1],  # type: ignore[arg-type]
                call=layer.key[2],
                split=costs.configurations[configuration].at(block.first),
                inputs=list(dict.fromkeys(moved.source for moved in layer.inputs)),
                start_ms=schedule.start_ms[index],
                transfer_ms=schedule.transfer_ms.get(index, 0.0),
                compute_ms=cost.compute_ms,
                sync_ms=cost.sync_ms,
                estimated=cost.estimated,
                scaled=cost.scaled,
            )
        )
    return ParallelPlan(
        model=network.model,
        input_shapes=network.input_shapes,
        devices=costs.machine.devices,
        layers=planned,
        predicted_ms=schedule.ms + overhead,
        searches_ms={method: ms + overhead for method, ms in totals.items() if math.isfinite(ms)},
    )
