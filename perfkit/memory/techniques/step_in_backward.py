"""Updates each weight as soon as backward has made its gradient, and frees that gradient."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from perfkit.core.optimizers import weights_of
from perfkit.errors import PerfkitError
from perfkit.measure.capacity import has_temporaries
from perfkit.measure.listeners import EARLY_UPDATES
from perfkit.memory.techniques import partial_update
from perfkit.memory.techniques.partial_update import Group
from perfkit.recompute.values import no_ambient_state

_BUCKETS, _FEWEST_BUCKETS, _SMALL_BUCKET_BYTES = 128, 16, 512 * 2**10
_TEMPORARIES, _MOST_STATE = 3, 3  # of Adam, as multiples of what it updates at once
_LEAST_BYTES = 32 * 2**10  # that are worth a call of the optimizer
_MS_PER_UPDATE = 0.15
_SLICE_MULTIPLE = 256


class StepInBackward:
    """One optimizer's updates. Small weights wait until they fill a bucket, and large ones go in slices.

    What is left when backward ends, the optimizer's own step updates as usual.
    """

    def __init__(self, optimizer: Optimizer, late: Collection[int]) -> None:
        """`late` has the ids of the weights that must wait for that."""
        self._optimizer = optimizer
        trained = [
            (at, w) for at, g in enumerate(optimizer.param_groups) for w in g["params"] if w.requires_grad
        ]
        self._late = [weight for _, weight in trained if id(weight) in late]
        self._group_of = {weight: at for at, weight in trained}
        self._groups = {weight: at for at, weight in trained if id(weight) not in late}
        self.offloads, self._has_temporaries = False, has_temporaries(optimizer)
        total = sum(weight.nbytes for _, weight in trained)
        self._bucket_bytes = max(
            total // _BUCKETS,
            min(total // _FEWEST_BUCKETS, _SMALL_BUCKET_BYTES),
            min(total // 4, _LEAST_BYTES),
            1,
        )
        self._slices_alike: dict[tuple[int, torch.device, torch.dtype], bool] = {}
        self._lock = threading.Lock()  # Backward has a thread for each device.
        self._waiting: dict[Tensor, None] = {}
        self._waiting_bytes = 0
        self._before_update: Callable[[list[Tensor]], None] | None = None
        self._clip_value: float | None = None
        self._with_old_state: set[Tensor] | None = None  # in a step that makes new state
        self._on_cpu = self._groups_with_cpu_weights()
        self.updated: set[Tensor] = set()  # in this step

    @property
    def added_ms(self) -> float:
        return _MS_PER_UPDATE * sum(weight.nbytes for weight in self._groups) / self._bucket_bytes

    def waiting_bytes(self, offloads: bool = False) -> Counter[str]:
        """Returns the most that gradients and temporaries take on each device, but for the last gradient."""
        at_once, late = Counter[str](), Counter[str]()
        for weight in (*self._groups, *self._late):
            is_whole = weight not in self._groups or not self._is_sliced(weight)
            at_once |= Counter({str(weight.device): max(self._bucket_bytes, weight.nbytes * is_whole)})
            late[str(weight.device)] += weight.nbytes * (weight not in self._groups)
        copies = _TEMPORARIES * self._has_temporaries + _MOST_STATE * offloads
        return late + Counter(
            {device: self._bucket_bytes + copies * size for device, size in at_once.items()}
        )

    def _is_sliced(self, weight: Tensor) -> bool:
        if weight.nbytes <= self._bucket_bytes or not partial_update.can_slice(self._optimizer, weight):
            return False
        if (key := (self._group_of[weight], weight.device, weight.dtype)) not in self._slices_alike:
            self._slices_alike[key] = partial_update.slices_alike(
                self._optimizer, self._group(key[0]), weight
            )
        return self._slices_alike[key]

    def _group(self, at: int) -> Group:
        """torch picks its `foreach` code only if a whole group suits it, and a bucket must agree."""
        group = self._optimizer.param_groups[at]
        is_open = group.get("foreach", False) is None and not group.get("fused")
        return {**group, "foreach": False} if is_open and at in self._on_cpu else group

    def _groups_with_cpu_weights(self) -> set[int]:
        return {at for weight, at in self._group_of.items() if weight.is_cpu}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for weight in self._groups:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._on_gradient))
            yield

    @contextmanager
    def during(
        self, before_update: Callable[[list[Tensor]], None], clip_value: float | None
    ) -> Iterator[None]:
        """Surrounds the backward pass that updates. `before_update` gets the weights about to change."""
        self._before_update, self._clip_value = before_update, clip_value
        self._on_cpu = self._groups_with_cpu_weights()  # A placement may have changed.
        try:
            yield
        finally:
            self._before_update, self._waiting, self._waiting_bytes = None, {}, 0

    def end_step(self) -> None:
        """Puts the state in the order that plain training gives it. Call it after the optimizer's step."""
        state = self._optimizer.state
        if (old := self._with_old_state) is not None:
            for weight in (w for w in weights_of(self._optimizer) if w in state and w not in old):
                state[weight] = state.pop(weight)
        self.updated, self._with_old_state = set(), None

    def _note_update(self, weights: list[Tensor]) -> None:
        self.updated.update(weights)
        if self._with_old_state is None and any(weight not in self._optimizer.state for weight in weights):
            self._with_old_state = set(self._optimizer.state)

    def _on_gradient(self, weight: Tensor) -> None:
        if self._before_update is None:
            return
        with self._lock:
            if weight in self.updated:
                raise _added_to_after_the_update(weight)
            if weight in self._waiting:
                return
            if weight.nbytes > self._bucket_bytes:
                self._update([weight])
            else:
                if self._waiting_bytes + weight.nbytes > self._bucket_bytes:
                    waiting, self._waiting, self._waiting_bytes = list(self._waiting), {}, 0
                    self._update(waiting)
                self._waiting[weight] = None
                self._waiting_bytes += weight.nbytes

    def _update(self, weights: list[Tensor]) -> None:
        assert self._before_update is not None
        self._before_update(weights)
        self._note_update(weights)
        with EARLY_UPDATES.told(), no_ambient_state():
            if self._clip_value is not None:
                torch.nn.utils.clip_grad_value_(weights, self._clip_value)
            self._step_on(weights)
        for weight in weights:
            weight.grad = None

    def _step_on(self, weights: list[Tensor]) -> None:
        """They are one large weight, or a bucket of small ones."""
        optimizer, offloads = self._optimizer, self.offloads
        for at in {self._group_of[weight] for weight in weights}:
            own = [weight for weight in weights if self._group_of[weight] == at]
            if self._is_sliced(own[0]):
                elements = -(-self._bucket_bytes // own[0].itemsize // _SLICE_MULTIPLE) * _SLICE_MULTIPLE
                partial_update.update_in_slices(optimizer, self._group(at), own[0], elements, offloads)
            else:
                partial_update.update(optimizer, self._group(at), own, offloads)

    def update_the_rest(self) -> list[Tensor]:
        """Updates and returns each weight that still has a gradient, in buckets. The gradients stay."""
        rest = [weight for weight in self._group_of if weight.grad is not None]
        buckets, room = list[list[Tensor]](), 0
        for weight in rest:
            if weight.nbytes > room:
                buckets, room = [*buckets, []], self._bucket_bytes
            buckets[-1].append(weight)
            room -= weight.nbytes
        self._note_update(rest)
        with no_ambient_state():
            for bucket in buckets:
                self._step_on(bucket)
        return rest


def _added_to_after_the_update(weight: Tensor) -> PerfkitError:
    return PerfkitError(
        f"Backward added to the gradient of a weight of shape {list(weight.shape)} after MemoryBudget had "
        "updated it, as it may where a reentrant checkpoint begins to share a weight in mid-run. Resume "
        "from the last checkpoint, with use_reentrant=False."
    )
