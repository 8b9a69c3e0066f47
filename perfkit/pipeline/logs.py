"""Gathers what `self.log` and `training_step` give for each micro-batch into one answer for the batch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from perfkit.microbatch.logs import Logged


def merged_logs(logs: Sequence[list[Logged]], samples: Sequence[int]) -> list[Logged]:
    """Reduced as Lightning reduces batches over an epoch: by default, a mean that is weighted by size."""
    groups: dict[tuple[str, int], list[tuple[Logged, int]]] = defaultdict(list)
    for entries, count in zip(logs, samples, strict=True):
        repeats: Counter[str] = Counter()
        for entry in entries:
            repeats[entry.name] += 1
            stated = entry.options.get("batch_size")
            groups[entry.name, repeats[entry.name]].append((entry, count if stated is None else stated))
    merged = []
    for group in groups.values():
        last, values, sizes = group[-1][0], [entry.value for entry, _ in group], [size for _, size in group]
        reduction = last.options.get("reduce_fx", "mean")
        kind = str(getattr(reduction, "__name__", reduction)).lower()
        options = last.options | (
            {} if last.options.get("batch_size") is None else {"batch_size": sum(sizes)}
        )
        if not all(isinstance(value, Tensor | Real) for value in values):
            value = last.value
        elif kind in ("sum", "max", "min"):
            value = {"sum": sum, "max": max, "min": min}[kind](values)  # type: ignore[operator]
        else:
            value = _mean(values, sizes)
        merged.append(last._replace(value=value, options=options))
    return merged


def _mean(values: list[Any], sizes: Sequence[int]) -> Any:
    if all(not isinstance(value, Tensor) and value == values[0] for value in values):
        return values[0]
    if all(isinstance(value, Tensor) and value.dtype.itemsize < 4 for value in values):
        values = [value.float() for value in values]
    return sum(value * size for value, size in zip(values, sizes, strict=True)) / (sum(sizes) or 1)


def merged_outputs(outputs: list[Any], samples: Sequence[int]) -> Any:
    """Numbers are averaged, and tensors and lists with a row for each sample are joined."""
    first = outputs[0]
    if all(isinstance(output, Mapping) for output in outputs):
        keys = dict.fromkeys(key for output in outputs for key in output)
        parts = {
            key: [(o[key], n) for o, n in zip(outputs, samples, strict=True) if key in o] for key in keys
        }
        return {
            key: merged_outputs([o for o, _ in part], [n for _, n in part]) for key, part in parts.items()
        }
    if all(isinstance(output, Tensor) and output.dim() for output in outputs):
        if all(output.shape[1:] == first.shape[1:] for output in outputs):
            return torch.cat(outputs)
    elif all(
        isinstance(output, Real) or (isinstance(output, Tensor) and not output.dim()) for output in outputs
    ):
        return _mean(outputs, samples)
    elif all(isinstance(output, list) for output in outputs):
        return [item for output in outputs for item in output]
    elif all(output is None or (isinstance(output, str) and output == first) for output in outputs):
        return first
    return outputs
