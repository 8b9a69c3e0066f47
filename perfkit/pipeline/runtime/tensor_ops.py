"""What code that runs an op on other ranks' tensors needs to know of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from perfkit._torch.tensors import tree_map_only
from perfkit.microbatch.events import OpCall

ALIASES = frozenset({"data", "detach"})
_ALSO_WRITE = frozenset({"__ipow__", "__iand__", "__ixor__", "__imod__", "__ifloordiv__", "__idiv__"})


def target_of(call: OpCall) -> Tensor | None:
    """Returns the operand that the op writes."""
    return call.operands[0] if call.name in _ALSO_WRITE else call.written


def is_foreach(call: OpCall) -> bool:
    return call.name.startswith("_foreach_") and bool(call.args) and isinstance(call.args[0], list | tuple)


def single_calls(call: OpCall) -> list[OpCall]:
    """Returns a foreach op as one call for each entry of its lists, and any other op as it is."""
    if not is_foreach(call):
        return [call]

    def entry(item: Any, at: int) -> Any:
        return [item[at]] if isinstance(item, list | tuple) else item

    return [
        OpCall.of(
            call.name,
            call.func,
            tuple(entry(item, at) for item in call.args),
            {name: entry(item, at) for name, item in call.kwargs.items()},
        )
        for at in range(len(call.args[0]))
    ]


def with_operands(call: OpCall, replacements: Mapping[int, Tensor]) -> OpCall:
    """Returns the call with other tensors in the place of those whose ids are given."""
    if not replacements:
        return call
    args, kwargs = tree_map_only(Tensor, lambda t: replacements.get(id(t), t), (call.args, call.kwargs))
    return OpCall.of(call.name, call.func, args, kwargs)


def result_of_write(call: OpCall) -> Any:
    """Returns what an op that writes gives back, for a rank that skips it."""
    return None if call.name in ("__setitem__", "data=") else target_of(call)
