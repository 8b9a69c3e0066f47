"""Under DDP, has each rank update a share of the weights, and keep only their optimizer state.

torch's `ZeroRedundancyOptimizer` would replace the user's optimizer, which schedulers and hooks already hold.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from perfkit.core.optimizers import HiddenGradients, weights_of
from perfkit.errors import PerfkitError
from perfkit.trainer.step_hooks import Order, Point, StepHooks


class ShardedOptimizer:
    """Every rank makes one at the same batch. A checkpoint gets the whole state, as in plain DDP."""

    def __init__(self, trainer: Any) -> None:
        self._optimizer: Optimizer = trainer.optimizers[0]
        self._group = trainer.strategy.model.process_group
        self._ranks, self._rank = dist.get_process_group_ranks(self._group), dist.get_rank()
        self._owners: dict[Tensor, int] = {}
        self._loads = dict.fromkeys(self._ranks, 0)
        self._stepped: list[Tensor] = []
        self._hidden = HiddenGradients()
        self._is_saving = False
        self._deal_out()
        self._hooks = StepHooks(trainer, Order.MEMORY)
        self._hooks.on(Point.BEFORE_UPDATE, self._before_update)
        self._hooks.on(Point.SAVE, self._save)
        self._state_dict_hook = self._optimizer.register_state_dict_post_hook(self._whole_state_dict)

    @property
    def own_share(self) -> float:
        return self._loads[self._rank] / max(sum(self._loads.values()), 1)

    def owns(self, weight: Tensor) -> bool:
        return self._owners.get(weight, self._rank) == self._rank

    def _deal_out(self) -> None:
        """Gives each new weight, largest first, to the rank that has least. A thawed one counts as new."""
        state = self._optimizer.state
        new = [
            w
            for w in weights_of(self._optimizer)
            if w not in self._owners and (w.requires_grad or w in state)
        ]
        for weight in sorted(new, key=lambda weight: -weight.nbytes):
            owner = self._owners[weight] = min(self._loads, key=self._loads.__getitem__)
            self._loads[owner] += weight.nbytes
            if owner != self._rank:
                state.pop(weight, None)

    def _before_update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hides the other ranks' gradients from the optimizer, once the hooks and clipping have seen them."""
        result = original(*args, **kwargs)
        self._deal_out()
        self._stepped = [weight for weight in self._owners if weight.grad is not None]
        self._hidden.hide(weight for weight in self._stepped if not self.owns(weight))
        return result

    def after_update(self) -> None:
        self._hidden.restore()
        stepped, self._stepped = self._stepped, []
        memories = (weight.detach().as_strided((weight.numel(),), (1,)) for weight in stepped)
        sent = zip(memories, map(self._owners.__getitem__, stepped), strict=True)
        for work in [dist.broadcast(memory, owner, self._group, async_op=True) for memory, owner in sent]:
            assert work is not None
            work.wait()

    # Checkpoints.

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_saving = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_saving = False

    def _whole_state_dict(self, optimizer: Optimizer, own: dict[str, Any]) -> dict[str, Any]:
        if not self._is_saving:
            raise PerfkitError(
                "MemoryBudget has sharded this optimizer's state over the ranks, so its state_dict() is only "
                "a part. Call trainer.save_checkpoint on every rank, or read it on rank 0 after fit."
            )
        return own | {"state": self._gathered()}

    def _gathered(self) -> dict[int, Any]:
        """Returns the whole state on the first rank, in host memory. It travels a weight at a time."""
        whole, first = {}, self._ranks[0]
        for index, weight in enumerate(weights_of(self._optimizer)):
            owner, parcel = self._owners.get(weight), [self._optimizer.state.get(weight)]
            if owner not in (None, first) and self._rank == owner:
                dist.send_object_list(apply_to_collection(parcel, Tensor, Tensor.cpu), first, self._group)
            elif owner not in (None, first) and self._rank == first:
                dist.recv_object_list(parcel, owner, self._group)
            if parcel[0] is not None:
                whole[index] = parcel[0]
        return whole

    def end(self) -> None:
        """Leaves the whole state with the first rank's optimizer."""
        weights, whole = weights_of(self._optimizer), self._gathered()
        self._optimizer.state.clear()
        self._optimizer.state.update({weights[index]: state for index, state in whole.items()})
        self._state_dict_hook.remove()
        self._hooks.close()
