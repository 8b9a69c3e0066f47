"""`PipelineStrategy` for `lightning.pytorch`."""

from __future__ import annotations

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from perfkit.training.strategies.pipeline.strategy import PipelineMixin
from perfkit.training.strategies.spawning import SavesInRanks


class _Spawner(SavesInRanks, _MultiProcessingLauncher):
    pass


class PipelineStrategy(PipelineMixin, DDPStrategy):  # type: ignore[misc]
    __doc__ = PipelineMixin.__doc__
    _spawner = _Spawner
