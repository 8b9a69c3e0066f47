"""What Hugging Face models collect from their blocks by hooks: hidden states, attentions, router logits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]


def with_captures(call: Call, run_event: Callable[[Call], Any]) -> Any:
    """Makes what a unit's hooks collect a part of its result, so that it can cross a cut."""
    active = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    collector = (active and active.get()) or {}
    lists = {key: items for key, items in collector.items() if isinstance(items, list)}
    if not lists:
        return run_event(call)

    def call_and_take(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, list[Any]]]:
        lengths = {key: len(items) for key, items in lists.items()}
        result, taken = call(*args, **kwargs), {}
        for key, items in lists.items():
            taken[key], items[lengths[key] :] = items[lengths[key] :], []
        return result, taken

    result, taken = run_event(call_and_take)
    for key, items in taken.items():
        lists[key] += items
    return result
