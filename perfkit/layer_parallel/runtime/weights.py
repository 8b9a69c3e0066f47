"""Decides when each weight is sharded over the ranks, and when it is whole.

A whole weight is always right: its layer computes with a slice, and its gradient is averaged over all
ranks. Sharding it saves that traffic and most of the optimizer's work. It is sharded once a step has shown
its split, and gathered for anything but a training step, or as soon as other code reads it.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from perfkit._torch.modules import hook_first_after_step
from perfkit._torch.tensors import gradient_hooks_of
from perfkit.core.optimizers import weights_of
from perfkit.core.source_lines import refuse_call
from perfkit.core.warn import warn
from perfkit.distributed.agreement import all_ranks_arrive
from perfkit.distributed.group import Group
from perfkit.distributed.lost_weights import refuse_saving
from perfkit.distributed.process_groups import RankLost
from perfkit.errors import PerfkitError
from perfkit.formats.parallel_plan import Split
from perfkit.layer_parallel.runtime.shard import WeightShard, host_copies, is_on_every_rank, slice_for
from perfkit.layer_parallel.runtime.split_tensor import as_plain_tensors

# They update each number by itself. LBFGS, Adafactor, Muon and LAMB look at a weight as a whole.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
READER_WAIT_S = 60.0
_REREAD_STEPS = 3  # A weight that is read again this soon is not worth sharding.


def why_not_sharded(optimizers: Iterable[optim.Optimizer]) -> str | None:
    """Returns why these optimizers need whole weights, or None."""
    unknown = [type(optimizer).__name__ for optimizer in optimizers if type(optimizer) not in _ELEMENTWISE]
    return f"{unknown[0]} may update a weight as a whole" if unknown else None


class ShardedWeights:
    """A model's weights, of which `shards` lists those that are sharded now."""

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        optimizers: Callable[[], Sequence[optim.Optimizer]],
        whole_weights_reason: str | None,
    ) -> None:
        self.shards: dict[int, WeightShard] = {}
        self._model, self._optimizers, self._whole_weights_reason = model, optimizers, whole_weights_reason
        self._splits: dict[int, tuple[nn.Parameter, Split]] = {}  # of whole weights that wait to be sharded
        self._stay_whole: set[int] = set()
        self._last_read: dict[int, int] = {}
        self._read_copies: dict[int, tuple[WeightShard, Tensor, Tensor]] = {}
        self._hooks: list[Any] = []
        self._hooked: list[optim.Optimizer] = []
        self._steps = self._reads = 0
        self._gradients_differ = False
        self._group, self._all_ranks = group, group.form_group(range(group.size), "weights")
        self._token = group.all_gather_numbers([time.time_ns()])[0][0]  # sets this fit's store keys apart

    def split_of(self, weight: Tensor) -> Split | None:
        shard = self.shards.get(id(weight))
        return shard.split if shard else None

    def part_of(self, weight: Tensor, split: Split) -> Tensor:
        if shard := self.shards.get(id(weight)):
            return shard.use()
        if (
            type(weight) is nn.Parameter
            and not is_on_every_rank(split, self._group.size)
            and id(weight) not in self._stay_whole
        ):
            self._splits.setdefault(id(weight), (weight, split))
        return slice_for(self._group.rank, weight, split)

    def begin_step(self) -> None:
        self._steps += 1
        self.leave_graph()
        optimizers = list(self._optimizers())
        if optimizers != self._hooked:  # One of them may be in its step already, so sharding waits.
            self.join_all()
            self._unhook()
            self._hooked = optimizers
            for optimizer in () if why_not_sharded(optimizers) else optimizers:
                self._hook(optimizer)
        elif self._splits:
            self._shard_waiting()

    def leave_graph(self, *, gradients_differ: bool | None = None) -> None:
        """Notes that backward is over, so that weights may change their shape again."""
        if gradients_differ is not None:
            self._gradients_differ = gradients_differ
        copies, self._read_copies = self._read_copies, {}
        for shard in self.shards.values():
            shard.is_in_graph = False
        for shard, copy, original in copies.values():
            if not torch.allclose(copy, original, rtol=0, atol=0, equal_nan=True):
                raise PerfkitError(
                    f"{shard.name!r} was changed between its layer's forward and backward, while it was "
                    'sharded. Change it before or after the step, or split its module by "sample".'
                )
            if id(shard.parameter) in self.shards:
                self._join_for_reader(shard, for_good=True)

    def join_all(self) -> None:
        """Collective. Makes every weight whole."""
        self.leave_graph()
        for shard in list(self.shards.values()):
            self._join(shard)

    def release(self) -> None:
        self.join_all()
        self._unhook()

    def recover(self, survivors: Group | None) -> bool:
        """Gathers the weights after a failure, over a new group if there is one. False if shards are lost."""
        self._read_copies.clear()
        for shard in self.shards.values():
            shard.unguard()
            shard.parameter.grad = None
        if survivors is not None:
            with suppress(RankLost):  # A rank may die meanwhile.
                self._gather_host_copies(survivors)
        return self._mark_lost_shards()

    def _gather_host_copies(self, group: Group) -> None:
        named = dict(self._model.named_parameters())
        own = [name for name, weight in named.items() if id(weight) in self.shards]
        for name in sorted(set().union(*group.all_gather_object(own))):
            of_ranks = group.all_gather_object(host_copies(named[name], self._hooked))
            if (key := id(named[name])) in self.shards:
                self.shards[key].join_copies(self._hooked, of_ranks)
                del self.shards[key]

    def total_norm(
        self, gradients: list[Tensor], order: float, local_norm: Callable[[list[Tensor]], Tensor]
    ) -> Tensor:
        """Collective. Returns the norm of the whole gradients, in which a replicated shard counts once."""
        rank, size = self._group.rank, self._group.size
        counted_by = {id(shard.parameter.grad): shard.replicas[0] for shard in self.shards.values()}
        norms = torch.zeros(size + 1, dtype=torch.float64, device=self._group.device)
        norms[rank] = local_norm([g for g in gradients if counted_by.get(id(g)) == rank and g.numel()])
        dist.all_reduce(norms, group=self._all_ranks)
        norms[size] = local_norm([g for g in gradients if id(g) not in counted_by])
        return torch.linalg.vector_norm(norms, order)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        self._unguard()
        try:
            yield
        finally:
            self._guard()

    def _guard(self, *_: Any) -> None:
        for shard in self.shards.values():
            shard.guard()

    def _unguard(self) -> None:
        for shard in self.shards.values():
            shard.unguard()

    def _shard_waiting(self) -> None:
        optimizers, waiting, self._splits = self._hooked, self._splits, {}
        if reason := self._whole_weights_reason or why_not_sharded(optimizers):
            self._stay_whole.update(waiting)
            warn(f"Split layers keep their whole weights on every rank, which is slower, because {reason}.")
            return
        named = list(self._model.named_parameters(remove_duplicate=False))
        uses, names = Counter(id(weight) for _, weight in named), {id(weight): name for name, weight in named}
        stepped = {id(p) for p in weights_of(*optimizers)}
        for key, (weight, split) in waiting.items():
            if uses[key] != 1 or gradient_hooks_of(weight):
                self._stay_whole.add(key)
            elif key in stepped:
                if self._gradients_differ and weight.grad is not None:
                    dist.all_reduce(weight.grad.div_(self._group.size), group=self._all_ranks)
                self.shards[key] = WeightShard(self._group, names[key], weight, split, self._on_read)
                self.shards[key].shard_in_place(optimizers)
            elif weight.requires_grad:
                self._stay_whole.add(key)

    def _hook(self, optimizer: optim.Optimizer) -> None:
        self._hooks += [
            hook_first_after_step(optimizer, self._guard),  # before the user's own hooks
            optimizer.register_step_pre_hook(self._before_update),
            optimizer.register_state_dict_pre_hook(self._before_state_is_used),
            optimizer.register_load_state_dict_pre_hook(self._before_state_is_used),
        ]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Unguards the shards for the update, but only after the closure, which is the user's code."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def then_unguard() -> Any:
            loss = closure() if closure else None
            self._unguard()
            return loss

        return args[:1], kwargs | {"closure": then_unguard}

    def _before_state_is_used(self, *_: Any) -> None:
        for shard in list(self.shards.values()):
            self._wait_for_readers(shard)
            self._join(shard)

    def _join(self, shard: WeightShard) -> None:
        shard.join(self._hooked)
        del self.shards[id(shard.parameter)]
        self._splits[id(shard.parameter)] = shard.parameter, shard.split

    def _wait_for_readers(self, shard: WeightShard) -> None:
        self._reads += 1
        name = f"{self._token}/{self._reads}/{shard.name}"
        if not all_ranks_arrive(self._group.store, name, self._group.size, READER_WAIT_S):
            raise refuse_call(
                f"Rank {self._group.rank} alone reads {shard.name!r}, which is sharded over the ranks during "
                "a training epoch. Read it on every rank. One rank alone can read it in validation or at the "
                "end of the epoch, when it is whole."
            )

    def _on_read(self, shard: WeightShard, part: Tensor) -> Tensor:
        if self.shards.get(id(shard.parameter)) is not shard:
            raise refuse_call(
                f"This is one rank's shard of an earlier gradient of {shard.name!r}. Clone a gradient to "
                "keep it."
            )
        if id(part) in self._read_copies:
            return self._read_copies[id(part)][1]
        self._wait_for_readers(shard)
        if not shard.is_in_graph:
            recent = self._steps - self._last_read.get(id(shard.parameter), -_REREAD_STEPS) < _REREAD_STEPS
            self._join_for_reader(shard, for_good=recent)
            return part
        with as_plain_tensors(), torch.inference_mode(False), torch.enable_grad():
            is_weight = part is shard.parameter
            copy = shard.differentiably_gathered() if is_weight else shard.gathered(part, is_gradient=True)
            self._read_copies[id(part)] = shard, copy, copy.detach().clone()
        return copy

    def _join_for_reader(self, shard: WeightShard, *, for_good: bool) -> None:
        self._join(shard)
        key = id(shard.parameter)
        self._last_read[key] = self._steps
        if for_good:
            del self._splits[key]
            self._stay_whole.add(key)
            warn(
                f"{shard.name!r} is read outside its layer, so every rank keeps all of it from now on. "
                "Results are the same, but its gradient is averaged in full, as under DDP."
            )

    def _mark_lost_shards(self) -> bool:
        shards, self.shards = list(self.shards.values()), {}
        for shard in shards:
            shard.join_alone(self._hooked)
        if lost := [shard.name for shard in shards if _has_nan(shard.parameter)]:
            refuse_saving(self._model, _has_nan)
            warn(
                f"A rank that held shards of {', '.join(lost)} is dead or hung. Those shards are NaN in this "
                "rank's model, which cannot be saved. Resume from a checkpoint."
            )
        return not lost


def _has_nan(weight: Tensor) -> bool:
    return bool(weight.isnan().any())
