"""Whether a fit shards its optimizer's state. Once begun, sharding outlives each plan and each optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from perfkit.memory.techniques.obstacles import why_not_sharded
from perfkit.memory.techniques.shard_optimizer import ShardedOptimizer, state_to_devices


class FitSharding:
    """A fit's `ShardedOptimizer`, if it has one. Until `start`, this rank owns every weight."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._shards: ShardedOptimizer | None = None
        self._optimizers: list[Optimizer] | None = None  # the trainer's, when it last looked

    @property
    def is_on(self) -> bool:
        return self._shards is not None

    @property
    def own_share(self) -> float:
        return self._shards.own_share if self._shards else 1.0

    def owns(self, weight: Tensor) -> bool:
        return self._shards is None or self._shards.owns(weight)

    def start(self) -> None:
        self._shards, self._optimizers = ShardedOptimizer(self._trainer), list(self._trainer.optimizers)

    def follow_the_optimizer(self) -> bool:
        """Shards an optimizer that the user has put in the place of a sharded one. False if there is none."""
        optimizers = self._trainer.optimizers
        if self._optimizers is None or self._optimizers == optimizers:
            return False
        self.end_fit()
        self._shards, self._optimizers = None, list(optimizers)
        if not why_not_sharded(self._trainer):
            self.start()
        for optimizer in optimizers:  # One that comes back has some of its state in host memory.
            state_to_devices(optimizer)
        return True

    def deal_out(self) -> None:
        if self._shards is not None:
            self._shards.deal_out()

    def after_update(self) -> None:
        if self._shards is not None:
            self._shards.after_update()

    def end_fit(self) -> None:
        if self._shards is not None:
            self._shards.end()

    def close(self) -> None:
        if self._shards is not None:
            self._shards.close()
