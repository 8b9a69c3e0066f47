"""`LayerParallelStrategy` for `pytorch_lightning`."""

from __future__ import annotations

from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

from perfkit.training.strategies.layer_parallel.strategy import LayerParallelMixin
from perfkit.training.strategies.spawning import SavesInRanks


class _Spawner(SavesInRanks, _MultiProcessingLauncher):
    pass


class LayerParallelStrategy(LayerParallelMixin, DDPStrategy):
    __doc__ = LayerParallelMixin.__doc__
    _spawner = _Spawner
