"""Why a technique cannot serve a fit. Each reason can follow "because"."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from perfkit._torch.optimizers import has_step_hooks
from perfkit._torch.tensors import accumulation_hooks_of
from perfkit.core.modules import is_compiled
from perfkit.core.optimizers import weights_of
from perfkit.core.storages import dense
from perfkit.formats.memory_plan import Technique
from perfkit.formats.sizes import format_size
from perfkit.memory.model_parts import is_perfkits
from perfkit.memory.techniques.partial_update import WEIGHT_BY_WEIGHT
from perfkit.trainer import user_code
from perfkit.trainer.packages import is_lightnings, lightning_classes, overrides
from perfkit.trainer.protocols import StepRunner

# They get the gradients before the update, and may begin to read them at step 1,000.
_BEFORE_THE_UPDATE = (
    *("on_after_backward", "on_before_optimizer_step", "backward"),
    *("optimizer_step", "configure_gradient_clipping"),
)
# Lightning keeps a step's gradients until after the next `training_step`.
_BEFORE_THE_NEXT_FORWARD = ("on_train_batch_end", "on_train_batch_start", "lr_scheduler_step")
_STEPS = ("training_step", "validation_step", "lr_scheduler_step")
_READS = frozenset(("grad", "grad_norm"))


def users_hooks(trainer: Any) -> Iterator[tuple[Any, str]]:
    """Yields each owner and name of a hook that is neither Lightning's nor perfkit's."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name in dir(type(owner)):
            is_hook = name.startswith("on_") or name in (*_BEFORE_THE_UPDATE, *_STEPS)
            if is_hook and callable(inspect.getattr_static(owner, name)):
                home = getattr(inspect.unwrap(getattr(owner, name)), "__module__", None) or ""
                if not home.startswith(("perfkit.", "lightning.", "pytorch_lightning.")):
                    yield owner, name


def has_hook(trainer: Any, *names: str) -> bool:
    """Whether the user has written one of these hooks."""
    return any(name in names for _, name in users_hooks(trainer))


def has_hooks_between_steps(trainer: Any) -> bool:
    return has_hook(trainer, *_BEFORE_THE_NEXT_FORWARD)


def has_hooks_before_zero_grad(trainer: Any) -> bool:
    """Whether code of the user's that no dry run calls sees the last step's gradients after a release."""
    kind = type(trainer.lightning_module)
    return has_hook(trainer, "on_before_zero_grad") or overrides(kind, "optimizer_zero_grad")


def clipping_of(trainer: Any) -> str | None:
    """Returns "norm", "value" or None."""
    algorithm = trainer.gradient_clip_algorithm or "norm"
    return getattr(algorithm, "value", algorithm) if trainer.gradient_clip_val else None


def most_accumulated_batches(trainer: Any) -> int:
    """Looks ahead in a `GradientAccumulationScheduler`, since the limit must hold in later epochs too."""
    last = trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
    schedulers = [
        each for each in trainer.callbacks if "GradientAccumulationScheduler" in lightning_classes(each)
    ]
    coming = (
        n
        for each in schedulers
        for epoch, n in each.scheduling.items()
        if trainer.current_epoch < epoch < last
    )
    return max(trainer.accumulate_grad_batches, *coming, 1)


def why_gradients_stay(trainer: Any) -> str | None:
    """Returns why gradients count as allocated throughout the step."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return "the module uses manual optimization"
    if most_accumulated_batches(trainer) > 1:
        return "gradients are accumulated over several batches"
    kinds = lightning_classes(trainer.strategy)
    is_whole = kinds & {"SingleDeviceStrategy", "DDPStrategy"} and "DeepSpeedStrategy" not in kinds
    if isinstance(trainer.strategy, StepRunner) or not is_whole or any(map(_is_unusual, module.parameters())):
        return "the strategy manages the gradients"
    if getattr(trainer.strategy.model, "gradient_as_bucket_view", False):
        return "the gradients are DDP's buckets"
    optimized = {id(w) for optimizer in trainer.optimizers for w in weights_of(optimizer)}
    if any(weight.requires_grad and id(weight) not in optimized for weight in module.parameters()):
        return "a trainable weight is in no optimizer, so its gradient is never freed"
    if overrides(type(module), "optimizer_zero_grad"):
        return "the module overrides optimizer_zero_grad"
    if any(type(optimizer).zero_grad is not Optimizer.zero_grad for optimizer in trainer.optimizers):
        return "the optimizer has a zero_grad of its own"
    return None


def _is_unusual(weight: Any) -> bool:
    return not nn.parameter.is_lazy(weight) and dense(weight) is None


def obstacles_in(trainer: Any) -> dict[Technique, str]:
    """Returns the reasons that show without a run of the step."""
    module, hooks = trainer.lightning_module, list(users_hooks(trainer))
    readers = [
        (name, f"{type(owner).__name__}.{name} may read gradients")
        for owner, name in hooks
        if name not in _BEFORE_THE_UPDATE and _READS & user_code.mentions(getattr(owner, name), owner, module)
    ]
    late_reader = next((why for name, why in readers if name not in _BEFORE_THE_NEXT_FORWARD), None)
    overridden = (f"{type(o).__name__} overrides {name}" for o, name in hooks if name in _BEFORE_THE_UPDATE)
    keeps = why_gradients_stay(trainer) or late_reader
    found: dict[Technique, str | None] = {
        "release_gradients": keeps,
        "step_in_backward": keeps
        or _why_updates_wait(trainer)
        or next(overridden, readers[0][1] if readers else None),
        "tiled_loss": "the model is compiled" if is_compiled(module) else None,
    }
    return {technique: why for technique, why in found.items() if why}


def _why_updates_wait(trainer: Any) -> str | None:
    if trainer.world_size > 1 or trainer.strategy.model is not trainer.lightning_module:
        return "the gradients must first be averaged over the ranks"
    if clipping_of(trainer) == "norm":
        return "clipping by norm needs every gradient before any update"
    if why := _why_scaler(trainer) or _why_optimizer_is_opaque(trainer):
        return why
    weights = weights_of(trainer.optimizers[0])
    if any(
        not is_perfkits(hook) for weight in weights for hook in (accumulation_hooks_of(weight) or {}).values()
    ):
        return "a weight has a hook that gets its accumulated gradient"
    return None


def _why_scaler(trainer: Any) -> str | None:
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    return "a gradient scaler must see every gradient before any update" if has_scaler else None


def _why_optimizer_is_opaque(trainer: Any) -> str | None:
    """Returns why the optimizer must be left to step on all its weights at once."""
    plugin, module = trainer.precision_plugin, trainer.lightning_module
    if not module.automatic_optimization:
        return "the module uses manual optimization"
    if overrides(type(module), "optimizer_step"):
        return "the module overrides optimizer_step"
    if not is_lightnings(type(plugin)) or overrides(type(trainer.strategy), "optimizer_step"):
        return "a plugin or a strategy of your own steps the optimizer"
    if len(trainer.optimizers) != 1:
        return "there is not exactly one optimizer"
    (optimizer,) = trainer.optimizers
    weights = weights_of(optimizer)
    if type(optimizer) not in WEIGHT_BY_WEIGHT or any(
        g.get("differentiable") for g in optimizer.param_groups
    ):
        return f"{type(optimizer).__name__} is not known to work weight by weight"
    if has_step_hooks(optimizer, lambda hook: not is_perfkits(hook)):
        return "the optimizer has hooks"
    if len(set(weights)) < len(weights) or not set(weights) <= set(trainer.lightning_module.parameters()):
        return "the optimizer lists a weight twice, or one that is not the module's"
    return None


def why_not_sharded(trainer: Any) -> str | None:
    """It gives the same answer on every rank."""
    if not isinstance(trainer.strategy.model, DistributedDataParallel):
        return "the strategy is not DDP"
    if trainer.strategy.model.parameters_to_ignore:
        return "the ranks' weights differ"
    if not all(_is_dense(weight) for optimizer in trainer.optimizers for weight in weights_of(optimizer)):
        return "a weight is a tensor subclass, or has gaps in its memory"
    if _why_scaler(trainer) and any(g.get("fused") for each in trainer.optimizers for g in each.param_groups):
        return "a fused optimizer looks for overflows in its own rank's gradients alone"
    return _why_optimizer_is_opaque(trainer)


def _is_dense(weight: Any) -> bool:
    by_stride = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return not _is_unusual(weight) and weight.permute(by_stride).is_contiguous()


def why_not_offloaded(trainer: Any, state_bytes: int, free: int) -> str | None:
    if why := _why_scaler(trainer) or _why_optimizer_is_opaque(trainer):
        return why
    if any(hasattr(weight, "to_local") for weight in weights_of(trainer.optimizers[0])):
        return "the strategy manages the optimizer's state"
    if sizes := [
        weight.nbytes for weight in weights_of(trainer.optimizers[0]) if weight.is_cuda and weight.numel()
    ]:
        # torch rounds each block of pinned memory up to a power of two.
        state_bytes = state_bytes * sum(1 << (size - 1).bit_length() for size in sizes) // sum(sizes)
    if state_bytes > free:
        return f"the host has {format_size(free)} free, and the state takes {format_size(state_bytes)}"
    return None
