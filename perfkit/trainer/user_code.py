"""Reads what the user's hooks and steps mention, to know before they run what they may do at step 1,000."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_LIBRARIES = frozenset(
    {"torch", "torchmetrics", "torchvision", "transformers", "numpy", "perfkit"}
    | {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
    | sys.stdlib_module_names
)
_MOST_FUNCTIONS = 200
CONTAINERS = (list, dict, set, deque)
# What `mentions` adds to the names. An attribute that is assigned comes with "=" too, as "data=".
# Operators come as they are written, as "*" and "+=".
_SETS_ITEM, _OUTER_STATE = "<sets an item>", "<outer state>"

_NO_READS = ("requires_grad", "no_grad", "enable_grad", "zero_grad", "grad_enabled", "accumulate_grad")
_LISTS_WEIGHTS = frozenset({"parameters", "named_parameters", "state_dict", "buffers", "named_buffers"})
_BLENDS = frozenset({"mul_", "add_", "sub_", "lerp_", "copy_", "addcmul_", "data=", "*="})
_COPIES = frozenset(
    {"parameters", "named_parameters", "clone", "detach", "cpu", "append", "items", "data", "grad"}
)
_MUTATES = frozenset({"append", "extend", "add", "update", "setdefault", "insert", "put", _SETS_ITEM})
_ACTS_OUTSIDE = frozenset(
    {"print", "open", "write", "writelines", "writerow", "writerows", "dump", "imwrite", "tofile"}
    | {"logger", "loggers", "experiment", "wandb", "mlflow", "info", "should_stop=", "load_state_dict"}
    | {"is_global_zero", "global_rank", "local_rank", "get_rank", "rank_zero_only"}
    | {"all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast", "strategy"}
    | {"to_csv", "to_json", "to_parquet"}
)


def is_users(item: Any) -> bool:
    """Whether a function or class comes from outside Python, torch, Lightning and their usual company."""
    return (getattr(item, "__module__", None) or "builtins").partition(".")[0] not in _LIBRARIES


def mentions(function: Any, *owners: object) -> frozenset[str]:
    """Returns the names in a function, and in the user's functions and methods that those names may mean.

    Methods are looked for on the `owners`, on their modules and on what these hold.
    """
    names = set[str]()
    for current in reachable_functions(function, *owners):
        names |= (own := _names_in(current.__code__))
        if own & _MUTATES and any(isinstance(item, CONTAINERS) for item in outer_objects(current)):
            names.add(_OUTER_STATE)
    return frozenset(names)


def reachable_functions(function: Any, *owners: object) -> list[FunctionType]:
    """Returns the user's functions that it may call, and itself."""
    holders = [inner for o in owners for inner in (o.modules() if isinstance(o, nn.Module) else [o])]
    kinds = {type(item) for holder in holders for item in (holder, *_attributes(holder).values())}
    spaces: list[Any] = [vars(base) for base in {b for k in kinds for b in k.__mro__} if is_users(base)]
    spaces += map(_attributes, owners)
    seen, pending = dict[FunctionType, None](), list(_functions_in(function))
    while pending and len(seen) < _MOST_FUNCTIONS:
        if (current := pending.pop()) in seen:
            continue
        seen[current] = None
        own, outer = _names_in(current.__code__), outer_objects(current)
        near = [vars(item) for item in outer if isinstance(item, ModuleType | type)]
        found = [space[name] for space in (*spaces, *near) for name in own if name in space]
        pending += [each for item in (*outer, *found) for each in _functions_in(item)]
    return list(seen)


def outer_objects(function: FunctionType) -> list[Any]:
    """Returns the globals that a function names, and what its closure holds."""
    space = function.__globals__
    return [*(space[name] for name in _names_in(function.__code__) if name in space), *_closed_over(function)]


def assigned_globals(function: FunctionType) -> set[str]:
    return {step.argval for step in _instructions(function.__code__) if step.opname == "STORE_GLOBAL"}


def may_fill_containers(function: FunctionType) -> bool:
    return bool(_names_in(function.__code__) & (_MUTATES | {"pop", "popleft", "clear", "remove"}))


def _attributes(item: object) -> dict[str, Any]:
    return getattr(item, "__dict__", {})


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def _functions_in(item: Any) -> Iterator[FunctionType]:
    """Yields the user's function behind a method, a property, a partial or a decorator."""
    if isinstance(item, property | functools.partial):
        item = item.fget if isinstance(item, property) else item.func
    if inspect.ismethod(item) or isinstance(item, staticmethod | classmethod):
        item = item.__func__
    if isinstance(item, FunctionType):
        if item.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield item
        yield from _functions_in(getattr(item, "__wrapped__", None))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    names = set()
    for step in _instructions(code):
        if step.opcode in dis.hasname:
            names.add(f"{step.argval}=" if step.opname == "STORE_ATTR" else step.argval)
        if step.opname == "LOAD_CONST" and step.argval == "grad":  # as `getattr` takes it
            names.add("grad")
        if step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            names.add(_OUTER_STATE)
        elif step.opname == "STORE_SUBSCR":
            names.add(_SETS_ITEM)
        elif step.opname == "BINARY_OP":
            names.add(step.argrepr)
    return frozenset(names)


def reads_gradients(names: Iterable[str]) -> bool:
    words = (name for name in names if not any(harmless in name for harmless in _NO_READS))
    return any("grad" in name.rstrip("=").split("_") for name in words)


def blends_weights(names: frozenset[str]) -> bool:
    """Whether it may write weights from other weights, as a teacher's update does."""
    writes: object = names & _BLENDS or any(name.startswith("_foreach_") for name in names)
    writes = writes or ("*" in names and names & {"+=", "-=", _SETS_ITEM} and names & {"zip", "state_dict"})
    loads_a_blend = "load_state_dict" in names and bool(names & {"*", "lerp"})
    return "update_parameters" in names or loads_a_blend or bool(writes and names & _LISTS_WEIGHTS)


def fills_containers(names: frozenset[str]) -> bool:
    return bool(names & _MUTATES)


def outside_effect(names: frozenset[str]) -> str | None:
    """Returns a sign that the code acts outside the model or by rank, and so must run just once on each."""
    if _OUTER_STATE in names or (names & {"datamodule", "callbacks"} and fills_containers(names)):
        return "state outside the module"
    return min((name for name in names if name in _ACTS_OUTSIDE or name.startswith("save")), default=None)


def only_copies_gradients(hook: Any, callback: object) -> bool:
    """Whether a callback's hook just puts copies of gradients aside, which none of its methods then reads."""
    functions = list(_functions_in(hook))
    if len(functions) != 1 or functions[0].__closure__:
        return False
    steps = list(_instructions(functions[0].__code__))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    own = {name for name, item in vars(callback).items() if not callable(item)}
    computes = any(step.opname in ("LOAD_GLOBAL", "IMPORT_NAME", "BINARY_OP", "COMPARE_OP") for step in steps)
    if computes or loaded - _COPIES - own or stored & _COPIES:
        return False
    methods = (item for base in type(callback).__mro__ for item in vars(base).values())
    others = {f for item in methods for f in _functions_in(item)} - set(functions)
    return not any(_names_in(other.__code__) & (stored or loaded & own) for other in others)


def keeps_something(hook: Any) -> bool:
    """Whether a module's forward hook may store what it sees. A library's hook is taken not to."""
    is_object = not (inspect.isroutine(hook) or isinstance(hook, functools.partial))
    names = mentions(type(hook).__call__ if is_object else hook)
    return fills_containers(names) or any("=" in name for name in names) or bool(outside_effect(names))


def outer_state_of_layers(model: nn.Module) -> str | None:
    """Returns a sign that a module's `forward` writes a global or a closure's variable."""
    for kind in dict.fromkeys(type(module) for module in model.modules() if is_users(type(module))):
        if _OUTER_STATE in mentions(kind.forward):
            return f"state outside the module, in {kind.__name__}.forward"
    return None
