"""`plan="auto"`: traces the step, measures the ranks and the layers' shards, and searches."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from perfkit.errors import PerfkitWarning, UnrepeatableStep
from perfkit.formats.parallel_plan import LayerKey, ParallelPlan, Split
from perfkit.layer_parallel.planning.layers import Network, layers_of
from perfkit.layer_parallel.planning.planner import Allows, plan_parallel, shards_to_time
from perfkit.layer_parallel.rank_probe import probe_ranks
from perfkit.layer_parallel.runtime.rank_sync import from_everyone
from perfkit.layer_parallel.shard_timing import ShardTimer, update_bandwidth
from perfkit.recompute.step_tracing import trace_training_step

Result = TypeVar("Result")
# The host's time in the runtime's rules for one op, and in Lightning's loop for one batch.
_KERNEL_OVERHEAD_MS, _STEP_OVERHEAD_MS = 0.05, 1.0
# The least of a layer's many timings is partly luck, and a split must gain more than that.
_DOUBT = 0.05


class _PlanningFailed(Exception):
    pass


def _together(action: Callable[[], Result]) -> Result:
    """Rank 0's result. A failure on any rank is raised on all, so that none is left waiting."""
    result, fault = None, None
    try:
        result = action()
    except Exception as error:
        # A dry run that changed the user's state ends the fit. After other faults, training can go on.
        fault = (
            error
            if isinstance(error, UnrepeatableStep)
            else _PlanningFailed(f"{type(error).__name__}: {error}")
        )
    answers = from_everyone((result if dist.get_rank() == 0 else None, fault))
    if faults := [fault for _, fault in answers if fault]:
        raise faults[0]
    return answers[0][0]


def find_plan(trainer: Any, batch: Any, batch_idx: int, obstacle: str | None) -> ParallelPlan | None:
    """The same on every rank. None stands for plain data parallelism. An `obstacle` keeps weights whole."""
    if trainer.world_size == 1:
        return None
    # Splits pay by the traffic that they save, and a whole weight's gradient travels anyway.
    reason = f"Weights stay whole on every rank, because {obstacle}."
    if obstacle is None:
        try:
            return _search(trainer, batch, batch_idx)
        except _PlanningFailed as fault:
            reason = f"This step could not be planned ({fault})."
    warnings.warn(
        f'plan="auto" splits every layer by sample, as DDP does. {reason} Give a mapping to split it '
        "otherwise.",
        PerfkitWarning,
        stacklevel=2,
    )
    return None


def _search(trainer: Any, batch: Any, batch_idx: int) -> ParallelPlan:
    device, rank, world = trainer.strategy.root_device, trainer.global_rank, trainer.world_size
    allows, timer = _what_runs(trainer.lightning_module), ShardTimer(device)

    def trace() -> Any:
        step = trace_training_step(trainer, batch, batch_idx)
        return layers_of(step, batch_size=layers_of(step).batch_size * world) if rank == 0 else None

    network = _together(trace)
    shards = shards_to_time(network, world, allows)
    # All ranks measure at once, as they will compute at once. One layer's shards compete, so one rank
    # times them all.
    own = set(list(dict.fromkeys(shard.whole for shard in shards))[rank::world])
    _together(lambda: timer.times([shard for shard in shards if shard.whole in own]) and None)
    machine = dataclasses.replace(
        probe_ranks(device, _together(lambda: _layer_pass_ms(network, world, timer) if rank == 0 else 0.0)),
        doubt=_DOUBT,
        update_bandwidth=_together(
            lambda: next((update_bandwidth(o, device) for o in trainer.optimizers), None)
        ),
        kernel_overhead_ms=_KERNEL_OVERHEAD_MS,
        step_overhead_ms=_STEP_OVERHEAD_MS,
    )
    return _together(lambda: plan_parallel(network, machine, timer, allows=allows) if rank == 0 else None)  # type: ignore[return-value]


def _layer_pass_ms(network: Network, world: int, timer: ShardTimer) -> float:
    """The mean time of a layer's forward or backward under data parallelism."""
    times = timer.times(shards_to_time(network, world, lambda *_: False))
    finite = [time.ms for time in times.values() if math.isfinite(time.ms)]
    return sum(finite) / max(1, 2 * sum(bool(shard.kernel.filters) for shard in times))


def _what_runs(model: nn.Module) -> Allows:
    modules = dict(model.named_modules())

    def allows(key: LayerKey, split: Split) -> bool:
        """Other modes pad in an op of their own, at home."""
        return getattr(modules.get(key[0]), "padding_mode", "zeros") == "zeros"

    return allows
