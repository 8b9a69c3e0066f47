"""Makes the stored plan from a planner's solution, and checks that a stored one suits a model."""

from __future__ import annotations

from collections import Counter

import numpy as np
from torch import nn

from perfkit.core.warn import warn
from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import CheckpointPlan, TradeOff, split_key
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.memory.growth import Shapes, growth
from perfkit.recompute.planning.planner import Planner, Solution

_MOST_NAMED = 3
_PROFILE_POINTS = 200


def parameter_count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))


def plan_of(
    planner: Planner, solution: Solution, model: nn.Module, compiler: float | None, plain_bytes: int
) -> CheckpointPlan:
    graph, offload_ms = planner.graph, planner.problem.offload_ms(solution.states)
    return CheckpointPlan(
        model=graph.model,
        parameter_count=parameter_count(model),
        input_shapes=graph.input_shapes,
        plain_activation_bytes=plain_bytes,
        plain_step_ms=sum(op.forward_ms + op.backward_ms for op in graph.ops),
        activation_bytes=solution.activation_bytes,
        recompute_ms=max(0.0, solution.ms - offload_ms),
        offloaded_bytes=planner.problem.offloaded_bytes(solution.states),
        offload_ms=offload_ms,
        plain_profile=_thinned(planner.profile(planner.plain)),
        profile=_thinned(planner.profile(solution)),
        curve=[TradeOff(activation_bytes=p.activation_bytes, recompute_ms=p.ms) for p in planner.curve],
        notes=_notes(planner),
        compiler_budget=compiler,
        recompute={},
    ).dropping(planner.problem.drops_of(solution.states))


def _thinned(levels: np.ndarray) -> list[int]:
    return [int(part.max()) for part in np.array_split(levels, _PROFILE_POINTS) if len(part)]


def _notes(planner: Planner) -> list[str]:
    sizes: Counter[str] = Counter()
    keys: dict[str, list[str]] = {}
    for value in planner.graph.values:
        if value.kept_because:
            sizes[value.kept_because] += value.nbytes
            keys.setdefault(value.kept_because, []).append(value.key)
    return [f"{_some(keys[why])} ({format_size(size)}) kept: {why}" for why, size in sizes.most_common()]


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def differences(plan: CheckpointPlan, model: nn.Module) -> list[str]:
    modules = {path for path, _ in model.named_modules()}
    missing = sorted({split_key(key)[0][0] for key in plan.drops} - modules)
    found = [f"this model has no module {_some(missing)}"] if missing else []
    is_complete = not any(nn.parameter.is_lazy(p) for p in model.parameters())
    if is_complete and plan.parameter_count != parameter_count(model):
        found.append(
            f"that one had {plan.parameter_count:,} parameters, and this has {parameter_count(model):,}"
        )
    return found


def _why_not_offloaded(plan: CheckpointPlan, model: nn.Module) -> str | None:
    if all(weight.is_cpu for weight in model.parameters()):
        return "the weights are in host memory"
    if (free := usable_bytes("cpu", free_bytes("cpu"))) < plan.offloaded_bytes:
        return f"the host has {format_size(free)} free, and they take {format_size(plan.offloaded_bytes)}"
    return None


def check_made_for(plan: CheckpointPlan, model: nn.Module, shapes: Shapes) -> None:
    name = type(model).__name__
    if found := differences(plan, model):
        raise PerfkitError(
            f"The checkpoint plan was made for another model ({plan.model}; this is {name}): "
            f"{'; '.join(found)}. Give budget= or max_memory= in place of plan=, to plan for this one."
        )
    if plan.offloaded and (why := _why_not_offloaded(plan, model)):
        raise PerfkitError(
            f"The plan offloads activations, but {why}. Give max_memory= in place of plan=, to plan anew."
        )
    if plan.model != name:
        warn(f"The checkpoint plan was made for {plan.model}, and is used for {name}, whose layers match.")
    if growth(shapes, plan.input_shapes).most > 1:
        warn(f"The plan was made for inputs {plan.input_shapes}, and needs more memory with {shapes}.")
