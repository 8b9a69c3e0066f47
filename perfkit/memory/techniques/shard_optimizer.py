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
        self.optimizer: Optimizer = trainer.optimizers[0]
        self._group = trainer.strategy.model.process_group
        self._ranks, self._rank = dist.get_process_group_ranks(self._group), dist.get_rank()
        self._owners: dict[Tensor, int] = {}
        self._loads = dict.fromkeys(self._ranks, 0)
        self._stepped: list[Tensor] = []
        self._hidden = HiddenGradients()
        self._is_saving = self._is_closed = False
        self._is_whole = True  # whether this rank has all the state, as after loading a checkpoint
        self.deal_out()
        self._updating, self._saving = StepHooks(trainer, Order.MEMORY), StepHooks(trainer, Order.MEMORY)
        self._updating.on(Point.BEFORE_UPDATE, self._before_update)
        self._saving.on(Point.SAVE, self._save)
        self._handles = [
            self.optimizer.register_state_dict_post_hook(self._whole_state_dict),
            self.optimizer.register_load_state_dict_post_hook(self._after_loading),
        ]

    @property
    def own_share(self) -> float:
        return self._loads[self._rank] / max(sum(self._loads.values()), 1)

    def owns(self, weight: Tensor) -> bool:
        return self._owners.get(weight, self._rank) == self._rank

    def deal_out(self) -> None:
        """Gives each new weight, largest first, to the rank that has least. A thawed one counts as new."""
        state, weights = self.optimizer.state, weights_of(self.optimizer)
        new = [w for w in weights if w not in self._owners and (w.requires_grad or w in state)]
        for weight in sorted(new, key=lambda weight: -weight.nbytes):
            owner = self._owners[weight] = min(self._loads, key=self._loads.__getitem__)
            self._loads[owner] += weight.nbytes
        for weight in weights if self._is_whole else new:
            if not self.owns(weight):
                state.pop(weight, None)
        self._is_whole = False

    def _before_update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hides the other ranks' gradients from the optimizer, once the hooks and clipping have seen them."""
        result = original(*args, **kwargs)
        self.deal_out()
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

    def _after_loading(self, optimizer: Optimizer) -> None:
        self._is_whole = True
        if self._is_closed:
            self._remove_hooks()

    def _whole_state_dict(self, optimizer: Optimizer, own: dict[str, Any]) -> dict[str, Any]:
        if not self._is_saving:
            raise PerfkitError(
                "MemoryBudget has sharded this optimizer's state over the ranks, so its state_dict() is only "
                "a part. Call trainer.save_checkpoint on every rank, or read it after fit has finished."
            )
        return own | {"state": self._gathered(self._ranks[:1])}

    def _gathered(self, receivers: list[int]) -> dict[int, Any]:
        """Returns the whole state on those ranks, in host memory. It travels a weight at a time."""
        whole = {}
        for index, weight in enumerate(weights_of(self.optimizer)):
            owner, parcel = self._owners.get(weight), [self.optimizer.state.get(weight)]
            if self._rank == owner:
                for receiver in (rank for rank in receivers if rank != owner):
                    dist.send_object_list(
                        apply_to_collection(parcel, Tensor, Tensor.cpu), receiver, self._group
                    )
            elif owner is not None and self._rank in receivers:
                dist.recv_object_list(parcel, owner, self._group)
            if parcel[0] is not None:
                whole[index] = parcel[0]
        return whole

    # Ending.

    def end(self) -> None:
        """Leaves the whole state with each rank's optimizer, as plain DDP does. All ranks call it."""
        weights, whole = weights_of(self.optimizer), self._gathered(self._ranks)
        self.optimizer.state.clear()
        self.optimizer.state.update({weights[index]: state for index, state in whole.items()})
        self._is_whole = True
        self.close()

    def close(self) -> None:
        """Ends it without the other ranks. A share of the state can still be saved, but not trained on."""
        was_closed, self._is_closed = self._is_closed, True
        self._updating.close()
        self._hidden.restore()
        if self._is_whole:
            self._remove_hooks()
        elif not was_closed:
            self._handles.append(self.optimizer.register_step_pre_hook(_refuse_to_step))

    def _remove_hooks(self) -> None:
        self._saving.close()
        while self._handles:
            self._handles.pop().remove()


def state_to_devices(optimizer: Optimizer) -> None:
    """Puts each tensor of the state where torch's optimizers keep it: all but step counts with the weight."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            for name, item in (state := optimizer.state.get(weight, {})).items():
                if isinstance(item, Tensor) and (name != "step" or counts_on_device):
                    state[name] = item.to(weight.device)


def _refuse_to_step(*_: Any) -> None:
    raise PerfkitError(
        "This optimizer has only one rank's share of its state, since a fit in which MemoryBudget had "
        "sharded it ended with an error. Resume from a checkpoint, or make a new optimizer."
    )
