"""perfkit's strategies for `pytorch_lightning`."""

from __future__ import annotations

from pytorch_lightning.strategies import SingleDeviceStrategy

from perfkit.training.strategies.placement import PlacementMixin


class PlacementStrategy(PlacementMixin, SingleDeviceStrategy):
    __doc__ = PlacementMixin.__doc__
