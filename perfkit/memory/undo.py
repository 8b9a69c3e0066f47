"""Keeps what it takes to undo a real step, cheaply enough to do so at every step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from perfkit._torch.modules import REROUTED_CALL, buffers_of
from perfkit._torch.tensors import copy_each, version_of
from perfkit.core.rng import Randomness
from perfkit.core.snapshot import container_restorer, reachable
from perfkit.core.storages import dense, storages_of
from perfkit.memory.model_parts import ModelParts
from perfkit.memory.outer_state import OuterState
from perfkit.memory.raw_writes import RawWrites
from perfkit.microbatch.state import ModuleState
from perfkit.trainer import user_code

_SMALL_BYTES = 64 * 2**10
_MOST_CHAINED = 64
_MACHINERY = {*vars(nn.Module()), "_trainer", "_fabric_optimizers", "_metric_attributes", "_hparams"}
_MACHINERY |= {"_hparams_initial", "_param_requires_grad_state"}
_PLAIN = frozenset((type(None), bool, int, float, str, tuple, torch.dtype, torch.device))


class StepUndo:
    """Random state, buffers, attributes, hooks, schedules, the batch and the outer state, as at `mark`.

    It copies no weight. With `may_copy_more`, it copies a large tensor once a step has been seen to write it.
    """

    def __init__(self, trainer: Any, outer: OuterState, may_copy_more: bool) -> None:
        self._trainer, self._outer, self._may_copy_more = trainer, outer, may_copy_more
        self._module = module = trainer.lightning_module
        self._randomness = Randomness(trainer.strategy.root_device)
        self._blends_weights = user_code.blends_weights(user_code.mentions(module.training_step, module))
        self._list_the_parts()
        self._copied: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._state: ModuleState | None = None
        self._steps = 0

    def _list_the_parts(self) -> None:
        self._parts = parts = ModelParts(self._module)
        self.weights = parts.weights
        # A library's layers keep only settings and caches in their attributes.
        self._own = {
            name: inner
            for name, inner in parts.modules.items()
            if not type(inner).__module__.startswith(("torch.", "transformers."))
        }
        self._attribute_tables = [vars(m) for name, m in parts.modules.items() if name not in self._own]
        self._kinds: dict[str, tuple[tuple[type, ...], bool]] = {}
        self._written: set[int] = set()  # the places, among the large tensors, of those that steps write

    def mark(self, batch: Any) -> None:
        self.close()
        if self._parts.have_changed():
            self._list_the_parts()
        self._random_state = self._randomness.of_all()
        in_batch = reachable([batch])
        self._restorers: list[Callable[[], Any]] = [*self._outer.restorers(), self._parts.hooks_restorer()]
        self._restorers += [container_restorer(item) for item in in_batch if isinstance(item, list | dict)]
        stateful = {name: inner for name, inner in self._own.items() if not self._is_plain(name, inner)}
        buffer_tables, schedules = list(filter(None, self._parts.buffer_tables)), self._schedules()
        self._tables = [table for table in buffer_tables if isinstance(table, dict)]
        self._tables += [vars(inner) for name, inner in self._own.items() if name not in stateful]
        self._tables += self._attribute_tables + schedules
        self._entries = [table.copy() for table in self._tables]
        self._modes = [(inner, inner.training) for inner in stateful.values()]
        self._state = ModuleState(stateful, None, restorable=True, with_buffers=False)
        small, large = _split_by_size(buffer_tables)
        small += [table["lr"] for table in schedules if isinstance(table.get("lr"), Tensor)]
        self._large = [
            *large,
            *(item for item in in_batch if isinstance(item, Tensor) and not item.is_inference()),
        ]
        uncopied = (self._large, [] if self._blends_weights else self.weights)
        self._raw = RawWrites(lambda: itertools.chain(*uncopied))
        self._versions = list(map(version_of, self._large))
        self._weight_versions = sum(map(version_of, self.weights))
        self._trains = [weight.requires_grad for weight in self.weights]
        self._copy([*small, *(t for at, t in enumerate(self._large) if at in self._written)])

    def _schedules(self) -> list[dict[str, Any]]:
        """Returns the optimizers' settings and the schedulers' attributes, which a step may advance."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        schedulers += [item for item in vars(self._module).values() if isinstance(item, LRScheduler)]
        for scheduler in schedulers:  # One may chain others.
            lists = (item for item in vars(scheduler).values() if isinstance(item, list | tuple))
            schedulers += [
                item for items in lists for item in items[:_MOST_CHAINED] if isinstance(item, LRScheduler)
            ]
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        return groups + [vars(scheduler) for scheduler in schedulers]

    def _is_plain(self, name: str, module: nn.Module) -> bool:
        """Whether its attributes are all numbers and the like, so that a copy of their table will do."""
        kinds = tuple(map(type, vars(module).values()))
        known = self._kinds.get(name)
        if known is None or known[0] != kinds:
            own = (value for key, value in vars(module).items() if key not in _MACHINERY)
            known = self._kinds[name] = kinds, all(type(value) in _PLAIN for value in own)
        return known[1]

    def _copy(self, tensors: list[Tensor]) -> None:
        if len(tensors) != len(self._copied) or any(
            one is not other or one.shape != copy.shape or one.device != copy.device
            for one, other, copy in zip(tensors, self._copied, self._copies, strict=True)
        ):
            self._copied, self._copies = tensors, [tensor.detach().clone() for tensor in tensors]
        elif tensors:
            with torch.no_grad():
                copy_each(self._copies, tensors)

    def why_not(self) -> str | None:
        """Returns why the step cannot be undone, or None."""
        raw = self._raw.written()
        has_moved = sum(map(version_of, self.weights)) != self._weight_versions
        if self._blends_weights or has_moved or not raw.isdisjoint(map(id, self.weights)):
            return "the step has changed weights"
        if self._parts.have_changed():
            return "the step has added or replaced a layer"
        if self._outer.takes_from_an_iterator:
            return "the step may have taken an item from an iterator that the module does not hold"
        if self._now_written(raw) - self._written:
            return "the step has written its batch or a large buffer in place"
        return None

    def _now_written(self, raw: set[int]) -> set[int]:
        pairs = enumerate(zip(self._large, self._versions, strict=True))
        return {at for at, (tensor, version) in pairs if version_of(tensor) != version or id(tensor) in raw}

    def restore(self) -> None:
        assert self._state is not None
        self._state.rewind()
        for table, before in zip(self._tables, self._entries, strict=True):
            before.pop(REROUTED_CALL, None)  # That one is the running tape's.
            for key in table.keys() - before.keys() - {REROUTED_CALL}:
                del table[key]
            table.update(before)
        for restore in self._restorers:
            restore()
        for tensor, copy in zip(self._copied, self._copies, strict=True):
            tensor.data.copy_(copy) if tensor.shape == copy.shape else setattr(tensor, "data", copy.clone())
        for inner, is_training in self._modes:
            inner.training = is_training
        for weight, trains in zip(self.weights, self._trains, strict=True):
            if weight.requires_grad != trains:
                weight.requires_grad_(trains)
        self._randomness.set_all(self._random_state)

    @contextmanager
    def with_its_draws(self) -> Iterator[None]:
        """Inside, the random state is as it was at the last `mark`."""
        now = self._randomness.of_all()
        self._randomness.set_all(self._random_state)
        try:
            yield
        finally:
            self._randomness.set_all(now)

    def close(self) -> None:
        """Lets go of the step, which stands."""
        if self._state is not None:
            self._state.close()
            self._raw.close()
            self._steps += 1
            if (
                self._may_copy_more
            ):  # Comparing checksums waits for the device, so it is done ever less often.
                self._written |= self._now_written(
                    self._raw.written() if self._steps.bit_count() == 1 else set()
                )
            del self._raw
            if self._written:  # They may be the batch's.
                self._copied, self._copies = [], []
            self._state, self._restorers, self._entries, self._large = None, [], [], []


def bytes_to_undo(module: nn.Module) -> Counter[str]:
    """Returns what a `StepUndo` holds on each device, if it copies no more than it must."""
    found = Counter[str]()
    for buffer in _split_by_size(map(buffers_of, module.modules()))[0]:
        found[str(next(storages_of(buffer)).device)] += buffer.nbytes
    return found


def _split_by_size(tables: Iterable[dict[str, Any]]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the buffers to copy at every step, and the others. No version shows a write to statistics."""
    small, large = list[Tensor](), list[Tensor]()
    for name, buffer in (item for table in tables for item in table.items() if item[1] is not None):
        is_dense = not nn.parameter.is_lazy(buffer) and dense(buffer) is not None
        is_small = is_dense and (buffer.nbytes <= _SMALL_BYTES or name in ("running_mean", "running_var"))
        (small if is_small else large).append(buffer)
    return small, large
