"""Brings an op's operands together when they sit on different devices.

Where the op runs depends on its operands alone, so that `torch.utils.checkpoint` gets the same
answer when it reruns the code on another thread:

1. An op that writes to, or makes a view of, an operand runs where that operand is.
2. Otherwise it runs where its weight lives, unless that weight is tied.
3. Otherwise the largest operand stays. Among equals, the device that the model reaches later wins.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfkit._torch.autograd import redispatch_backward
from perfkit._torch.dispatch import function_modes, pop_function_mode, push_function_mode
from perfkit._torch.tensors import CAN_ASSIGN_DATA, base_of, is_alias_of, pack_padded_sequence, weak_ref
from perfkit.core.devices import CPU

_BACKWARD = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})
# These already accept operands on different devices.
_ANY_DEVICE = frozenset(
    [
        "to",
        "type_as",
        "copy_",
        "_foreach_copy_",
        "_copy_from",
        "set_",
        "__set__",
        "view_as",
        "expand_as",
        "reshape_as",
        "resize_as_",
        "is_set_to",
        "is_same_size",
        CAN_ASSIGN_DATA,
        "_parse_to",
        "module_load",
    ]
)
_AUGMENTED = frozenset(
    f"__{name}__"
    for name in [
        "setitem",
        "iadd",
        "isub",
        "imul",
        "idiv",
        "itruediv",
        "ifloordiv",
        "imod",
        "ipow",
        "iand",
        "ior",
        "ixor",
        "ilshift",
        "irshift",
    ]
)
_RESHAPES_IN_PLACE = frozenset(["squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"])
_WRITES_NO_VALUES = frozenset(["requires_grad_", "detach_", "share_memory_", "rename_"])
# The position of the operand that is viewed, or written although the name does not say so.
_ANCHORS = {"__getitem__": 0, "narrow": 0, "tensor_split": 0, "batch_norm": 1, "instance_norm": 1}
# These read their second argument, a row of lengths or positions, on the host.
_HOST_LENGTHS = frozenset(
    ["_pack_padded_sequence", "_pad_packed_sequence", "tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu"]
)
_SHORT = 16
_SET_DATA = vars(torch.Tensor.__base__)["data"].__set__


@functools.cache
def _names_a_write(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _WRITES_NO_VALUES
    return in_place or name in _AUGMENTED


def _holds_tensors(value: Any) -> bool:
    # A long list of numbers, on its way into `torch.tensor`, is not worth reading.
    return isinstance(value, list | tuple) and (len(value) <= _SHORT or isinstance(value[0], Tensor))


def _direct_operands(values: Sequence[Any]) -> list[Tensor]:
    """Returns the tensors that `_run_on` can move: the arguments, and the items of a list argument.

    `core.trees.tensors_among` would also open dicts. `Tensor.__deepcopy__` takes its memo as an argument, so
    each copy would be drawn to the device of the largest tensor copied before it.
    """
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif _holds_tensors(value):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _share_memory(one: Tensor, other: Tensor) -> bool:
    bases = [tensor if base_of(tensor) is None else base_of(tensor) for tensor in (one, other)]
    return bases[0] is bases[1] or (one.device == other.device and is_alias_of(one, other))


def _share_wrapped(target: Tensor, source: Tensor) -> None:
    """Completes `target.data = source` for a wrapper subclass, whose inner tensors it leaves unchanged."""
    if type(target) is type(source) and hasattr(source, "__tensor_flatten__"):
        for name in source.__tensor_flatten__()[0]:
            setattr(target, name, getattr(source, name))


def _seeds_at_roots(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Moves each gradient that starts a backward pass, such as a `vjp` cotangent, to its output's device."""
    for name in ("grad_outputs", "grad_tensors", "gradient"):
        if (seeds := kwargs.get(name)) is not None and args:
            pairs = zip(
                *([part] if isinstance(part, Tensor) else part for part in (args[0], seeds)), strict=False
            )
            moved = [
                s.to(r.device) if isinstance(r, Tensor) and isinstance(s, Tensor) else s for r, s in pairs
            ]
            if isinstance(seeds, Tensor) or len(moved) == len(seeds):
                return kwargs | {name: moved[0] if isinstance(seeds, Tensor) else tuple(moved)}
    return kwargs


class OperandMover(TorchFunctionMode):
    """A torch function mode under which ops accept operands from different devices."""

    def __init__(self) -> None:
        super().__init__()
        self._rank: dict[torch.device, int] = {}
        self._tied: Collection[int] = ()
        self._host_holds_data = False
        self._copies: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = []

    def configure(
        self, devices: Sequence[torch.device], tied: Collection[int], others: Collection[torch.device] = ()
    ) -> None:
        """Sets the devices in use, in the order that the model reaches them.

        `tied` holds the ids of tied weights, and `others` the devices that the model has left.
        """
        self._host_holds_data = CPU in devices or CPU in others
        self._rank = {device: rank for rank, device in enumerate(devices)}
        self._tied = tied
        self._copies = []

    def leave(self) -> None:
        """Ends the mode, also from under modes that were entered after it."""
        stack = function_modes()
        if self in stack:
            above = [pop_function_mode() for _ in stack[stack.index(self) :]][:-1]
            for mode in reversed(above):
                push_function_mode(mode)

    def bring_input(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copies a module's input to its device. A later write to either tensor reaches the other."""
        # A tensor on none of the devices is on the host on purpose, and moves only if an op needs it to.
        if tensor.device == device or tensor.device not in self._rank:
            return tensor
        copy = tensor.to(device)
        if not torch.compiler.is_compiling():
            alive = [(one, other) for one, other in self._copies if one() is not None and other() is not None]
            self._copies = [*alive, (weak_ref(tensor), weak_ref(copy))]
        return copy

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in _BACKWARD:
            # A plain call would switch the mode off for the user's code that backward runs.
            with self:
                return redispatch_backward(func, types, args, _seeds_at_roots(args, kwargs))
        operands = _direct_operands((*args, *kwargs.values()))
        mixed = len(operands) > 1 and len({operand.device for operand in operands}) > 1
        mixed = mixed or func is pack_padded_sequence  # A hook may have taken its lengths off the host.
        if len(operands) == 2 and not mixed and func == _SET_DATA:
            _share_wrapped(*operands)
        if not mixed and not self._copies:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        written = _direct_operands([kwargs.get("out")])
        if not written and (_names_a_write(name) or kwargs.get("inplace")):
            written = _direct_operands(args[:1]) or operands[:1]
        if not mixed or name in _ANY_DEVICE:
            result = func(*args, **kwargs)
        elif name.startswith("_foreach_") and len({tensor.device for tensor in args[0]}) > 1:
            return self._one_by_one(func, types, args, kwargs)
        else:
            device = self._choose(name, args, kwargs, operands, written)
            result = self._run_on(device, func, name, args, kwargs)
        for tensor in written if self._copies else ():
            reshape = (
                (lambda partner: func(partner, *args[1:], **kwargs)) if name in _RESHAPES_IN_PLACE else None
            )
            self._pass_on_write(tensor, self._copies, reshape)
        return result

    def _choose(
        self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor], written: list[Tensor]
    ) -> torch.device:
        if written:
            return written[0].device
        anchor = 1 if name == "embedding" and kwargs.get("max_norm") is not None else _ANCHORS.get(name)
        if anchor is not None and anchor < len(args) and isinstance(args[anchor], Tensor):
            return args[anchor].device

        def claim(operand: Tensor) -> tuple[bool, int, int, int]:
            base = operand if base_of(operand) is None else base_of(operand)
            weight = isinstance(base, nn.Parameter) and (-1 if id(base) in self._tied else 1)
            rank = self._rank.get(operand.device, -1)
            return rank >= 0, weight if operand.dim() else -1, operand.numel(), rank

        return max(operands, key=claim).device

    def _run_on(
        self, device: torch.device, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        copies: dict[int, Tensor] = {}

        def bring(value: Any) -> Any:
            if _holds_tensors(value):
                items = [bring(item) if isinstance(item, Tensor) else item for item in value]
                if all(new is old for new, old in zip(items, value, strict=True)):
                    return value
                return items if isinstance(value, list) else tuple(items)
            if not isinstance(value, Tensor) or value.device == device:
                return value
            if value.device == CPU and value.dim() == 0 and not self._host_holds_data:
                return value  # A plain number, which every device takes as it is.
            if id(value) not in copies:
                copies[id(value)] = value.to(device)
            return copies[id(value)]

        lengths = args[1] if name in _HOST_LENGTHS and len(args) > 1 else None
        if isinstance(lengths, Tensor) and lengths.dtype == torch.int64:
            args = (bring(args[0]), lengths.cpu(), *map(bring, args[2:]))
        else:
            args = tuple(map(bring, args))
        kwargs = {key: bring(value) for key, value in kwargs.items()}
        copies.clear()  # `bring` refers to itself, so it would hold them until a garbage collection.
        return func(*args, **kwargs)

    def _one_by_one(self, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a `_foreach_` op over several devices one tensor at a time, as for an average of weights."""

        def at(index: int, value: Any) -> Any:
            return [value[index]] if isinstance(value, list | tuple) else value

        results = [
            self.__torch_function__(
                func, types, [at(index, arg) for arg in args], {k: at(index, v) for k, v in kwargs.items()}
            )
            for index in range(len(args[0]))
        ]
        return None if results[0] is None else tuple(result[0] for result in results)

    def _pass_on_write(
        self,
        written: Tensor,
        pairs: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]],
        reshape: Callable[[Tensor], Any] | None,
    ) -> None:
        for pair in pairs:
            one, other = pair[0](), pair[1]()
            if one is None or other is None:
                continue
            for source, partner in ((one, other), (other, one)):
                if source is written if reshape else _share_memory(source, written):
                    reshape(partner) if reshape else partner.copy_(source)
                    self._pass_on_write(partner, [rest for rest in pairs if rest is not pair], reshape)
                    break
