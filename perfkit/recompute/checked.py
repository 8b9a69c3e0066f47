"""A tape that trusts nothing: it tries each replay before relying on it, and checks it again in backward.

What it learns goes into `ReplayChecks`, from which the plain `Tape` gets its decisions.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from perfkit._torch.tensors import no_dispatch, storage_id
from perfkit.core.storages import copy_of, dense, storages_of
from perfkit.core.trees import tensors_among
from perfkit.errors import PerfkitError
from perfkit.formats.checkpoint_plan import OpKey
from perfkit.recompute import pointer_escapes
from perfkit.recompute.checksums import checksum, words_of
from perfkit.recompute.first_step import FirstStepPolicy
from perfkit.recompute.offloading import through_the_host
from perfkit.recompute.ops import Args, Kwargs, OpInfo, outputs_of
from perfkit.recompute.shortcuts import Shortcut
from perfkit.recompute.tape import Decisions, Drop, ModulePaths, Tape
from perfkit.recompute.unwatched import ModuleCalls
from perfkit.recompute.values import LiveValue, Recipe, ValueView, no_ambient_state
from perfkit.recompute.write_guards import SNAPSHOT_BYTES, CopyProbe, Unrecordable, could_be_small_state

Output = tuple[OpKey, int]
_SAVED_THEN_WRITTEN = "its storage is written after autograd saved it"


class ReplayMismatch(PerfkitError):
    """In backward, the replay of `output` gave other values than forward did."""

    def __init__(self, message: str, output: Output | None = None) -> None:
        super().__init__(message)
        self.output = output


@dataclass
class ReplayChecks:
    """What checked steps have shown about one model."""

    seen: set[OpKey] = field(default_factory=set)
    exact: dict[Output, Shortcut | None] = field(default_factory=dict)  # None: by running the op again
    kept: dict[Output, str] = field(default_factory=dict)  # never replayed, and why
    read_outside_state: set[OpKey] = field(default_factory=set)
    calls: ModuleCalls = field(default_factory=ModuleCalls)

    def decisions(self, wanted: Mapping[Output, bool], offloaded: Container[Output] = ()) -> Decisions:
        """Returns the part of a plan (output -> stays once replayed) that is known to be safe."""
        drops: dict[OpKey, tuple[Drop, ...]] = dict.fromkeys(self.seen, ())
        for output in sorted(wanted, reverse=True):
            key, index = output
            if output in self.exact and output not in self.kept:
                shortcut = through_the_host(index) if output in offloaded else self.exact[output]
                drops[key] += (Drop(index, wanted[output], shortcut, key in self.read_outside_state),)
        dropping = [key for key, dropped in drops.items() if dropped]
        return Decisions(drops, frozenset(key[1] for key in dropping), self.calls.unwatched(dropping))


@dataclass(slots=True)
class _Summed:
    source: ValueView
    checksum: Tensor


class CheckedTape(Tape):
    """Drops the `wanted` outputs, or follows a `FirstStepPolicy`, and checks each replay.

    Those that are `offloaded` too come back from host memory, and are not computed again.
    """

    is_checked = True
    _probes_reads = True

    def __init__(
        self,
        paths: ModulePaths,
        checks: ReplayChecks,
        wanted: Mapping[Output, bool] | FirstStepPolicy,
        offloaded: Container[Output] = (),
    ) -> None:
        super().__init__(paths, Decisions({}, frozenset()))
        self.checks, self._offloaded = checks, offloaded
        self._policy = wanted if isinstance(wanted, FirstStepPolicy) else None
        self._wanted = {} if isinstance(wanted, FirstStepPolicy) else wanted
        self._born: set[int] = set()  # addresses of the storage objects made in this step
        self._ambient = _ambient_settings()
        self._saves_by_module = Counter[str]()
        may_go_unwatched = self._probes_reads and self._policy is None and not self._is_sharded
        self._probe = CopyProbe() if may_go_unwatched and checks.calls.allow_copy_on_write else None
        self._histories: weakref.WeakKeyDictionary[UntypedStorage, _History] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self.checks.calls.saves |= self._saves_by_module
        super().close()

    # A subclass may observe these.

    def _is_of_interest(self, output: Output) -> bool:
        return self._policy is not None or output in self._wanted

    def _overhead(self) -> AbstractContextManager[Any]:
        """Surrounds work that a plain step would not do."""
        return no_ambient_state()

    def _call(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        return info.call(*args, **kwargs)

    def _try(self, output: Output, recipe: Recipe) -> UntypedStorage:
        return recipe.run().untyped_storage()

    def _after_op(self, info: OpInfo, key: OpKey, result: Any, recipes: dict[int, Recipe]) -> None:
        pass

    # Forward.

    def _watches_calls(self) -> bool:
        return True

    @contextmanager
    def in_backward(self, roots: Any) -> Iterator[None]:
        if self._policy is not None:
            self.allowance = self._policy.replay_allowance()
        with pointer_escapes.profile_hook(None):
            yield

    def route(self, info: OpInfo) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with pointer_escapes.profile_hook(None):
                return self._run_checking(info, self._next_key(info), args, kwargs)

        return run

    def _run_keeping(self, info: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        self.before_write(info.written(args, kwargs))
        result = self._call(info, args, kwargs)
        if not info.writes:
            self._note_born(outputs_of(result))
        return result

    def _note_born(self, candidates: Iterable[Any]) -> None:
        tensors = (item for item in candidates if isinstance(item, Tensor))
        self._born.update(storage_id(storage) for tensor in tensors for storage in storages_of(tensor))

    def _capture_target(self, recipe: Recipe, info: OpInfo, target: Tensor) -> None:
        if any(storage_id(storage) not in self._born for storage in storages_of(target)):
            raise Unrecordable  # Dropping something that outlives the step would free nothing.
        super()._capture_target(recipe, info, target)

    def _wants_snapshot(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        return storage_id(storage) not in self._born and could_be_small_state(tensor, storage)

    def _run_checking(self, info: OpInfo, key: OpKey, args: Args, kwargs: Kwargs) -> Any:
        self.checks.seen.add(key)
        self.checks.calls.note_op(self.paths.running(), key)
        if self._policy is not None and self._policy.cuts_here(sum(v.nbytes for v in self._dropped.values())):
            for value in list(self._dropped.values()):
                if (storage := value.alive()) is not None:
                    self._keep_after_all(storage)
        read = [storage for tensor in tensors_among((args, kwargs)) for storage in storages_of(tensor)]
        self._stop_at_shard_border(read, key[0])
        candidates = self._candidates(info, key, read, args)
        with self._overhead():
            rerun = self._rerun_recipe(info, args, kwargs) if self._may_rerun(key, candidates) else None
            lent = _lend_overwritten(rerun) if (key, 0) not in self.checks.exact else []
        self._probe_reads(read)
        result = self._run_keeping(info, args, kwargs)
        self._probe_reads(())
        outputs = outputs_of(result)
        recipes: dict[int, Recipe] = {}
        with self._overhead():
            for index in candidates:
                recipe = self._exact_recipe(info, (key, index), args, outputs, None if index else rerun)
                if recipe is None:
                    continue
                recipes[index] = recipe
                if (key, index) in self._offloaded:
                    recipe = self._shortcut_recipe(through_the_host(index), args, outputs)
                if recipe is not None and (self._policy is not None or (key, index) in self._wanted):
                    self._drop(outputs[index], recipe, (key, index), self._wanted.get((key, index), False))
        for value in lent:
            value.storage = None
        self._remember(key, recipes, outputs)
        self._after_op(info, key, result, recipes)
        return result

    def _probe_reads(self, storages: Iterable[UntypedStorage]) -> None:
        """Keeps every module watched if copy-on-write would take memory that the plan does not count."""
        if self._probe is not None:
            with self._overhead():
                if self._probe.found_one():
                    self.checks.calls.allow_copy_on_write = False
                for storage in storages:
                    if id(storage) in self._dropped or self._pinned_value(storage):
                        self._probe.before_read(storage)

    def _candidates(self, info: OpInfo, key: OpKey, read: list[UntypedStorage], args: Args) -> list[int]:
        """Returns the outputs that may be replayed, last first."""
        if not info.replayable or not torch.is_grad_enabled():  # That includes a custom Function's ops.
            return []
        indices = sorted({0, *info.shortcuts}, reverse=True)
        reason = None
        if any(self._history(storage).exposed for storage in read):
            reason = "it reads a tensor whose address was handed out"
        elif info.writes and any(self._history(storage).saved for storage in storages_of(args[0])):
            reason = _SAVED_THEN_WRITTEN
        elif _ambient_settings() != self._ambient:
            reason = "it ran on a side stream or under other backend settings"
        elif info.name == "convolution" and args[6] and args[0].is_cuda and not _deterministic_cudnn():
            reason = "a transposed convolution is not deterministic on CUDA"
        if reason:
            self.checks.kept.update(dict.fromkeys(((key, index) for index in indices), reason))
        outputs = [(key, index) for index in indices if (key, index) not in self.checks.kept]
        return [output[1] for output in outputs if self._is_of_interest(output)]

    def _may_rerun(self, key: OpKey, candidates: list[int]) -> bool:
        return 0 in candidates and self.checks.exact.get((key, 0)) is None

    def _exact_recipe(
        self, info: OpInfo, output: Output, args: Args, outputs: Any, rerun: Recipe | None
    ) -> Recipe | None:
        tensor = outputs[output[1]]
        inner = dense(tensor) if isinstance(tensor, Tensor) else None
        if inner is None or inner.is_meta or not inner.numel():
            return None
        if any(operand.device != tensor.device and operand.dim() for operand in tensors_among(args)):
            return None  # a copy between devices
        if output in self.checks.exact:
            known = self.checks.exact[output]
            return self._shortcut_recipe(known, args, outputs) if known else rerun
        for shortcut in dict.fromkeys((info.shortcuts.get(output[1]), None)):
            recipe = self._shortcut_recipe(shortcut, args, outputs) if shortcut else rerun
            if recipe is None or not _same_bytes(self._try(output, recipe), inner.untyped_storage()):
                continue
            if shortcut is None or _survives_probe(shortcut, info, args):
                self.checks.exact[output] = shortcut
                return recipe
        if rerun is not None:
            self.checks.kept[output] = "running it again gave other bits"
        return None

    # What each storage has been through, so that a later surprise can be traced back.

    def _history(self, storage: UntypedStorage) -> _History:
        history = self._histories.get(storage)
        if history is None:
            history = self._histories[storage] = _History()
        return history

    def _remember(self, key: OpKey, recipes: dict[int, Recipe], outputs: Any) -> None:
        for index, recipe in recipes.items():
            for source in recipe.sources:
                if source.value.is_snapshot:
                    self.checks.read_outside_state.add(key)
                storage = source.value.storage if source.value.storage is not None else source.value.alive()
                if storage is not None:
                    self._history(storage).readers.append((key, index))
            for storage in storages_of(outputs[index]):
                self._history(storage).maker = (key, index)

    def _forbid(self, outputs: list[Output | None], reason: str) -> None:
        for output in outputs:
            if output is not None:
                self.checks.kept.setdefault(output, reason)

    def _stop_at_shard_border(self, read: list[UntypedStorage], module: str) -> None:
        """Keeps what another FSDP unit made, since its weights are away during this one's backward."""
        for storage in read if self.paths.sharded_units else ():
            maker = self._history(storage).maker
            if maker and self.paths.unit_of(maker[0][0]) != self.paths.unit_of(module):
                self._forbid([maker], "it crosses into another FSDP unit")
                self._keep_after_all(storage)

    def _on_escape(self, storage: UntypedStorage, reason: str) -> None:
        history = self._history(storage)
        self._forbid([history.maker, *history.readers], reason)
        with self._overhead(), no_dispatch():
            self._before_storage_write(storage)
        history.exposed |= reason == pointer_escapes.ADDRESS

    def before_unseen_write(self, storage: UntypedStorage, may_come_later: bool) -> None:
        with pointer_escapes.profile_hook(None):
            if not self._is_closed:  # So that the plan counts on none of what depends on it.
                self._on_escape(
                    storage, pointer_escapes.ADDRESS if may_come_later else pointer_escapes.CUSTOM_FUNCTION
                )
            super().before_unseen_write(storage, may_come_later)

    def before_extension_call(self) -> None:
        with self._overhead():
            super().before_extension_call()

    def _before_storage_write(self, storage: UntypedStorage) -> None:
        history = self._history(storage)
        if history.saved:
            self._forbid([history.maker], _SAVED_THEN_WRITTEN)
        if storage_id(storage) not in self._born and storage.nbytes() > SNAPSHOT_BYTES:
            self._forbid([*history.readers], "it reads a weight or buffer that the step overwrites")
        history.maker, history.readers = None, []
        if self._probe is not None:
            self._probe.before_write(storage)
        with self._overhead():
            super()._before_storage_write(storage)

    # Backward.

    def pack(self, tensor: Tensor) -> Any:
        with pointer_escapes.profile_hook(None):
            storages = list(storages_of(tensor))
            self._stop_at_shard_border(storages, self.paths.current())
            for storage in storages:
                self._history(storage).saved = True
                if self._policy is not None and (value := self._dropped.get(id(storage))) and not value.saved:
                    self._policy.note_saved(value.nbytes)
            saves, packed = self._saves, super().pack(tensor)
            if self._saves > saves:
                self._saves_by_module.update(set(self.paths.running()))
            if type(packed) is not ValueView or packed.value.recipe is None:
                return packed
            with self._overhead(), no_dispatch():
                return _Summed(packed, checksum(storages[0], packed.dtype))

    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is not _Summed:
            tensor = super().unpack(packed)
            self._probe_reads(storages_of(tensor))
            return tensor
        self._probe_reads(())
        value = packed.source.value
        with self._overhead():
            tensor = super().unpack(packed.source)
            if value.latest is None and value.storage is not None and not value.is_original:
                with no_dispatch():
                    same = torch.equal(checksum(value.storage, packed.source.dtype), packed.checksum)
                if not same:
                    raise _unseen_write(value)
        return tensor


@dataclass(slots=True)
class _History:
    maker: Output | None = None
    readers: list[Output] = field(default_factory=list)
    saved: bool = False
    exposed: bool = False


def _lend_overwritten(rerun: Recipe | None) -> list[LiveValue]:
    """Copies the dropped inputs that the op will overwrite, since trying its replay needs them."""
    lent = []
    for source in () if rerun is None else (rerun.target, *(rerun.args[at] for at in rerun.scratch)):
        if type(source) is ValueView and (storage := source.value.alive()) is not None:
            source.value.storage = copy_of(storage)
            lent.append(source.value)
    return lent


def _ambient_settings() -> tuple[Any, ...]:
    """Returns the settings that choose kernels. An op under other ones is kept, not replayed."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    stream = None
    if torch.cuda.is_initialized():
        stream = [torch.cuda.current_stream(index) for index in range(torch.cuda.device_count())]
    precisions = (backends.cuda.matmul, cudnn.conv, backends.mkldnn.matmul)
    kernels = (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, backends.mkldnn.enabled)
    return stream, kernels, [backend.fp32_precision for backend in precisions], torch.get_num_threads()


def _deterministic_cudnn() -> bool:
    return bool(torch.backends.cudnn.deterministic) or torch.are_deterministic_algorithms_enabled()


def _same_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    if first.nbytes() != second.nbytes() or first.device != second.device:
        return False
    return torch.equal(words_of(first), words_of(second))


def _survives_probe(shortcut: Shortcut, info: OpInfo, args: Args) -> bool:
    if shortcut.probe is None:
        return True
    probe = shortcut.probe(args)
    outputs = outputs_of(info.func(*probe))
    call = shortcut.make(probe, outputs)
    return call is not None and _same_bytes(*(next(storages_of(t)) for t in (call[0](*call[1]), outputs[0])))


def _unseen_write(value: LiveValue) -> ReplayMismatch:
    (module, op, _), _ = value.name
    return ReplayMismatch(
        f"Recomputing {op} in module {module or '(the root)'!r} gave other values than forward did. "
        "Something that perfkit cannot see, most likely a C++ kernel, wrote to its output or its inputs. "
        "No optimizer step has used these gradients. Call that kernel directly or from a "
        "torch.autograd.Function, or train without recompute.",
        value.name,
    )
