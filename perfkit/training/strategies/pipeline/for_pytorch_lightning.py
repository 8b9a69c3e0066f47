"""`PipelineStrategy` for `pytorch_lightning`."""

from __future__ import annotations

from pytorch_lightning.strategies import DDPStrategy

from perfkit.training.strategies.pipeline.strategy import PipelineMixin


class PipelineStrategy(PipelineMixin, DDPStrategy):
    __doc__ = PipelineMixin.__doc__
