"""One step's record: which storages hold dropped values, and which ones recipes depend on."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit.formats.checkpoint_plan import OpKey
from perfkit.runtime.recompute.ops import Args, Kwargs, OpInfo, operands, outputs_of
from perfkit.runtime.recompute.shortcuts import Shortcut
from perfkit.runtime.recompute.values import RandomState, Recipe, Source, Value, materialise
from perfkit.runtime.tensors import copy_of, dense, is_weight, storages_of

SNAPSHOT_BYTES = 64 * 2**10
_MODULE_CALL = nn.Module.__call__.__code__


@dataclass(frozen=True, slots=True)
class Drop:
    """One output of an op is dropped, in this way."""

    output: int
    cached: bool
    shortcut: Shortcut | None


class Unrecordable(Exception):
    """An operand is of a kind that cannot be rebuilt, so the op's output is kept."""


class ModulePaths:
    """Names the running module from Python's stack, which needs no hook on the user's model."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.sharded_units = [path for path, module in model.named_modules() if _is_fsdp_unit(module)]

    def current(self) -> str:
        frame: Any = sys._getframe(2)
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                path = self._paths.get(id(frame.f_locals["self"]))
                if path is not None:
                    return path
            frame = frame.f_back
        return ""

    def unit_of(self, path: str) -> str | None:
        """The innermost FSDP unit that holds the module."""
        around = (unit for unit in self.sharded_units if not unit or f"{path}.".startswith(f"{unit}."))
        return max(around, key=len, default=None)


def _is_fsdp_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


class Tape:
    """Applies decisions that a `CheckedTape` has already tried. This is the path of almost every step."""

    def __init__(self, paths: ModulePaths, decisions: Mapping[OpKey, tuple[Drop, ...]]) -> None:
        self.paths = paths
        self.decisions = decisions
        self.unknown_bytes = 0  # of outputs that no decision covers
        self.allowance: float | None = None
        self._occurrences: dict[tuple[str, str], int] = {}
        self._born: set[int] = set()  # addresses of the storage objects made in this step
        self._dropped: dict[int, Value] = {}  # These two go by id(storage).
        self._pinned: dict[int, weakref.ref[Value]] = {}
        self._count = 0
        dropped = self._dropped
        self._on_storage_freed: Callable[[Any], Any] = lambda ref: dropped.pop(ref.key, None)

    def close(self) -> None:
        self._dropped.clear()

    def while_recording(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def in_backward(self, roots: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        key = self._next_key(info) if info.replayable else None
        drops = self.decisions.get(key) if key else ()
        if drops and torch.is_grad_enabled():
            return self._run_dropping(key, drops, info, args, kwargs)
        result = self._run_keeping(info, args, kwargs)
        if drops is None:
            self.unknown_bytes += sum(s.nbytes() for s in storages_of(outputs_of(result)[0]))
        return result

    def _next_key(self, info: OpInfo) -> OpKey:
        place = self.paths.current(), info.name
        occurrence = self._occurrences[place] = self._occurrences.get(place, -1) + 1
        return *place, occurrence

    def _run_keeping(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        if info.writes or info.statistics:
            self.before_write(info.written(args, kwargs))
        result = self._call(info, args, kwargs)
        if not info.writes:
            for output in outputs_of(result):
                if type(output) is Tensor and torch._C._has_storage(output):
                    self._born.add(output.untyped_storage()._cdata)
                elif isinstance(output, Tensor):
                    self._born.update(storage._cdata for storage in storages_of(output))
        return result

    def _call(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        return info.func(*args, **kwargs)

    def _run_dropping(
        self, key: Any, drops: tuple[Drop, ...], info: OpInfo, args: Args, kwargs: Kwargs
    ) -> Any:
        # A rerun is recorded first, because the op may overwrite its inputs and moves the generator on.
        rerun = self._rerun_recipe(info, args, kwargs) if drops[-1].shortcut is None else None
        result = self._run_keeping(info, args, kwargs)
        outputs = outputs_of(result)
        for drop in drops:  # Later outputs come first: a shortcut to the first may read them.
            recipe = self._shortcut_recipe(drop.shortcut, args, outputs) if drop.shortcut else rerun
            if recipe is not None:
                self._drop(outputs[drop.output], recipe, key, drop.cached)
        return result

    def _drop(self, output: Tensor, recipe: Recipe, name: Any, cached: bool) -> Value | None:
        inner = dense(output)
        if inner is None:
            return None
        storage = inner.untyped_storage()
        value = self._dropped[id(storage)] = Value(None, storage.nbytes(), recipe)
        value.alive = weakref.KeyedRef(storage, self._on_storage_freed, id(storage))
        value.cached, value.name, value.order = cached, name, self._count
        self._count += 1
        return value

    def _rerun_recipe(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Recipe | None:
        try:
            recipe = self._capture(info.func, args[1:] if info.writes else args, kwargs)
            if info.writes:
                self._capture_target(recipe, info, args[0])
        except Unrecordable:
            return None
        if info.statistics:
            recipe.scratch = info.hidden_writes(args)
        if info.random:
            device = kwargs.get("device") or next((t.device for t in operands(args, {})), torch.device("cpu"))
            given = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator))
            recipe.random = RandomState(next(given, None), device)
        return recipe

    def _shortcut_recipe(self, shortcut: Shortcut, args: Args, outputs: Any) -> Recipe | None:
        call = shortcut.make(args, outputs)
        if call is None:
            return None
        func, shortcut_args = call
        # A residue has no other owner, so it needs no snapshot.
        given = {id(tensor) for tensor in operands(args, {})}
        made = (tensor for tensor in operands(shortcut_args, {}) if id(tensor) not in given)
        self._born.update(storage._cdata for tensor in made for storage in storages_of(tensor))
        try:
            return self._capture(func, shortcut_args, {})
        except Unrecordable:
            return None

    def _capture(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Recipe:
        sources: list[Source] = []

        def record(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                sources.append(self._source(argument))
                return sources[-1]
            if type(argument) is list and any(isinstance(item, Tensor) for item in argument):
                items = [None if item is None else self._source(item) for item in argument]
                sources.extend(item for item in items if item is not None)
                return tuple(items)
            return argument

        recipe = Recipe(func, [record(a) for a in args], {name: record(a) for name, a in kwargs.items()})
        recipe.sources = sources
        return recipe

    def _capture_target(self, recipe: Recipe, info: OpInfo, target: Tensor) -> None:
        inner = dense(target)
        if inner is None or (storage := inner.untyped_storage())._cdata not in self._born:
            raise Unrecordable  # Dropping something that outlives the step would free nothing.
        if info.fills and inner.numel() * inner.element_size() == storage.nbytes():
            recipe.target, recipe.fills = Source(Value(None, storage.nbytes()), target, inner), storage.device
        else:
            recipe.target = self._source(target)
            recipe.sources.append(recipe.target)

    def _source(self, tensor: Tensor) -> Source:
        inner = dense(tensor)
        if inner is None or tensor.is_inference():
            raise Unrecordable
        storage = inner.untyped_storage()
        return Source(self._value_of(tensor, storage), tensor, inner)

    def _value_of(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        return self._dropped.get(id(storage)) or self._pinned_value(storage) or self._pin(tensor, storage)

    def _pinned_value(self, storage: UntypedStorage) -> Value | None:
        ref = self._pinned.get(id(storage))
        return ref() if ref else None

    def _pin(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        value = Value(storage, storage.nbytes())
        if is_weight(tensor):
            if self.paths.sharded_units:  # FSDP refills this storage before backward; a copy would be wrong.
                return value
        elif storage._cdata not in self._born and value.nbytes <= SNAPSHOT_BYTES and not tensor.requires_grad:
            # Small outside state changes in ways that nothing reports, such as `.data` in a hook.
            value.storage, value.is_original = copy_of(storage), False
            return value
        self._pinned[id(storage)] = weakref.ref(value)
        return value

    def _keep_after_all(self, storage: UntypedStorage) -> None:
        if value := self._dropped.pop(id(storage), None):
            value.keep(storage)
            self._pinned[id(storage)] = weakref.ref(value)

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for storage in storages_of(tensor):
                self._before_storage_write(storage)

    def before_optimizer(self, weights: Iterable[Tensor]) -> None:
        """An optimizer is about to step, unseen, in the middle of the step."""
        for storage in (storage for weight in weights for storage in storages_of(weight)):
            if self._pinned_value(storage):
                self._before_storage_write(storage)

    def _before_storage_write(self, storage: UntypedStorage) -> None:
        """Recipes go on reading the old contents. Autograd reads the new ones, as it would without us."""
        value = self._dropped.pop(id(storage), None) or self._pinned_value(storage)
        self._pinned.pop(id(storage), None)
        if value is not None:
            if value.storage is storage:
                value.storage = copy_of(storage)
            if value.saved:
                value.latest = storage
            value.forget_original()

    def pack(self, tensor: Tensor) -> Any:
        inner = dense(tensor)
        value = None if inner is None else self._value_to_save(tensor, inner.untyped_storage())
        if inner is None or value is None:
            # An output must not hold its own grad_fn, or an unused branch would never be freed.
            return (tensor if tensor.is_leaf else _detached(tensor)), tensor._version
        value.saved = True
        return Source(value, tensor, inner)

    def _value_to_save(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        return self._dropped.get(id(storage))

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is tuple:
            tensor, version = packed
            if tensor._version != version:
                raise _modified_in_place(tensor.shape, tensor._version, version)
            return tensor
        if packed.witness._version != packed.version:
            raise _modified_in_place(packed.shape, packed.witness._version, packed.version)
        value = packed.value
        return packed.view(materialise(value, self.allowance) if value.latest is None else value.latest)


def _detached(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor:
        return tensor.detach()
    with torch._C._DisableTorchDispatch():  # Saves a trip through the handler.
        return tensor.detach()


def _modified_in_place(shape: torch.Size, version: int, expected: int) -> RuntimeError:
    """Saved-tensor hooks switch off autograd's own check, so it is made here, with torch's error."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(shape)} is at version {version}; expected version {expected} instead."
    )
