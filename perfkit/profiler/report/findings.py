"""A few plain sentences about a fit. Each carries its figure. `profiler/advice/` adds what to do."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from perfkit.formats.sizes import MIB, format_size
from perfkit.formats.step_profile import Finding, ModuleCost, OutOfMemory

MOST_FINDINGS = 5
Weighted = Iterator[tuple[float, Finding]]  # with the share of time or memory that is at stake

_HOOK_TIMES = '`Trainer(profiler="simple")` times each hook.'
# For a part of the step: from which share on it is worth a word, what it does, and where to look.
_PARTS = {
    "data": (0.1, "waits for data", ""),
    "transfer": (0.15, "moves the batch to the device, or runs the transfer hooks", ""),
    "waiting": (
        0.2,
        "waits for the pipeline's other stages",
        "`print(trainer.strategy.plan)` shows the split.",
    ),
    "optimizer": (0.25, "is the optimizer's", ""),
    "other": (0.25, "goes to callbacks, logging and the loop", _HOOK_TIMES),
}
# The same for a part of the fit, which must also last some seconds.
_FIT_PARTS = {
    "startup": (0.3, 5.0, "start-up", _HOOK_TIMES),
    "validation": (0.2, 0.5, "validation", ""),
    "saving": (0.1, 0.5, "saving checkpoints", ""),
}
_WORTH_SAVING_MIB = 32


def find(
    figures: Mapping[str, float],
    mean_parts: Mapping[str, float],
    modules: Sequence[ModuleCost],
    ranks_share_batch: bool = False,
) -> list[Finding]:
    """Returns the findings with the most time or memory at stake, the largest first.

    `figures` are the summary's without their prefix, `gradients_mib`, and `frozen_mib` for the frozen
    weights in float32.
    """
    if not figures.get("step_ms") or not sum(mean_parts.values()):
        return []
    found = [
        *_of_the_sample(figures),
        *_of_the_step(figures, mean_parts),
        *_of_the_ranks(figures, ranks_share_batch),
        *_of_the_modules(mean_parts, modules),
        *_of_the_memory(figures),
        *_of_the_fit(figures),
    ]
    return [finding for _, finding in sorted(found, key=lambda entry: -entry[0])[:MOST_FINDINGS]]


def growth_finding(device: str, bytes_per_step: float, steps: int) -> Finding:
    return Finding(
        topic="growth",
        text=f"Memory on {device} grows by {format_size(bytes_per_step)} a step, and has for {steps} steps.",
        advice="Look for tensors that are kept from each step, in a list or a running sum without .detach().",
    )


def retries_finding(retries: int) -> Finding:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    advice = "`export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` rules out fragmentation as the cause."
    return Finding(
        topic="allocator_retries",
        text=f"CUDA's allocator ran short and had to retry {retries} time{'s' * (retries != 1)}, "
        "which stalls the device.",
        advice="" if "expandable_segments" in settings else advice,
    )


def out_of_memory_finding(census: OutOfMemory, advice: str) -> Finding:
    devices = [device for device in census.held if device != "cpu"] or list(census.held)
    text = "Memory ran out" + (f" in {census.module}." if census.module else ".")
    if devices:
        device = max(devices, key=lambda name: sum(holder.nbytes for holder in census.held[name]))
        top, total = census.held[device][0], sum(holder.nbytes for holder in census.held[device])
        text += f" Of {format_size(total)} on {device}, the most was {top.what}: {format_size(top.nbytes)}."
        if top.what == "the model's attributes":
            advice = "Look for tensors that the model keeps from each step."
    return Finding(topic="out_of_memory", text=text, advice=advice)


def _of_the_sample(figures: Mapping[str, float]) -> Weighted:
    if figures.get("steady_batches") == 0:
        text = (
            f"No batch of {figures['batches']:,.0f} was steady: each was warm-up, planning or a sample of "
            "the memory, so the times are too high."
        )
        yield math.inf, Finding(topic="unsteady", text=text, advice="Profile a longer fit.")


def _of_the_step(figures: Mapping[str, float], parts: Mapping[str, float]) -> Weighted:
    step_ms = sum(parts.values())
    for part, (least, doing, advice) in _PARTS.items():
        if (share := parts.get(part, 0.0) / step_ms) >= least:
            text = f"{share:.0%} of the step {doing} ({parts[part]:,.1f} of {step_ms:,.1f} ms on average)."
            yield share, Finding(topic=part, text=text, advice=advice)
    if (share := (parts["forward"] + parts["backward"]) / step_ms) >= 0.7:
        text = f"{share:.0%} of the step is forward and backward"
        text += f", at {figures['mfu']:.1%} of the devices' peak." if "mfu" in figures else "."
        yield 0.05, Finding(topic="compute", text=text)
    ratio = figures["step_p95_ms"] / figures["step_ms"]
    if ratio >= 2 and figures["steady_batches"] >= 40:
        text = f"One step in 20 takes {ratio:.1f}× as long as the median, or longer."
        advice = "See which part of time/* jumps: the loader, uneven batches or another job on the machine."
        yield (1 - figures["step_ms"] / step_ms) / 2, Finding(topic="uneven", text=text, advice=advice)


def _of_the_ranks(figures: Mapping[str, float], share_batch: bool) -> Weighted:
    """Ranks wait for each other, so their steps are equally long, and a slow one shows in its parts.

    The others wait in backward, or in forward where DDP shares buffers. So the loader is asked first.
    Ranks that share a batch wait all through forward, so that says nothing of them.
    """
    ranks = [match[1] for key in figures if (match := re.fullmatch(r"rank(\d+)/step_ms", key))]
    for parts, doing, advice in (
        (("data", "transfer"), "getting its batch", "Check that rank's loader, disk and share of the cores."),
        (("other",), "in callbacks and logging", "Look for work that only this rank does."),
        (
            ("forward", "optimizer"),
            "in forward and the optimizer",
            "Check that rank's share of the work, and its device for throttling or another job.",
        ),
    ):
        ms = {rank: sum(figures[f"rank{rank}/{part}_ms"] for part in parts) for rank in ranks}
        if len(ms) < 2 or (share_batch and "forward" in parts):
            return
        slow, fast = max(ms, key=ms.__getitem__), min(ms, key=ms.__getitem__)
        excess, step_ms = ms[slow] - ms[fast], figures[f"rank{slow}/step_ms"]
        if 0.15 * step_ms <= excess < step_ms and excess >= 1:
            text = (
                f"Rank {slow} is {step_ms / (step_ms - excess):.1f}× slower than rank {fast}: "
                f"it spends {excess:,.1f} ms more of each step {doing}."
            )
            yield 1 + excess / step_ms, Finding(topic="straggler", text=text, advice=advice)
            return


def _of_the_modules(parts: Mapping[str, float], modules: Sequence[ModuleCost]) -> Weighted:
    total_ms, layers = sum(cost.ms for cost in modules), [cost for cost in modules if cost.name]
    if not total_ms or not layers:
        return
    computing = (parts["forward"] + parts["backward"]) / sum(parts.values())
    top = max(layers, key=lambda cost: cost.ms)
    kinds: Counter[str] = Counter()
    for cost in layers:
        kinds[cost.kind] += cost.ms  # type: ignore[assignment]
    ((kind, kind_ms),) = kinds.most_common(1)
    if (share := top.ms / total_ms) >= 0.25:
        text = f"{top.name} ({top.kind}) takes {share:.0%} of forward and backward, {top.ms:,.1f} ms."
        yield share * computing / 2, Finding(topic="module", text=text)
    elif (share := kind_ms / total_ms) >= 0.3:
        count = sum(cost.kind == kind for cost in layers)
        text = f"The {count} {kind} modules take {share:.0%} of forward and backward, {kind_ms:,.1f} ms."
        yield share * computing / 2, Finding(topic="module", text=text)
    if (share := computing * sum(cost.recompute_ms for cost in modules) / total_ms) >= 0.05:
        text = f"{share:.0%} of the step recomputes activations."
        yield share, Finding(topic="recompute", text=text)


def _of_the_memory(figures: Mapping[str, float]) -> Weighted:
    peak, activations = figures.get("peak_mib", 0), figures.get("activation_mib", 0)
    if peak and activations >= max(_WORTH_SAVING_MIB, 0.4 * peak) and "recompute_ms" not in figures:
        text = f"{activations / peak:.0%} of the peak of {format_size(peak * MIB)} is activations."
        yield activations / peak / 4, Finding(topic="activations", text=text)
    elif peak and (gradients := figures.get("gradients_mib", 0)) >= max(_WORTH_SAVING_MIB, 0.15 * peak):
        text = f"The gradients are {gradients / peak:.0%} of the peak of {format_size(peak * MIB)}."
        yield gradients / peak / 2, Finding(topic="gradients", text=text)
    if (frozen := figures.get("frozen_mib", 0)) >= max(_WORTH_SAVING_MIB, peak / 4) and peak:
        text = f"{frozen / peak:.0%} of the peak of {format_size(peak * MIB)} is frozen weights in float32."
        yield frozen / peak, Finding(topic="frozen", text=text)
    validation = figures.get("validation_peak_mib", 0)
    if peak and validation >= max(1.1 * peak, peak + 1):
        text = (
            f"Validation peaks at {format_size(validation * MIB)}, {validation / peak:.1f}× training's peak."
        )
        yield 1 - peak / validation, Finding(topic="validation_memory", text=text)


def _of_the_fit(figures: Mapping[str, float]) -> Weighted:
    for part, (least, least_s, name, advice) in _FIT_PARTS.items():
        seconds = figures.get(f"{part}_s", 0)
        if seconds >= least_s and (share := seconds / figures["fit_s"]) >= least:
            text = f"{share:.0%} of the fit goes to {name} ({seconds:,.1f} of {figures['fit_s']:,.1f} s)."
            yield share, Finding(topic=part, text=text, advice=advice)
