"""What differs between a run's parameters and plans and the baseline's, a line each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from perfkit.formats.checkpoint_plan import CheckpointPlan, split_key
from perfkit.formats.memory_plan import MemoryPlan
from perfkit.formats.parallel_plan import ParallelPlan
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.sizes import format_size
from perfkit.report.runs import RunRecord
from perfkit.report.tables import one_line

if TYPE_CHECKING:
    from perfkit.formats.plans import Plan

_LONGEST_VALUE, _LONGEST_CELL, _MOST_NAMED = 60, 30, 3


def parameter_differences(run: RunRecord, baseline: RunRecord) -> list[str]:
    return [
        f"{one_line(key)}: {_change(*_readable(key, [baseline, run]))}"
        for key in sorted({*run.params, *baseline.params}, key=_seeds_last)
        if run.params.get(key) != baseline.params.get(key)
    ]


def varying_parameters(runs: Sequence[RunRecord]) -> list[str]:
    """The parameters that differ between runs. A run that never trained lacks them all, so has no say."""
    trained = [run for run in runs if run.has_steps] or runs
    keys = {key for run in trained for key in run.params}
    varying = (key for key in keys if len({run.params.get(key) for run in trained}) > 1)
    return sorted(varying, key=_seeds_last)


def _seeds_last(key: str) -> tuple[bool, str]:
    """Runs that set no seed all differ in it, which says least about them."""
    return key in ("seed", "torch_seed"), key


def parameter_cells(runs: Sequence[RunRecord], key: str) -> list[str]:
    shown = _readable(key, runs)
    values = [value for value in shown if value is not None]
    texts = dict(zip(values, _where_they_differ(values, _LONGEST_CELL), strict=True))
    return ["-" if value is None else texts[value] for value in shown]


def _readable(key: str, runs: Sequence[RunRecord]) -> list[str | None]:
    """Returns each run's value. A limit's bytes become a size, unless two would then look alike."""
    values = [run.params.get(key) for run in runs]
    if key != "max_memory":
        return values
    sizes = [format_size(int(it)) if it and it.isdecimal() and len(it) < 20 else it for it in values]
    return sizes if len(set(sizes)) == len(set(values)) else values


def plan_differences(run: RunRecord, baseline: RunRecord) -> list[str]:
    if "" in run.plans or "" in baseline.plans:
        return []
    lines = []
    for kind in sorted({*run.plans, *baseline.plans}):
        ours, theirs = run.plans.get(kind), baseline.plans.get(kind)
        if isinstance(ours, str) or isinstance(theirs, str):
            continue
        if ours is not None and theirs is not None:
            found = _between(theirs, ours)
        else:
            found = [f"{_outline(theirs)} → {_outline(ours)}"]
        lines += [f"{kind} plan: {one_line(text)}" for text in found]
    return lines


def _outline(plan: Plan | None) -> str:
    if plan is None:
        return "none"
    if isinstance(plan, CheckpointPlan):
        return f"recomputes {_ops(plan.recompute)}, for {plan.share:.2f} of the activation peak"
    if isinstance(plan, MemoryPlan):
        return f"{', '.join(plan.techniques) or 'no technique'}, for {_whole_peak(plan)}; {plan.exactness}"
    uses = Counter(_choices(plan).values()).most_common()
    return _some(f"{choice} for {count} layer{'s' * (count > 1)}" for choice, count in uses) or "empty"


def _between(old: Plan, new: Plan) -> list[str]:
    if isinstance(old, CheckpointPlan) and isinstance(new, CheckpointPlan):
        lines = _recompute_changes(old, new)
        return [f"{old.share:.2f} → {new.share:.2f} of the activation peak", *lines] if lines else []
    if isinstance(old, MemoryPlan) and isinstance(new, MemoryPlan):
        return _technique_changes(old, new)
    before, after = _choices(old), _choices(new)
    changes = [
        f"{layer or '(root)'}: {_change(before.get(layer), after.get(layer))}"
        for layer in after | before
        if before.get(layer) != after.get(layer)
    ]
    return (
        [f"differs in {len(changes)} of {len(after | before)} layers ({_some(changes)})"] if changes else []
    )


def _whole_peak(plan: MemoryPlan) -> str:
    return f"{format_size(plan.peak_bytes)} ({plan.share:.2f} of plain)"


def _technique_changes(old: MemoryPlan, new: MemoryPlan) -> list[str]:
    more = [name for name in new.techniques if name not in old.techniques]
    fewer = [name for name in old.techniques if name not in new.techniques]
    lines = [f"also uses {', '.join(more)}"] if more else []
    if fewer:
        lines.append(f"no longer uses {', '.join(fewer)}")
    before, after = _settings(old.mix.model_dump()), _settings(new.mix.model_dump())
    lines += [
        f"{name}: {_change(before[name], value)}"
        for name, value in after.items()
        if before.get(name, value) != value and name not in (*more, *fewer)
    ]
    lines += _recompute_changes(old.checkpointing, new.checkpointing)
    if old.exactness != new.exactness:
        lines.append(f"results: {old.exactness} → {new.exactness}")
    return [f"{_whole_peak(old)} → {_whole_peak(new)}", *lines] if lines else []


def _settings(fields: Mapping[str, Any], prefix: str = "") -> dict[str, object]:
    """Returns the fields that are set, by their dotted names."""
    found: dict[str, object] = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            found |= _settings(value, f"{prefix}{name}.")
        elif value is not None:
            found[prefix + name] = value
    return found


def _recompute_changes(old: CheckpointPlan, new: CheckpointPlan) -> list[str]:
    more = [key for key in new.recompute if key not in old.recompute]
    fewer = [key for key in old.recompute if key not in new.recompute]
    held = sum(old.recompute.get(key, hold) != hold for key, hold in new.recompute.items())
    lines = [f"also recomputes {_ops(more)}"] if more else []
    if fewer:
        lines.append(f"no longer recomputes {_ops(fewer)}")
    if held:
        lines.append(f"holds {held} of the recomputed values differently")
    if set(old.offloaded) != set(new.offloaded):
        lines.append(
            f"offloaded activations: {format_size(old.offloaded_bytes)} → {format_size(new.offloaded_bytes)}"
        )
    if old.compiler_budget != new.compiler_budget:
        lines.append(f"compiler budget: {_change(old.compiler_budget, new.compiler_budget)}")
    return lines


def _choices(plan: Plan) -> dict[str, str]:
    """Each layer's device or split."""
    if isinstance(plan, ParallelPlan):
        return {layer.name: str(layer.split) for layer in plan.layers}
    assert isinstance(plan, PlacementPlan)
    # The ranks of a pipeline may each call their device "cpu".
    names = [
        name if plan.devices.count(name) == 1 else f"{name} #{at}" for at, name in enumerate(plan.devices)
    ]
    return {
        layer: "+".join(names[at] for at in plan.shards.get(layer, [first]))
        for layer, first in plan.placement.items()
    }


def _ops(keys: Iterable[str]) -> str:
    ops = Counter(split_key(key)[0][1] for key in keys)
    if not ops:
        return "nothing"
    kinds = _some(f"{count} {op}" for op, count in ops.most_common())
    return f"{ops.total()} value{'s' * (ops.total() > 1)} ({kinds})"


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:_MOST_NAMED]) + (", …" if len(listed) > _MOST_NAMED else "")


def _change(old: object, new: object) -> str:
    texts = ["unset" if value is None else str(value) for value in (old, new)]
    return " → ".join(_where_they_differ(texts, _LONGEST_VALUE))


def _where_they_differ(values: Sequence[str], length: int) -> list[str]:
    """Returns values as lines. Long ones are cut around the first place where they differ."""
    texts = [one_line(value) or '""' for value in values]
    same = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))
    if max(map(len, texts), default=0) > length and same > length // 3:
        texts = ["…" + text[same - length // 4 :] for text in texts]
    return [text[:length] + "…" * (len(text) > length) for text in texts]
