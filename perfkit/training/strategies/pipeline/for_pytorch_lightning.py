"""`PipelineStrategy` for `pytorch_lightning`."""

from __future__ import annotations

from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

from perfkit.training.strategies.pipeline.strategy import PipelineMixin
from perfkit.training.strategies.spawning import SavesInRanks


class _Spawner(SavesInRanks, _MultiProcessingLauncher):
    pass


class PipelineStrategy(PipelineMixin, DDPStrategy):
    __doc__ = PipelineMixin.__doc__
    _spawner = _Spawner
