"""Folds a model of any size into a few rows that still add up."""

from __future__ import annotations

import re
from collections.abc import Sequence

from perfkit.formats.step_profile import ModuleCost

OUTSIDE = "(outside modules)"
_STANDS_OUT_SHARE, _STANDS_OUT_RATIO = 0.03, 3
# First the indices of repeated blocks, then numbers in names, such as `denselayer12`.
_NUMBERS = (r"(?<![^.])\d+(?![^.])", r"\d+")


def grouped(modules: Sequence[ModuleCost], most: int) -> list[ModuleCost]:
    """Returns rows to show, the slowest first. `blocks.*.mlp ×12` is that module in all twelve blocks."""
    total_ms = sum(cost.ms for cost in modules) or 1
    total_bytes = sum(cost.kept_bytes for cost in modules) or 1

    def weight(costs: Sequence[ModuleCost]) -> float:
        return max(sum(c.ms for c in costs) / total_ms, sum(c.kept_bytes for c in costs) / total_bytes)

    groups = [(cost.name, [cost]) for cost in modules]
    for numbers in _NUMBERS:
        if len(groups) <= most:
            break
        alike: dict[tuple[str, str], list[ModuleCost]] = {}
        for cost in modules:
            alike.setdefault((re.sub(numbers, "*", cost.name), cost.kind), []).append(cost)
        groups = []
        for (pattern, _), costs in alike.items():  # One slow block among many must not vanish in their sum.
            least = max(_STANDS_OUT_SHARE, _STANDS_OUT_RATIO * weight(costs) / len(costs))
            groups += [(cost.name, [cost]) for cost in costs if weight([cost]) >= least]
            groups.append((pattern, [cost for cost in costs if weight([cost]) < least]))
    groups.sort(key=lambda group: -weight(group[1]))
    shown = groups if len(groups) <= most else groups[: most - 1]
    rows = [
        _summed(f"{name} ×{len(costs)}" if len(costs) > 1 else costs[0].name or OUTSIDE, costs[0].kind, costs)
        for name, costs in shown
        if costs
    ]
    rows.sort(key=lambda cost: -cost.ms)
    rest = [cost for _, costs in groups[len(shown) :] for cost in costs]
    return [*rows, _summed(f"({len(rest)} other modules)", "", rest)] if rest else rows


def _summed(name: str, kind: str, costs: Sequence[ModuleCost]) -> ModuleCost:
    figures = ("calls", "forward_ms", "backward_ms", "recompute_ms", "kept_bytes")
    return ModuleCost(name=name, kind=kind, **{f: sum(getattr(cost, f) for cost in costs) for f in figures})
