"""Holds back a batch's calls of `self.log`, so that each is made once, when the batch has succeeded."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from perfkit._torch.tensors import no_torch_function
from perfkit.microbatch.events import ModelView


class Logged(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: Any  # of a metric, that of its last forward, if it had one
    options: dict[str, Any]
    metric: str | None = None  # its module's name


def logged(model: ModelView, arguments: dict[str, Any], on_host: bool) -> Logged:
    """From the arguments of `self.log`."""
    name, value, metric = arguments.pop("name"), arguments.pop("value"), None
    with no_torch_function():
        if isinstance(value, nn.Module) and id(value) in model.names:
            metric, value = model.names[id(value)], getattr(value, "_forward_cache", None)
        if isinstance(value, Tensor):
            value = value.detach().to("cpu" if on_host else value.device, copy=True)
        if isinstance(arguments.get("batch_size"), Tensor):
            arguments["batch_size"] = int(arguments["batch_size"])
    return Logged(name, value, arguments, metric)


def replay_logs(module: Any, model: ModelView, logs: list[Logged]) -> None:
    for name, value, options, metric in logs:
        if metric is not None:
            vars(model.modules[metric])["_forward_cache"] = value
        module.log(name, value if metric is None else model.modules[metric], **options)
