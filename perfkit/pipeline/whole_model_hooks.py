"""Chooses the user's hooks that need the whole model's gradients or weights, and runs them jointly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from perfkit._torch.distributed import collective_methods
from perfkit.core.source_lines import refuse_code
from perfkit.errors import PerfkitError
from perfkit.patches import Patches
from perfkit.pipeline.runtime.joint_run import jointly, separately
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer import user_code
from perfkit.trainer.packages import overrides
from perfkit.trainer.step_hooks import Order, Point, StepHooks, around_module_hooks

# These exist for gradients. Any other hook runs jointly only if its code shows a need.
_FOR_GRADIENTS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_HOOKS = (
    *_FOR_GRADIENTS,
    *("on_before_backward", "on_before_zero_grad", "optimizer_zero_grad", "optimizer_step"),
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("on_train_start", "on_train_end", "on_validation_start", "on_validation_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)
Hook = tuple[str, str]  # its owner's class, and its name


class WholeModelHooks:
    """Serves one fit's hooks, until its `patches` are undone and the model is closed."""

    def __init__(self, model: SharedModel, patches: Patches) -> None:
        self._model, self._needs = model, dict[tuple[int, str], tuple[bool, bool]]()
        module, trainer = model.module, model.trainer
        hooks = [(owner, name) for owner in (module, *trainer.callbacks) for name in _users_hooks(owner)]
        own = {_label(owner, name): self._reads_gradients(owner, name) for owner, name in hooks}
        shared_hooks = self._check(model.group.all_gather_object(own))
        hooks = [(owner, name) for owner, name in hooks if _label(owner, name) in shared_hooks]
        self._modules_hooks = {name for owner, name in hooks if owner is module}
        if self._modules_hooks:
            around_module_hooks(trainer, patches, self._of_module)
        for owner, name in hooks:
            if owner is not module:
                patches.wrap(owner, name, partial(self._run, owner, name))
        step_hooks = StepHooks(trainer, Order.STRATEGY)
        model.on_close(step_hooks.close)
        step_hooks.on(Point.SAVE, self._on_own_part)
        if "optimizer_step" in self._modules_hooks:
            step_hooks.on(Point.OPTIMIZER, self._on_own_part)
        for method in collective_methods() if hooks else ():
            patches.wrap(dist.ProcessGroup, method, self._collective)

    def _mentions(self, owner: Any, name: str) -> frozenset[str]:
        return user_code.mentions(getattr(owner, name), owner, self._model.module)

    def _reads_gradients(self, owner: Any, name: str) -> bool:
        return user_code.reads_gradients(self._mentions(owner, name)) and not self._only_copies(owner, name)

    def _only_copies(self, owner: Any, name: str) -> bool:
        return owner is not self._model.module and user_code.only_copies_gradients(
            getattr(owner, name), owner
        )

    def _check(self, by_rank: list[dict[Hook, bool]]) -> set[Hook]:
        """Returns the hooks that all ranks have, and refuses those that cannot be served."""
        module, shared_hooks = self._model.module, set(by_rank[0]).intersection(*by_rank)
        for rank, hooks in enumerate(by_rank):
            for kind, name in (hook for hook, reads in hooks.items() if reads and hook not in shared_hooks):
                raise PerfkitError(
                    f"{kind}.{name} reads gradients, but only some ranks, such as rank {rank}, have that "
                    "callback, and each holds a part of the gradients. Give it to the Trainer on every "
                    "rank. Inside the hook, it may test trainer.is_global_zero."
                )
        if overrides(type(module), "backward") and self._reads_gradients(module, "backward"):
            raise refuse_code(
                module.backward,
                f"{type(module).__name__}.backward uses gradients, of which each rank of a pipeline holds a "
                "part. Move that code to on_after_backward, which sees them all.",
            )
        return shared_hooks

    def _of_module(self, call: Callable[..., Any], caller: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self._modules_hooks or caller is not self._model.trainer:
            return call(caller, name, *args, **kwargs)
        if name == "optimizer_step":  # Its last argument is the closure.
            args = *args[:-1], partial(self._on_own_part, args[-1])
        return self._run(self._model.module, name, call, caller, name, *args, **kwargs)

    def _run(self, owner: Any, name: str, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if not model.holds_parts or model.weights.is_lending or model.weights.joint_run is not None:
            return hook(*args, **kwargs)
        if (id(owner), name) not in self._needs:  # Not before, since `on_train_start` may make its helpers.
            names = self._mentions(owner, name)
            reads = name in _FOR_GRADIENTS or user_code.reads_gradients(names)
            own = reads and not self._only_copies(owner, name), user_code.blends_weights(names)
            reading, blending = zip(*model.group.all_gather_object(own), strict=True)
            self._needs[id(owner), name] = any(reading), any(blending)
        reads, blends = self._needs[id(owner), name]
        if not (reads or blends):
            return hook(*args, **kwargs)
        if blends:
            model.weights.agree_on_buffers()
        with jointly(model.weights, ".".join(_label(owner, name))):
            return hook(*args, **kwargs)

    def _on_own_part(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with separately(self._model.weights):
            return proceed(*args, **kwargs)

    def _collective(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (joint_run := self._model.weights.joint_run) is not None and not self._model.group.is_talking:
            joint_run.before_collective()
        return original(*args, **kwargs)


def _label(owner: object, name: str) -> Hook:
    return type(owner).__qualname__, name


def _users_hooks(owner: object) -> list[str]:
    kind = type(owner)
    names = () if kind.__module__.startswith("perfkit.") else _HOOKS
    return [name for name in names if name in vars(owner) or (hasattr(kind, name) and overrides(kind, name))]
