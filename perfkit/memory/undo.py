"""Keeps what it takes to undo a real step, cheaply enough to do so at every step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from perfkit._torch.modules import REROUTED_CALL
from perfkit._torch.tensors import version_of
from perfkit.core.rng import Randomness
from perfkit.core.snapshot import container_restorer, reachable
from perfkit.core.storages import put_back
from perfkit.memory.buffer_copies import BufferCopies
from perfkit.memory.model_parts import ModelParts
from perfkit.memory.outer_state import OuterState
from perfkit.memory.raw_writes import RawWrites
from perfkit.microbatch.state import ModuleState
from perfkit.trainer import user_code

_TRAINS = attrgetter("requires_grad")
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
        self._buffers = BufferCopies([])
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
        self._restore_draws = self._randomness.restorer()
        in_batch = reachable([batch])
        self._restorers: list[Callable[[], Any]] = [*self._outer.restorers(), self._parts.hooks_restorer()]
        self._restorers += [container_restorer(item) for item in in_batch if isinstance(item, list | dict)]
        stateful = {name: inner for name, inner in self._own.items() if not self._is_plain(name, inner)}
        plain = (vars(inner) for name, inner in self._own.items() if name not in stateful)
        schedules = self._schedules()
        self._tables = [*plain, *self._attribute_tables, *schedules]
        self._entries = list(map(dict.copy, self._tables))
        self._modes = [(inner, inner.training) for inner in stateful.values()]
        self._buffers = self._buffers.taken_again(list(filter(None, self._parts.buffer_tables)))
        self._large = [
            *self._buffers.large,
            *(item for item in in_batch if isinstance(item, Tensor) and not item.is_inference()),
        ]
        self._versions = list(map(version_of, self._large))
        self._weight_versions = sum(map(version_of, self.weights))
        self._trains = list(map(_TRAINS, self.weights))
        copied = [table["lr"] for table in schedules if isinstance(table.get("lr"), Tensor)]
        copied += [tensor for at, tensor in enumerate(self._large) if at in self._written]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in copied]
        uncopied = (self._large, [] if self._blends_weights else self.weights)
        # These two come last, since `close` must undo them.
        self._state = ModuleState(stateful, None, restorable=True, with_buffers=False)
        self._raw = RawWrites(lambda: itertools.chain(*uncopied))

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
        self._buffers.restore()
        for tensor, copy in self._copies:
            put_back(tensor, copy)
        for inner, is_training in self._modes:
            inner.training = is_training
        for weight, trains in zip(self.weights, self._trains, strict=True):
            if weight.requires_grad != trains:
                weight.requires_grad_(trains)
        self._restore_draws()

    @contextmanager
    def with_its_draws(self) -> Iterator[None]:
        """Inside, the random state is as it was at the last `mark`."""
        with self._randomness.forked():
            self._restore_draws()
            yield

    def close(self) -> None:
        """Lets go of the step, which stands."""
        if self._state is not None:
            self._state.close()
            self._raw.close()
            self._steps += 1
            if self._may_copy_more:
                # Comparing checksums waits for the device, so it is done ever less often.
                raw = self._raw.written() if self._steps.bit_count() == 1 else set()
                self._written |= self._now_written(raw)
            if self._buffers.large and self._buffers.were_replaced():  # The old ones are freed.
                self._buffers = BufferCopies([])
            del self._raw
            self._state, self._restorers, self._entries, self._large, self._copies = None, [], [], [], []
