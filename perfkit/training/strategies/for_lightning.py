"""perfkit's strategies for `lightning.pytorch`."""

from __future__ import annotations

from lightning.pytorch.strategies import SingleDeviceStrategy

from perfkit.training.strategies.placement import PlacementMixin


class PlacementStrategy(PlacementMixin, SingleDeviceStrategy):  # type: ignore[misc]
    __doc__ = PlacementMixin.__doc__
