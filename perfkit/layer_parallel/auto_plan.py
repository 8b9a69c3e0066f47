"""`plan="auto"`: traces the step, measures the ranks and the layers' shards, and searches."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from torch import nn

from perfkit.core.warn import warn
from perfkit.distributed.agreement import FailedOnAllRanks, run_on_all_ranks, run_on_rank_0
from perfkit.distributed.group import Group
from perfkit.errors import UnrepeatableStep
from perfkit.formats.parallel_plan import LayerKey, ParallelPlan, Split
from perfkit.layer_parallel.planning.layers import Network, layers_of
from perfkit.layer_parallel.planning.planner import Allows, plan_parallel, shards_to_time
from perfkit.layer_parallel.rank_probe import probe_ranks
from perfkit.layer_parallel.shard_timing import ShardTimer, update_bandwidth
from perfkit.recompute.step_tracing import trace_training_step

# The host's time in the runtime's rules for one op, and in Lightning's loop for one batch.
_KERNEL_OVERHEAD_MS, _STEP_OVERHEAD_MS = 0.05, 1.0
# The least of a layer's many timings is partly luck, and a split must gain more than that.
_NOISE_MARGIN = 0.05


def find_plan(
    group: Group, trainer: Any, batch: Any, batch_idx: int, whole_weights_reason: str | None
) -> ParallelPlan | None:
    """Collective. Returns one plan on every rank, or None for plain data parallelism."""
    if group.size == 1:
        return None
    # Splits pay by the traffic that they save, and a whole weight's gradient travels anyway.
    reason = f"Weights cannot be sharded, because {whole_weights_reason}."
    if whole_weights_reason is None:
        try:
            return _search(group, trainer, batch, batch_idx)
        except FailedOnAllRanks as fault:
            # A dry run that changed the user's state ends the fit. After other faults, training can go on.
            if isinstance(fault.__cause__, UnrepeatableStep):
                raise fault.__cause__ from None
            reason = f"The step could not be planned ({fault})."
    warn(
        f'plan="auto" splits every layer by sample, as DDP does. {reason} To split layers anyway, name '
        'them, as in plan={"classifier.0": "filter"}.'
    )
    return None


def _search(group: Group, trainer: Any, batch: Any, batch_idx: int) -> ParallelPlan:
    device, rank, world = group.device, group.rank, group.size
    allows, timer = _what_runs(trainer.lightning_module), ShardTimer(device)

    def trace() -> Any:
        step = trace_training_step(trainer, batch, batch_idx)
        return layers_of(step, batch_size=layers_of(step).batch_size * world) if rank == 0 else None

    def time_own_shards() -> None:
        """All ranks measure at once, as they will compute. A layer's splits compete, so one times them."""
        shards = shards_to_time(network, world, allows)
        own = set(list(dict.fromkeys(shard.whole for shard in shards))[rank::world])
        timer.times([shard for shard in shards if shard.whole in own])

    def time_optimizer() -> float | None:
        return next((update_bandwidth(optimizer, device) for optimizer in trainer.optimizers), None)

    network = run_on_all_ranks(group, trace)[0]
    run_on_all_ranks(group, time_own_shards)
    machine = dataclasses.replace(
        probe_ranks(group, run_on_rank_0(group, lambda: _layer_pass_ms(network, world, timer))),
        noise_margin=_NOISE_MARGIN,
        update_bandwidth=run_on_all_ranks(group, time_optimizer)[0],
        kernel_overhead_ms=_KERNEL_OVERHEAD_MS,
        step_overhead_ms=_STEP_OVERHEAD_MS,
    )
    return run_on_rank_0(group, lambda: plan_parallel(network, machine, timer, allows=allows))


def _layer_pass_ms(network: Network, world: int, timer: ShardTimer) -> float:
    """Returns the mean time of a layer's forward or backward under data parallelism."""
    times = timer.times(shards_to_time(network, world, lambda *_: False))
    finite = [time.ms for time in times.values() if math.isfinite(time.ms)]
    return sum(finite) / max(1, 2 * sum(bool(shard.kernel.filters) for shard in times))


def _what_runs(model: nn.Module) -> Allows:
    modules = dict(model.named_modules())

    def allows(key: LayerKey, split: Split) -> bool:
        """Only zero padding can be split. Other modes pad in a separate, data-parallel op."""
        return getattr(modules.get(key[0]), "padding_mode", "zeros") == "zeros"

    return allows
