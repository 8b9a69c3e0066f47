"""`PipelineStrategy` for `lightning.pytorch`."""

from __future__ import annotations

from lightning.pytorch.strategies import DDPStrategy

from perfkit.training.strategies.pipeline.strategy import PipelineMixin


class PipelineStrategy(PipelineMixin, DDPStrategy):  # type: ignore[misc]
    __doc__ = PipelineMixin.__doc__
