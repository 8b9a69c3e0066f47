"""Puts a chosen mix into figures and words: the `MemoryPlan`, and the refusal where nothing fits."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from perfkit.errors import BudgetError
from perfkit.formats.checkpoint_plan import split_key
from perfkit.formats.memory_plan import BudgetPoint, MemoryPlan, Mix, Saving, Technique
from perfkit.formats.sizes import format_size
from perfkit.memory.budget import as_argument
from perfkit.memory.mix_estimates import MixEstimate, MixEstimates
from perfkit.memory.replanning import NewPlan
from perfkit.recompute.planning.planner import Solution
from perfkit.recompute.planning.problem import NBYTES, OFFLOADED, ON_DEMAND, ONCE

_MOST_NAMED = 4
_NAMES = {"offload": "offload of the optimizer's state"}  # Its obstacles do not stop that of activations.
_FIELDS: dict[Technique, tuple[str, ...]] = {
    "tiled_loss": ("tiled_loss",),
    "microbatches": ("microbatch_rows", "other_draws"),
    "recompute": (),
    "release_gradients": ("release_gradients",),
    "step_in_backward": ("step_in_backward",),
    "shard_optimizer": ("shard_optimizer",),
    "offload": ("offload",),
}


def memory_plan(
    new: NewPlan,
    mix: Mix,
    estimates: MixEstimates,
    obstacles: Mapping[Technique, str],
    others: Iterable[MixEstimate],
) -> MemoryPlan:
    """`others` are the mixes to draw on the curve."""
    room, planner, chosen = new.room, new.planner, estimates.of(mix)
    peaks = planner.device_peaks(planner.following(new.plan.drops))
    device = max(peaks, key=lambda each: room.whole_peak(each, peaks[each]))
    peak, plain = room.whole_peak(device, peaks[device]), estimates.of(Mix())
    limit = room.ceiling(device)
    return MemoryPlan(
        model=new.plan.model,
        limit_bytes=None if room.budget.least or not np.isfinite(limit) else int(limit),
        peak_bytes=peak,
        plain_parts=_parts(plain),
        plain_step_ms=estimates.plain_step_ms,
        mix=mix,
        savings=_savings(new, chosen, estimates, peak),
        curve=_curve([plain, chosen, *others]),
        notes=[
            *(f"{_NAMES.get(name, name)} is not used, because {why}" for name, why in obstacles.items()),
            *new.plan.notes,
        ],
        checkpointing=new.plan,
    )


def _savings(new: NewPlan, chosen: MixEstimate, estimates: MixEstimates, peak: int) -> list[Saving]:
    """Adds the techniques one by one. Gradients come last, since they make the peak once the rest is gone."""
    mix, plan, so_far = chosen.mix, new.plan, estimates.of(Mix())
    added_ms = dict(chosen.added_ms)
    if plan.recompute or plan.compiler_budget is not None:
        added_ms["recompute"] = plan.recompute_ms * chosen.count
    if plan.offloaded:
        added_ms["offload"] = added_ms.get("offload", 0.0) + plan.offload_ms * chosen.count
    used = [technique for technique in _FIELDS if technique in added_ms]
    savings, before = [], so_far.whole_peak(so_far.plain_peaks)
    for at, technique in enumerate(used):
        so_far = estimates.of(
            so_far.mix.model_copy(update={name: getattr(mix, name) for name in _FIELDS[technique]})
        )
        if technique == used[-1]:
            after = peak
        elif "recompute" in used[: at + 1]:
            after = so_far.whole_peak(
                so_far.peaks_of(so_far.planner.following(plan.recompute))
            )  # without what is offloaded
        else:
            after = so_far.whole_peak(so_far.plain_peaks)
        savings.append(Saving(technique=technique, saved_bytes=before - after, added_ms=added_ms[technique]))
        before = after
    return savings


def _static_parts(estimate: MixEstimate, device: str) -> Counter[str]:
    room = estimate.room
    costs = room.costs
    return Counter(
        {
            "weights": costs.weights[device],
            "optimizer state": costs.optimizer_state[device],
            "gradients": costs.gradients[device],
            "batch": room.batch_bytes[device],
            "callbacks and libraries": room.other_bytes(device),
        }
    )


def _parts(estimate: MixEstimate) -> dict[str, int]:
    """Returns what the peak without recompute consists of, largest first."""
    peaks, room = estimate.plain_peaks, estimate.room
    device = max(peaks, key=lambda each: room.whole_peak(each, peaks[each]))
    parts, column = _static_parts(estimate, device), estimate.devices.index(device)
    if (at_the_update := room.costs.optimizer_workspace[device]) > peaks[device]:
        gradients = estimate.holdings.gradients.trainable[device]
        parts.update({"gradients": gradients, "workspaces": at_the_update - gradients})
    else:
        moment = np.sum(list(estimate.parts.values()), axis=0)[:, column].argmax()
        parts.update({name: int(levels[moment, column]) for name, levels in estimate.parts.items()})
    return {name: size for name, size in parts.most_common() if size > 0}


def _curve(estimates: list[MixEstimate]) -> list[BudgetPoint]:
    points = []
    for each in estimates:
        mix, ms = each.mix, sum(each.added_ms.values())
        found: list[tuple[dict[str, int], float, list[Technique]]] = [(each.plain_peaks, 0.0, [])]
        for plan in each.planner.curve[1:] if each.has_planner else []:
            found.append((each.peaks_of(plan), plan.ms * each.count, _techniques_in(plan)))
        for peaks, more_ms, more in found:
            techniques = [*dict.fromkeys((*mix.techniques, *more))]
            figures = {"peak_bytes": each.whole_peak(peaks), "added_ms": ms + more_ms}
            points.append(BudgetPoint(**figures, techniques=techniques, exactness=mix.exactness))  # type: ignore[arg-type]
    kept: list[BudgetPoint] = []
    for point in sorted(points, key=lambda point: (point.added_ms, len(point.techniques), point.peak_bytes)):
        if not kept or point.peak_bytes < kept[-1].peak_bytes:
            kept.append(point)
    return kept


def _techniques_in(solution: Solution) -> list[Technique]:
    names: dict[int, Technique] = {OFFLOADED: "offload", ONCE: "recompute", ON_DEMAND: "recompute"}
    return [*dict.fromkeys(name for state, name in names.items() if state in solution.states)]


def refusal(
    leanest: MixEstimate, obstacles: Mapping[Technique, str], saved_by_functions: Counter[str]
) -> BudgetError | None:
    """Returns why not even this mix fits, or None if it does, however narrowly."""
    room, least = leanest.room, leanest.planner.least
    peaks = leanest.peaks_of(least)
    if (device := room.overfull_device(peaks)) is None:
        return None
    peak, parts = peaks.get(device, 0), _static_parts(leanest, device)
    parts["the step itself"] = room.whole_peak(device, peak) - parts.total()
    listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.most_common() if size > 0)
    asked = f"{room.budget} cannot be met" if room.budget.max_bytes else "The step cannot fit in memory"
    needed = room.least_limit(device, peak)
    used = ", ".join(dict.fromkeys((*leanest.mix.techniques, *_techniques_in(least), "recompute")))
    sentences = [
        f"{asked} on {device}, where the limit is {format_size(room.hard_limit(device))}.",
        f'It needs at least max_memory="{as_argument(needed)}", with {used}: {listed}.',
        _listing("Of what the step keeps for backward, most is in", _kept_by_module(leanest, least.states)),
        _listing("Recompute cannot drop what these custom Functions save:", +saved_by_functions, sizes=False),
        *(
            f"{_NAMES.get(name, name)} could lower it, but {why}."
            for name, why in obstacles.items()
            if "no large" not in why
        ),
        _lack_of_host_memory(leanest),
        room.remedies(peak + room.batch_bytes[device]),
    ]
    if parts["weights"] + parts["optimizer state"] + parts["gradients"] > room.hard_limit(device):
        sentences.append("Spread the model over devices (PlacementStrategy, PipelineStrategy or FSDP).")
    return BudgetError(" ".join(filter(None, sentences)), needed)


def _lack_of_host_memory(estimate: MixEstimate) -> str:
    if not estimate.is_linked:
        return ""
    problem, link = estimate.planner.problem, estimate.holdings.link
    room, saved = link.room_bytes if link else 0, problem.model().values[problem.saved, NBYTES].sum()
    lack = f"the host has room for {format_size(room)} of their {format_size(saved)}"
    return f"offload of activations could lower it, but {lack}." if room < saved else ""


def _kept_by_module(estimate: MixEstimate, states: np.ndarray) -> Counter[str]:
    """Repeated blocks count together."""
    kept = Counter[str]()
    graph, saved = estimate.planner.graph, estimate.planner.problem.saved
    for index, value in enumerate(graph.values):
        if saved[index] and not states[index] and value.op is not None:
            module, op, _ = split_key(value.key)[0]
            kept[f"{re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', module) or 'training_step'} ({op})"] += (
                value.nbytes
            )
    return kept


def _listing(opening: str, found: Counter[str], sizes: bool = True) -> str:
    names = [
        f"{name} {format_size(size)}" if sizes else name for name, size in found.most_common(_MOST_NAMED)
    ]
    return f"{opening} {', '.join(names)}." if names else ""
