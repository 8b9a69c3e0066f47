"""What rules out micro-batches on one device, besides samples that meet. Each reason can follow "because"."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from perfkit._torch.dispatch import OpOverload, TransparentMode
from perfkit._torch.distributed import COLLECTIVE_NAMESPACES, collective_methods
from perfkit._torch.tensors import no_torch_function
from perfkit.core.modules import has_lazy_layers, is_compiled
from perfkit.microbatch.forward import WrittenWeights
from perfkit.microbatch.rules import NotExact
from perfkit.patches import Patches
from perfkit.recompute import ops
from perfkit.trainer.batches import takes_iterator
from perfkit.trainer.packages import lightning_classes, overrides
from perfkit.trainer.protocols import HasPlan

_COLLECTIVE = "the step runs a collective, which must see each rank's whole batch"


def obstacle_in(trainer: Any) -> str | None:
    """Returns a reason that shows without a run of the step."""
    module, strategy = trainer.lightning_module, trainer.strategy
    kinds = lightning_classes(strategy)
    is_plain = kinds & {"SingleDeviceStrategy", "DDPStrategy"} and not kinds & {
        "DeepSpeedStrategy",
        "XLAStrategy",
    }
    if not module.automatic_optimization:
        return "the module uses manual optimization"
    if not is_plain or isinstance(strategy, HasPlan):
        return f"{type(strategy).__name__} does not keep the whole model on each device"
    if getattr(strategy.model, "static_graph", False):
        return "DDP's static_graph counts on one backward pass in each step"
    if takes_iterator(module):
        return "training_step takes its batches from an iterator"
    if overrides(type(module), "backward"):
        return "the module overrides backward, which may need the step's autograd graph"
    if is_compiled(module):
        return "the model is compiled"
    if has_lazy_layers(module):
        return "the model has lazy layers that have not run yet"
    if any(_has_node_hooks(weight) for weight in module.parameters() if weight.requires_grad):
        return "a weight's AccumulateGrad has a hook, which would see each micro-batch's gradient"
    return None


def _has_node_hooks(weight: Tensor) -> bool:
    """Of Python's. A handle leads to the table that all hooks of its kind share."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(weight).node
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """Raises `NotExact` before a collective begins, so that no rank waits for another."""

    def refuse(*_: Any, **__: Any) -> None:
        raise NotExact(_COLLECTIVE)

    patches = Patches()
    try:
        for method in collective_methods() if dist.is_available() and dist.is_initialized() else ():
            patches.wrap(dist.ProcessGroup, method, refuse)
        yield
    finally:
        patches.undo()


class DryRunGuard(TransparentMode):
    """Raises `NotExact` before an op whose effect could not be undone."""

    def __init__(self, written: WrittenWeights) -> None:
        super().__init__()
        self._written = written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload):
            if func.namespace in COLLECTIVE_NAMESPACES:
                raise NotExact(_COLLECTIVE)
            if (info := ops.describe(func)).writes:
                weights = self._written.unsaved_in(info.written(args, kwargs))
                if any(isinstance(weight, nn.Parameter) for _, weight in weights):
                    raise NotExact(f"a layer writes its own weights in forward ({info.name})")
        with no_torch_function():  # An op of TorchScript's would become an event, as in no real run.
            return func(*args, **kwargs)
