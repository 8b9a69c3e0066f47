"""The tape: sees each op of one step, drops the outputs that a plan names, and records their recipes.

`recording.py` calls `route` for each op, and autograd calls `pack` and `unpack` for each saved tensor.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from perfkit._torch.autograd import next_node_number, node_number
from perfkit._torch.dispatch import count_dispatch_modes
from perfkit._torch.extensions import extension_names
from perfkit._torch.modules import MODULE_CALL
from perfkit._torch.tensors import has_storage, no_dispatch, version_of, weak_ref
from perfkit.core.modules import is_compiled
from perfkit.core.rng import RandomState
from perfkit.core.storages import dense, storages_of
from perfkit.core.trees import tensors_among
from perfkit.formats.checkpoint_plan import OpKey
from perfkit.recompute import pointer_escapes
from perfkit.recompute.indirect_calls import indirect_calls_shown
from perfkit.recompute.ops import Args, Kwargs, OpInfo, outputs_of
from perfkit.recompute.shortcuts import Call, Shortcut
from perfkit.recompute.values import LiveValue, Recipe, ValueView, lasting_witness, materialise
from perfkit.recompute.write_guards import Unrecordable, WriteGuards

_CONSTANTS = frozenset((int, float, bool, type(None)))
_VECTOR_BYTES = 16 * 2**10
_BYTES_PER_ELEMENT = 4  # a guess, for outputs that were not seen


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
    # The modules that run with no dispatch mode, and how many tensors each saves in a step.
    unwatched: dict[str, int] = field(default_factory=dict)


class ModulePaths:
    """Names the running module from Python's stack, which needs no hook on the user's model."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self._paths = {id(module): path for path, module in self.modules.items()}
        self.sharded_units = [path for path, module in self.modules.items() if _is_fsdp_unit(module)]

    @functools.cached_property
    def has_compiled_code(self) -> bool:
        return is_compiled(self.modules[""])

    def current(self) -> str:
        frame: Any = sys._getframe(4)  # A module's call is never nearer than this.
        while frame is not None:
            if frame.f_code is MODULE_CALL:
                path = self._paths.get(id(frame.f_locals["self"]))
                if path is not None:
                    return path
            frame = frame.f_back
        return ""

    def running(self) -> list[str]:
        """Returns the modules whose calls are under way, innermost first."""
        found, frame = [], sys._getframe().f_back
        while frame is not None:
            if (
                frame.f_code is MODULE_CALL
                and (path := self._paths.get(id(frame.f_locals["self"]))) is not None
            ):
                found.append(path)
            frame = frame.f_back
        return found

    def unit_of(self, path: str) -> str | None:
        """Returns the innermost FSDP unit that holds the module."""
        around = (unit for unit in self.sharded_units if not unit or f"{path}.".startswith(f"{unit}."))
        return max(around, key=len, default=None)


def _is_fsdp_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))


class Tape(WriteGuards):
    """Applies decisions that a `CheckedTape` has already tried. This is the path of almost every step."""

    is_checked = False

    def __init__(self, paths: ModulePaths, decisions: Decisions) -> None:
        super().__init__(is_sharded=bool(paths.sharded_units))
        self.paths = paths
        self._decisions = decisions
        self.unknown_bytes = 0  # of outputs that no decision covers
        self.saved_elements = 0  # It grows with the step, also where the batch's shapes do not.
        self.allowance: float | None = None  # the bytes that a replay may leave behind, if limited
        self._occurrences: dict[tuple[str, str], int] = {}
        self._count = self._saves = 0
        self._saves_left = dict(decisions.unwatched)
        self._saved_before = 0, 0

    def unwatched_modules(self) -> dict[str, nn.Module]:
        """Returns the modules in which this step drops nothing, so that the tape need not see their ops."""
        paths, unwatched = self.paths, self._decisions.unwatched
        if not unwatched or self._is_sharded or paths.has_compiled_code or self._watches_calls():
            return {}
        return {path: paths.modules[path] for path in unwatched}

    def begin_unwatched(self, path: str) -> bool:
        """Returns whether the module's ops may go unseen. If so, `end_unwatched` must follow."""
        self._saved_before = self._saves, self.saved_elements
        return path in self._decisions.unwatched and self.before_unseen_ops()

    def end_unwatched(self, path: str) -> None:
        if self.after_unseen_ops():  # The results stand, but each such write costs memory or a copy.
            self._decisions.unwatched.clear()
        saves, elements = self._saves - self._saved_before[0], self.saved_elements - self._saved_before[1]
        self._saves_left[path] -= saves
        if saves and (surplus := min(-self._saves_left[path], saves)) > 0:  # New layers have run.
            self.unknown_bytes += _BYTES_PER_ELEMENT * elements * surplus // saves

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
        if info.name in self._decisions.names:  # Its `out=` form is never replayed, but counts in the keys.
            return self._deciding(info)
        if info.writes or info.statistics:
            return lambda *args, **kwargs: self._run_keeping(info, args, kwargs)
        return info.call

    def _deciding(self, info: OpInfo) -> Callable[..., Any]:
        next_key, drops_of, writes = self._next_key, self._decisions.drops.get, info.writes or info.statistics

        def run(*args: Any, **kwargs: Any) -> Any:
            drops = drops_of(key := next_key(info))
            if drops and info.replayable and torch.is_grad_enabled():
                return self._run_dropping(info, key, drops, args, kwargs)
            result = self._run_keeping(info, args, kwargs) if writes else info.call(*args, **kwargs)
            if drops is None:
                self.unknown_bytes += sum(s.nbytes() for s in storages_of(outputs_of(result)[0]))
            return result

        return run

    def _run_dropping(
        self, info: OpInfo, key: OpKey, drops: tuple[Drop, ...], args: Args, kwargs: Kwargs
    ) -> Any:
        self._snapshots = drops[-1].reads_outside_state
        # A rerun is recorded first, because the op may overwrite its inputs and moves the generator on.
        rerun = self._rerun_recipe(info, args, kwargs) if drops[-1].shortcut is None else None
        result = self._run_keeping(info, args, kwargs)
        outputs = (result,) if type(result) is Tensor else outputs_of(result)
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
            for tensor in info.written(args, kwargs):
                if type(tensor) is Tensor and has_storage(tensor):
                    self._before_storage_write(tensor.untyped_storage())
                else:
                    self.before_write((tensor,))
        return info.call(*args, **kwargs)

    def _drop(self, output: Tensor, recipe: Recipe, name: Any, cached: bool) -> LiveValue | None:
        inner = dense(output)
        if inner is None:
            return None
        storage = inner.untyped_storage()
        value = LiveValue(None, storage.nbytes(), recipe)
        self._note_dropped(storage, value)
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
            return self._capture_shortcut(call, args, outputs)
        except Unrecordable:
            return None

    def _capture_shortcut(self, call: Call, args: Args, outputs: Any) -> Recipe:
        func, operands = call
        given, made = set(map(id, args)), set(map(id, outputs))
        sources: list[ValueView] = []
        recorded = list(
            operands
        )  # What is neither given nor made is a residue, which nothing else can write.
        for at, operand in enumerate(operands):
            if id(operand) in given:
                recorded[at] = self._record(operand, sources)
            elif id(operand) in made:
                recorded[at] = self._source(operand, is_new=True)
                sources.append(recorded[at])
        return Recipe(func, recorded, {}, sources)

    def _capture(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Recipe:
        sources: list[ValueView] = []
        recorded = list(args)
        for at, argument in enumerate(args):
            if type(argument) not in _CONSTANTS:
                recorded[at] = self._record(argument, sources)
        named = kwargs and {name: self._record(argument, sources) for name, argument in kwargs.items()}
        return Recipe(func, recorded, named, sources)

    def _record(self, argument: Any, sources: list[ValueView]) -> Any:
        kind = type(argument)
        if (
            kind is nn.Parameter
            and argument.dim() == 1
            and argument.is_cpu
            and argument.nbytes <= _VECTOR_BYTES
        ):
            return argument.clone()  # For a bias, that is quicker than the checksums that it would need.
        if kind is list:
            is_constant = not argument or type(argument[0]) is int
            return argument if is_constant else tuple(self._record(item, sources) for item in argument)
        if kind not in _CONSTANTS and isinstance(argument, Tensor):
            sources.append(argument := self._source(argument))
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

    def pack(self, tensor: Tensor) -> Any:
        """Returns what autograd saves: a `ValueView` of a dropped value, else the tensor and its version."""
        kind = type(tensor)
        if kind is nn.Parameter:
            return tensor, version_of(tensor), None
        self.saved_elements += tensor.numel()
        self._saves += 1
        if self._dropped or self.is_checked:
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
        if kind is not Tensor or not count_dispatch_modes():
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
        if self._marked:
            self._notice_unseen_writes()
        value = packed.value
        return packed.view(materialise(value, self.allowance) if value.latest is None else value.latest)

    def _with_new_data(self, reference: Callable[[], Tensor | None], next_node: int) -> Tensor | None:
        """Returns a saved input that has new `.data`. Autograd would see that in no saved output."""
        tensor = self._given_new_data.get(id(reference()))
        if tensor is None or (tensor.grad_fn is not None and node_number(tensor.grad_fn) == next_node - 1):
            return None
        return tensor


def _modified_in_place(shape: torch.Size, version: int, expected: int) -> RuntimeError:
    """Returns torch's own error, because saved-tensor hooks switch off the check that raises it."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(shape)} is at version {version}; expected version {expected} instead."
    )
