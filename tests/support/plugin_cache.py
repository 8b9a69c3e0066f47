"""Has Lightning look for installed plugins once. Each of thousands of Trainers would read every package."""

import functools

from lightning_fabric.utilities import registry

if hasattr(registry, "entry_points"):
    registry.entry_points = functools.cache(registry.entry_points)
