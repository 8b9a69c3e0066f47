"""The tape: sees each op of one step, drops the outputs that a plan names, and keeps their recipes valid.

`recording.py` calls `route` for each op, and autograd calls `pack` and `unpack` for each saved tensor.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.autograd import next_node_number, node_number
from perfkit._torch.dispatch import sharing_version_counters
from perfkit._torch.extensions import extension_names
from perfkit._torch.modules import MODULE_CALL
from perfkit._torch.tensors import (
    has_storage,
    is_used_by_a_tensor,
    keyed_weak_ref,
    no_dispatch,
    no_torch_function,
    version_of,
    weak_ref,
)
from perfkit.core.rng import RandomState
from perfkit.core.storages import PLAIN_TYPES, copy_of, dense, is_weight, lazy_copy_of, storages_of
from perfkit.core.trees import tensors_among
from perfkit.formats.checkpoint_plan import OpKey
from perfkit.recompute import pointer_escapes, raw_access
from perfkit.recompute.checksums import fingerprint
from perfkit.recompute.indirect_calls import indirect_calls_shown
from perfkit.recompute.ops import Args, Kwargs, OpInfo, outputs_of
from perfkit.recompute.shortcuts import Call, Shortcut
from perfkit.recompute.values import LiveValue, Recipe, ValueView, lasting_witness, materialise

SNAPSHOT_BYTES = 64 * 2**10
_NUMBERS = (int, float, bool)


@dataclass(frozen=True, slots=True)
class Drop:
    """How one output of an op is dropped."""

    output: int
    cached: bool
    shortcut: Shortcut | None
    reads_outside_state: bool


@dataclass(frozen=True)
class Decisions:
    """The outputs that a `Tape` drops, by op."""

    drops: Mapping[OpKey, tuple[Drop, ...]]  # for every op that has been seen; later outputs come first
    names: frozenset[str]  # of the ops that drop something


class Unrecordable(Exception):
    """An operand is of a kind that cannot be rebuilt, so the op's output is kept."""


class ModulePaths:
    """Names the running module from Python's stack, which needs no hook on the user's model."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self.sharded_units = [path for path, module in model.named_modules() if _is_fsdp_unit(module)]

    def current(self) -> str:
        frame: Any = sys._getframe(4)  # A module's call is never nearer than this.
        while frame is not None:
            if frame.f_code is MODULE_CALL:
                path = self._paths.get(id(frame.f_locals["self"]))
                if path is not None:
                    return path
            frame = frame.f_back
        return ""

    def unit_of(self, path: str) -> str | None:
        """Returns the innermost FSDP unit that holds the module."""
        around = (unit for unit in self.sharded_units if not unit or f"{path}.".startswith(f"{unit}."))
        return max(around, key=len, default=None)


def _is_fsdp_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


class Tape:
    """Applies decisions that a `CheckedTape` has already tried. This is the path of almost every step."""

    is_checked = False

    def __init__(self, paths: ModulePaths, decisions: Decisions) -> None:
        self.paths = paths
        self._decisions = decisions
        self.unknown_bytes = 0  # of outputs that no decision covers
        self.saved_elements = 0  # It grows with the step, also where the batch's shapes do not.
        self.allowance: float | None = None  # the bytes that a replay may leave behind, if limited
        self._occurrences: dict[tuple[str, str], int] = {}
        self._snapshots = False  # whether the op being recorded reads small outside state
        self._dropped: dict[int, LiveValue] = {}  # by id(storage)
        self._pinned: dict[int, weakref.ref[LiveValue]] = {}  # kept values that a recipe reads, likewise
        self._count = 0
        self._is_closed = False
        self._exposed: dict[int, Any] = {}  # storages that code outside torch can write at any time
        self._given_new_data: dict[int, Tensor] = {}
        raw_access.listeners.add(self)
        dropped, exposed = self._dropped, self._exposed
        self._on_exposed_freed: Callable[[Any], Any] = lambda ref: exposed.pop(ref.key, None)
        self._on_storage_freed: Callable[[Any], Any] = lambda ref: dropped.pop(ref.key, None)

    def close(self) -> None:
        self._dropped.clear()
        self._exposed.clear()
        self._is_closed = True

    def while_recording(self) -> AbstractContextManager[Any]:
        return self._watching_calls() if self._watches_calls() else nullcontext()

    @contextmanager
    def _watching_calls(self) -> Iterator[None]:
        watcher = pointer_escapes.PointerEscapeWatcher(self._on_escape, self.before_extension_call)
        with indirect_calls_shown(search_again=self.is_checked), pointer_escapes.profile_hook(watcher.hook()):
            yield

    def _watches_calls(self) -> bool:
        """Whether to watch Python's calls. It costs host time, so only a C++ extension turns it on."""
        return bool(extension_names())

    def in_backward(self, roots: Any) -> AbstractContextManager[Any]:
        return pointer_escapes.profile_hook(None) if self._watches_calls() else nullcontext()

    def route(self, info: OpInfo) -> Callable[..., Any]:
        """Returns what to call in an op's place. For most ops that is the op, which saves host time."""
        if info.replayable and info.name in self._decisions.names:
            return functools.partial(self._run_deciding, info)
        if info.writes or info.statistics:
            return lambda *args, **kwargs: self._run_keeping(info, args, kwargs)
        return info.call

    def _run_deciding(self, info: OpInfo, /, *args: Any, **kwargs: Any) -> Any:
        key = self._next_key(info)
        drops = self._decisions.drops.get(key)
        if drops == () and not info.writes and not info.statistics:
            return info.call(*args, **kwargs)
        if not drops or not torch.is_grad_enabled():
            result = self._run_keeping(info, args, kwargs)
            if drops is None:
                self.unknown_bytes += sum(s.nbytes() for s in storages_of(outputs_of(result)[0]))
            return result
        self._snapshots = drops[-1].reads_outside_state
        # A rerun is recorded first, because the op may overwrite its inputs and moves the generator on.
        rerun = self._rerun_recipe(info, args, kwargs) if drops[-1].shortcut is None else None
        result = self._run_keeping(info, args, kwargs)
        outputs = outputs_of(result)
        for drop in drops:  # A shortcut to the first output may read the later ones.
            recipe = self._shortcut_recipe(drop.shortcut, args, outputs) if drop.shortcut else rerun
            if recipe is not None:
                self._drop(outputs[drop.output], recipe, (key, drop.output), drop.cached)
        return result

    def _next_key(self, info: OpInfo) -> OpKey:
        place = module, name = self.paths.current(), info.name
        occurrence = self._occurrences[place] = self._occurrences.get(place, -1) + 1
        return module, name, occurrence

    def _run_keeping(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        if info.in_place and type(args[0]) is Tensor and has_storage(args[0]):
            self._before_storage_write(args[0].untyped_storage())
        elif info.writes or info.statistics:
            self.before_write(info.written(args, kwargs))
        return info.call(*args, **kwargs)

    def _drop(self, output: Tensor, recipe: Recipe, name: Any, cached: bool) -> LiveValue | None:
        inner = dense(output)
        if inner is None:
            return None
        storage = inner.untyped_storage()
        value = self._dropped[id(storage)] = LiveValue(None, storage.nbytes(), recipe)
        value.alive = keyed_weak_ref(storage, self._on_storage_freed, id(storage))
        value.cached, value.name, value.order = cached, name, self._count
        self._count += 1
        return value

    def _rerun_recipe(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Recipe | None:
        try:
            recipe = self._capture(info.call, args[1:] if info.writes else args, kwargs)
            if info.writes:
                self._capture_target(recipe, info, args[0])
        except Unrecordable:
            return None
        if info.statistics:
            recipe.scratch = info.hidden_writes(args)
        if info.random:
            device = kwargs.get("device") or next(
                (t.device for t in tensors_among(args)), torch.device("cpu")
            )
            given = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator))
            recipe.random = RandomState(next(given, None), device)
        return recipe

    def _shortcut_recipe(self, shortcut: Shortcut, args: Args, outputs: Any) -> Recipe | None:
        call = shortcut.make(args, outputs)
        if call is None:
            return None
        try:
            return self._capture_shortcut(call, args)
        except Unrecordable:
            return None

    def _capture_shortcut(self, call: Call, args: Args) -> Recipe:
        return self._capture(*call, {})

    def _capture(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Recipe:
        sources: list[ValueView] = []
        recorded = [a if type(a) in _NUMBERS else self._record(a, sources) for a in args]
        named = kwargs and {name: self._record(argument, sources) for name, argument in kwargs.items()}
        return Recipe(func, recorded, named, sources)

    def _record(self, argument: Any, sources: list[ValueView]) -> Any:
        if isinstance(argument, Tensor):
            source = self._source(argument)
            sources.append(source)
            return source
        if type(argument) is list and argument and type(argument[0]) is not int:
            return tuple(self._record(item, sources) for item in argument)
        return argument

    def _capture_target(self, recipe: Recipe, info: OpInfo, target: Tensor) -> None:
        inner = dense(target)
        if inner is None:
            raise Unrecordable
        storage = inner.untyped_storage()
        if info.fills and inner.nbytes == storage.nbytes() and id(storage) not in self._exposed:
            recipe.target = ValueView(LiveValue(None, inner.nbytes), target, inner, weak_ref(target))
            recipe.fills = storage.device
        else:
            recipe.target = self._source(target)
            recipe.sources.append(recipe.target)

    def _source(self, tensor: Tensor) -> ValueView:
        inner = dense(tensor)
        if inner is None or tensor.is_inference():
            raise Unrecordable
        storage = inner.untyped_storage()
        if self._exposed and id(storage) in self._exposed:
            raise Unrecordable
        if not storage.resizable() and _may_be_an_arrays(tensor, storage):
            raise Unrecordable
        value = self._value_of(tensor, storage)
        if value.recipe is None and value.is_original:
            source = ValueView(value, tensor, inner, self._witness_of_kept(value, tensor))
            if _may_be_written_unseen(tensor, inner, storage) and not self.paths.sharded_units:
                source.fingerprint = fingerprint(inner)
            return source
        return ValueView(value, tensor, inner, weak_ref(tensor))

    def _witness_of_kept(self, value: LiveValue, tensor: Tensor) -> Callable[[], Tensor | None]:
        """Returns a way to read the version. The value holds the tensor until a write could make a cycle."""
        if value.tensor is None and type(tensor) in PLAIN_TYPES:
            value.tensor = tensor
        if value.tensor is tensor:
            return weak_ref(tensor)
        return witness_in_handler(tensor)

    def _value_of(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue:
        return self._dropped.get(id(storage)) or self._pinned_value(storage) or self._pin(tensor, storage)

    def _pinned_value(self, storage: UntypedStorage) -> LiveValue | None:
        ref = self._pinned.get(id(storage))
        return ref() if ref else None

    def _pin(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue:
        value = LiveValue(storage, storage.nbytes())
        if self.paths.sharded_units and is_weight(tensor):
            return value  # FSDP refills this storage before backward, so a copy on write would be wrong.
        if self._wants_snapshot(tensor, storage) or _is_small_array(tensor, storage):
            value.storage, value.is_original, value.is_snapshot = copy_of(storage), False, True
            return value
        self._pinned[id(storage)] = weakref.ref(value)
        return value

    def _wants_snapshot(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        return self._snapshots and could_be_small_state(tensor, storage)

    def _keep_after_all(self, storage: UntypedStorage) -> None:
        if value := self._dropped.pop(id(storage), None):
            value.keep(storage)
            self._pinned[id(storage)] = weakref.ref(value)

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for storage in storages_of(tensor):
                self._before_storage_write(storage)

    def before_optimizer(self, weights: Iterable[Tensor]) -> None:
        """Copies the weights that recipes read, since an optimizer is about to step unrecorded."""
        for storage in (storage for weight in weights for storage in storages_of(weight)):
            if self._pinned_value(storage):
                self._before_storage_write(storage)

    def before_unseen_write(self, storage: UntypedStorage, may_come_later: bool) -> None:
        if id(storage) in self._dropped or self._pinned_value(storage):
            self._before_storage_write(storage)
        if may_come_later and not self._is_closed:
            self._exposed[id(storage)] = keyed_weak_ref(storage, self._on_exposed_freed, id(storage))

    def _on_escape(self, storage: UntypedStorage, reason: str) -> None:
        with no_dispatch():
            self.before_unseen_write(storage, may_come_later=False)

    def before_extension_call(self) -> None:
        """Prepares for a write to any tensor that the user still holds, as the arguments are unknown."""
        with no_torch_function(), no_dispatch():
            for value in list(self._dropped.values()):
                if (storage := value.alive()) is not None and is_used_by_a_tensor(storage):
                    self._on_escape(storage, pointer_escapes.EXTENSION)
            for kept in [reference() for reference in self._pinned.values()]:
                if kept is not None and (storage := kept.storage) is not None and kept.is_original:
                    self._pinned.pop(id(storage), None)
                    # After a lazy copy, a write would move the original away from a held address.
                    copy = copy_of if storage in raw_access.handed_out else lazy_copy_of
                    kept.storage, kept.latest = copy(storage), storage if kept.saved else None
                    kept.forget_original()

    def before_new_data(self, tensor: Tensor) -> None:
        if weakref.getweakrefcount(tensor):  # Otherwise autograd has not saved it.
            self._given_new_data[id(tensor)] = tensor

    def _before_storage_write(self, storage: UntypedStorage) -> None:
        """Keeps the old contents for recipes. Autograd reads the new ones, as in plain training."""
        value = self._dropped.pop(id(storage), None) or self._pinned_value(storage)
        self._pinned.pop(id(storage), None)
        if value is not None:
            if value.storage is storage:
                value.storage = copy_of(storage)
            if value.saved:
                value.latest = storage
            value.forget_original()

    def pack(self, tensor: Tensor) -> Any:
        """Returns what autograd saves: a `ValueView` of a dropped value, else the tensor and its version."""
        kind = type(tensor)
        if kind is nn.Parameter:
            return tensor, version_of(tensor), None
        self.saved_elements += tensor.numel()
        inner = tensor if kind is Tensor and has_storage(tensor) else dense(tensor)
        value = None if inner is None else self._value_to_save(tensor, inner.untyped_storage())
        if value is not None and (inner := dense(tensor)) is not None:
            value.saved = True
            source = ValueView(value, tensor, inner, lasting_witness(tensor))
            source.saved = weak_ref(tensor), next_node_number()
            return source
        if tensor.is_leaf:
            return tensor, version_of(tensor), None
        # An output must not hold its own grad_fn, or an unused branch would never be freed.
        saved = weak_ref(tensor), next_node_number()
        if kind is not Tensor:
            return tensor.detach(), version_of(tensor), saved
        with no_dispatch():
            return tensor.detach(), version_of(tensor), saved

    def _value_to_save(self, tensor: Tensor, storage: UntypedStorage) -> LiveValue | None:
        return self._dropped.get(id(storage))

    def unpack(self, packed: Any) -> Tensor:
        """Returns the saved tensor, after replaying it if it was dropped."""
        if type(packed) is tuple:
            tensor, version, saved = packed
            if version_of(tensor) != version:
                raise _modified_in_place(tensor.shape, version_of(tensor), version)
            if self._given_new_data and saved and (changed := self._with_new_data(*saved)) is not None:
                return changed
            return tensor
        if (version := version_of(packed.witness())) != packed.version:
            raise _modified_in_place(packed.shape, version, packed.version)
        if self._given_new_data and (changed := self._with_new_data(*packed.saved)) is not None:
            return changed
        value = packed.value
        return packed.view(materialise(value, self.allowance) if value.latest is None else value.latest)

    def _with_new_data(self, reference: Callable[[], Tensor | None], next_node: int) -> Tensor | None:
        """Returns a saved input that has new `.data`. Autograd would see that in no saved output."""
        tensor = self._given_new_data.get(id(reference()))
        if tensor is None or (tensor.grad_fn is not None and node_number(tensor.grad_fn) == next_node - 1):
            return None
        return tensor


def witness_in_handler(tensor: Tensor) -> Callable[[], Tensor]:
    with sharing_version_counters():
        return lasting_witness(tensor)


def could_be_small_state(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether it is cheap to copy, and could change in ways that nothing reports, such as in a hook."""
    return storage.nbytes() <= SNAPSHOT_BYTES and not tensor.requires_grad and not is_weight(tensor)


def _may_be_an_arrays(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether a fixed-size storage may be NumPy's. Loaded weights and oneDNN's outputs are fixed too."""
    is_small = storage.nbytes() <= SNAPSHOT_BYTES  # and so is copied
    return not (is_small or tensor.requires_grad or is_weight(tensor) or storage.is_shared())


def _is_small_array(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether it is a small weight that a NumPy array may share its memory with."""
    return not storage.resizable() and storage.nbytes() <= SNAPSHOT_BYTES and is_weight(tensor)


def _may_be_written_unseen(tensor: Tensor, inner: Tensor, storage: UntypedStorage) -> bool:
    """Whether code may hold its address from before the step. On the host, that may be from before `fit`."""
    is_activation = tensor.requires_grad and not is_weight(tensor)
    return not is_activation and (inner.is_cpu or storage in raw_access.handed_out)


def _modified_in_place(shape: torch.Size, version: int, expected: int) -> RuntimeError:
    """Returns torch's own error, because saved-tensor hooks switch off the check that raises it."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(shape)} is at version {version}; expected version {expected} instead."
    )
