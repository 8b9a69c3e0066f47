"""Finds a step's *events*: its units' calls, and the ops between them on a weight or an event's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from perfkit._torch.autograd import is_forward_ad_enabled
from perfkit._torch.compiler import never_compiled
from perfkit._torch.dispatch import top_function_mode, without_top_function_mode
from perfkit._torch.tensors import (
    disabled_torch_function,
    make_wrapper,
)
from perfkit.core.rng import Randomness
from perfkit.core.source_lines import refuse_call
from perfkit.core.trees import tensors_among
from perfkit.errors import PerfkitError
from perfkit.microbatch.captures import with_captures
from perfkit.microbatch.units import intercepted

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# They read no value, so any rank can answer them.
SHAPE_QUERIES = frozenset({"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"})

KIND_QUERIES = frozenset(
    {"dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"}
    | {"is_floating_point", "is_complex", "element_size", "get_device"}
)
BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_QUERIES = SHAPE_QUERIES | KIND_QUERIES
_WRITES = frozenset(("__setitem__", "data=", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__"))


@dataclass(frozen=True)
class ModelView:
    """What a run of the step needs to know of the model, which is the same on every rank."""

    units: Mapping[str, nn.Module]
    weights: Mapping[str, Tensor]  # parameters, and the units' buffers
    names: Mapping[int, str]  # of those, and of modules, by id
    modules: Mapping[str, nn.Module]
    device: torch.device
    randomness: Randomness
    filter: Callable[..., Any] | None = None  # `filter(view, call, proceed)` sees each op before a mode does

    @classmethod
    def of(
        cls,
        model: nn.Module,
        units: Mapping[str, nn.Module],
        parameters: Mapping[str, Tensor],
        device: torch.device,
        randomness: Randomness,
        filter: Callable[..., Any] | None = None,
    ) -> ModelView:
        modules, buffers = dict(model.named_modules()), dict(model.named_buffers())
        in_units = {id(buffer) for unit in units.values() for buffer in unit.buffers()} if buffers else ()
        weights = {
            **parameters,
            **{name: buffer for name, buffer in buffers.items() if id(buffer) in in_units},
        }
        names = {id(item): name for items in (modules, weights) for name, item in items.items()}
        return cls(units, weights, names, modules, device, randomness, filter)


class OpCall(NamedTuple):
    """A call of a torch function, of a custom Function ("Name.apply") or of a unit ("its.path()")."""

    name: str
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    operands: list[Tensor]

    @classmethod
    def of(cls, name: str, func: Callable[..., Any], args: Args, kwargs: Kwargs | None = None) -> OpCall:
        return cls(name, func, args, kwargs or {}, tensors_among((args, kwargs)))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def is_unit(self) -> bool:
        return self.name.endswith("()")

    @property
    def written(self) -> Tensor | None:
        """The operand that it writes, as far as its name and arguments tell."""
        name = self.name
        if name in _WRITES or (name[-1] == "_" and name[-2] != "_") or self.kwargs.get("inplace") is True:
            return self.operands[0] if self.operands and name != "requires_grad_" else None
        return out if isinstance(out := self.kwargs.get("out"), Tensor) else None


class MissingResult(PerfkitError):
    """Code that no function mode sees has read a placeholder."""


class PlaceholderTensor(Tensor):
    """An event's result with a shape and no data, because it was computed elsewhere."""

    __torch_function__ = disabled_torch_function
    maker: str

    @classmethod
    def of(cls, maker: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        placeholder = make_wrapper(cls, shape, dtype=dtype, device=device)
        placeholder.maker = maker
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        maker = next(tensor.maker for tensor in tensors_among((args, kwargs)) if isinstance(tensor, cls))
        message = (
            f"{func} needs a result of {maker}, which an earlier stage made and did not hand on. "
            "Give a split= that keeps the two in one stage."
        )
        raise MissingResult(str(refuse_call(message)))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"A result of {self.maker} of shape {list(self.shape)}, which is held elsewhere"


class EventMode(TorchFunctionMode):
    """Hands each op and each unit's call to `on_call`, but for those within an event."""

    def __init__(self, model: ModelView, sees_functions: bool) -> None:
        """With `sees_functions`, a custom autograd Function counts as one op."""
        super().__init__()
        self.model, self._sees_functions = model, sees_functions
        self.in_event = False

    def on_call(self, call: OpCall) -> Any:
        raise NotImplementedError

    def _route(self, call: OpCall) -> Any:
        model = self.model
        return self.on_call(call) if model.filter is None else model.filter(model, call, self.on_call)

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._sees_functions:
                stack.enter_context(_functions_rerouted(self._on_function))
            stack.enter_context(intercepted(self.model.units, self._on_unit))
            stack.enter_context(self)
            yield

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if self.in_event or (name := name_of(func)) in _QUERIES:
            return func(*args, **kwargs or {})
        return self._route(OpCall.of(name, func, args, kwargs))

    def _on_unit(self, name: str, unit: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self.in_event:
            return unit(*args, **kwargs)
        with self._lifted():
            return with_captures(unit, lambda func: self._route(OpCall.of(f"{name}()", func, args, kwargs)))

    def _on_function(self, kind: type, apply: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if (
            self.in_event
            or kind.__module__ == CheckpointFunction.__module__
            or top_function_mode() is not self
        ):
            return apply(*args, **kwargs)
        with self._lifted():
            return self._route(OpCall.of(f"{kind.__name__}.apply", apply, args, kwargs))

    def _lifted(self) -> Any:
        return without_top_function_mode() if top_function_mode() is self else nullcontext()


@contextmanager
def _functions_rerouted(handler: Callable[..., Any]) -> Iterator[None]:
    original = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        return handler(kind, original.__get__(None, kind), args, kwargs)

    torch.autograd.Function.apply = classmethod(apply)
    try:
        yield
    finally:
        torch.autograd.Function.apply = original


def in_custom_function() -> bool:
    """Only an autograd Function's forward switches forward-mode gradients off."""
    return not is_forward_ad_enabled()


def name_of(func: Callable[..., Any]) -> str:
    """Of an op or an attribute. Setting an attribute ends in "="."""
    name = getattr(func, "__name__", "a function")
    if name in ("__get__", "__set__"):
        owner = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(owner, "__name__", None) or owner.fget.__name__
        return attribute if name == "__get__" else f"{attribute}="
    return name


def real_value(value: Any) -> Any:
    """Returns a copy of a tensor, by an op that always belongs to the tail, and so gives no placeholder."""
    return torch.alias_copy(value) if isinstance(value, Tensor) else value
