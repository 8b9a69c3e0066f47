"""`LayerParallelStrategy` for `lightning.pytorch`."""

from __future__ import annotations

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from perfkit.training.strategies.layer_parallel.strategy import LayerParallelMixin
from perfkit.training.strategies.spawning import SavesInRanks


class _Spawner(SavesInRanks, _MultiProcessingLauncher):
    pass


class LayerParallelStrategy(LayerParallelMixin, DDPStrategy):  # type: ignore[misc]
    __doc__ = LayerParallelMixin.__doc__
    _spawner = _Spawner
