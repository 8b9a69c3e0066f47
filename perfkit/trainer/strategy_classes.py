"""Makes each strategy's public class. One class can serve only one of Lightning's two packages."""

from __future__ import annotations

import functools
from importlib import import_module

from perfkit.trainer.spawned import StrategyResults
from perfkit.trainer.spawning import SavesInRanks

_PACKAGES = {"perfkit": "pytorch_lightning", "perfkit.lightning": "lightning.pytorch"}


@functools.cache
def strategy_class(namespace: str, name: str, mixin: type, base: str) -> type:
    """Returns `namespace.name`: the mixin over the Lightning strategy that is called `base`."""
    strategies = import_module(f"{_PACKAGES[namespace]}.strategies")
    # Spawned ranks unpickle both classes by these names.
    spawner = type(
        "_Spawner",
        (SavesInRanks, strategies.launchers._MultiProcessingLauncher),
        {"__module__": namespace, "__qualname__": f"{name}._spawner"},
    )
    members = {"__module__": namespace, "__doc__": mixin.__doc__, "_spawner": spawner}
    return type(mixin)(name, (mixin, StrategyResults, getattr(strategies, base)), members)
