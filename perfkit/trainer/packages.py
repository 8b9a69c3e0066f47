"""Lightning's classes, from whichever of `pytorch_lightning` and `lightning.pytorch` are installed."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

PACKAGES = tuple(
    name for name in ("pytorch_lightning", "lightning.pytorch") if find_spec(name.partition(".")[0])
)


def from_each_package(module: str, name: str) -> tuple[Any, ...]:
    """The class `name` of `module`, such as "loggers", once for each installed package."""
    return tuple(getattr(import_module(f"{package}.{module}"), name) for package in PACKAGES)


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    class Callback(*from_each_package("callbacks", "Callback")):
        """A callback that either package's trainer accepts."""


def is_lightnings(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("lightning", "pytorch_lightning")


def lightning_classes(item: object) -> set[str]:
    """Returns the names of Lightning's classes that it is an instance of."""
    return {kind.__name__ for kind in type(item).__mro__ if is_lightnings(kind)}


def overrides(kind: type, hook: str) -> bool:
    """Whether the hook is defined outside Lightning."""
    return not is_lightnings(next(base for base in kind.__mro__ if hook in vars(base)))


def averaged_model_of(callback: Any) -> Any:
    """Returns a `WeightAveraging` callback's `AveragedModel`, or None."""
    return callback._average_model if "WeightAveraging" in lightning_classes(callback) else None


def throughputs_of(callback: Any) -> list[Any]:
    """Returns a `ThroughputMonitor`'s counters, and none for another callback."""
    return list(callback._throughputs.values()) if "ThroughputMonitor" in lightning_classes(callback) else []


def set_module_device(module: Any, device: Any) -> None:
    """Sets `LightningModule.device`, which only a move of the whole module would."""
    if "_device" in vars(module) and hasattr(module, "training_step"):
        vars(module)["_device"] = device


def has_torch_profiler(trainer: Any) -> bool:
    """Whether the trainer has a `PyTorchProfiler`, beside which no memory meter can run."""
    return isinstance(trainer.profiler, from_each_package("profilers", "PyTorchProfiler"))
