"""Gives hooks and callbacks the weights of other ranks, where a pipeline can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from perfkit.errors import PerfkitError
from perfkit.patches import Patches
from perfkit.pipeline.runtime.joint_run import separately
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.whole_model_hooks import WholeModelHooks
from perfkit.trainer.packages import averaged_model_of, lightning_classes, overrides, throughputs_of
from perfkit.trainer.step_hooks import around_module_hooks

# They run seldom, so the ranks can afford to wait for each other after them.
_BETWEEN_EPOCHS = frozenset(
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test", "predict")
    for moment in ("start", "epoch_start", "epoch_end", "end")
)
# Lightning's classes that need every weight, and run alike on all ranks, with the methods where they do.
_BORROWERS = {
    "WeightAveraging": ("_swap_models", "_copy_average_to_current"),
    "StochasticWeightAveraging": ("update_parameters", "transfer_weights"),
    "BaseFinetuning": ("finetune_function",),
    "ModelSummary": ("_summary",),
}


def check_callbacks(trainer: Any) -> None:
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():
        if "ModelPruning" in lightning_classes(callback):
            raise PerfkitError(
                f"{type(callback).__name__} replaces parameters while they are shared out among the ranks, "
                "which PipelineStrategy cannot follow. Prune with torch.nn.utils.prune before fit, or use "
                "PlacementStrategy or LayerParallelStrategy."
            )


def serve_hooks(model: SharedModel, patches: Patches) -> None:
    """Once the callbacks are set up."""

    def served(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with model.state_dicts.serving():
            return hook(*args, **kwargs)

    def with_loans(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not model.holds_parts or model.weights.is_lending:
            return hook(*args, **kwargs)
        with separately(model.weights):
            model.state_dicts.serve()
            model.control.barrier()
            model.weights.agree_on_buffers()
            with model.weights.lending():
                return hook(*args, **kwargs)

    def of_module(call: Callable[..., Any], caller: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if (module_kind, name) in shared_hooks and caller is trainer:
            return served(call, caller, name, *args, **kwargs)
        return call(caller, name, *args, **kwargs)

    trainer, module_kind = model.trainer, type(model.module).__qualname__
    # A rank may have a callback of its own, whose hooks no other rank waits in.
    own = {hook for owner in (model.module, *trainer.callbacks) for hook in _users_hooks(owner)}
    shared_hooks = own.intersection(*model.replicas.mesh.world.all_gather_object(own))
    if trainer.state.fn == "fit" and model.group.size > 1:
        WholeModelHooks(model, patches)
    if any(kind == module_kind for kind, _ in shared_hooks):
        # Not on the module, whose copies would take the wrappers along.
        around_module_hooks(trainer, patches, of_module)
    for callback in trainer.callbacks:
        kinds = lightning_classes(callback)
        for _, name in _users_hooks(callback) & shared_hooks:
            patches.wrap(callback, name, served)
        for name in (name for kind in kinds for name in _BORROWERS.get(kind, ())):
            patches.wrap(callback, name, with_loans)
        if (averaged := averaged_model_of(callback)) is not None:
            patches.wrap(averaged, "update_parameters", with_loans)
        for throughput in throughputs_of(callback):  # It would count each sample once for each rank.
            throughput.world_size = model.replicas.count


def _users_hooks(owner: object) -> set[tuple[str, str]]:
    """Those between epochs, each with its owner's class."""
    kind = type(owner)
    names = () if kind.__module__.startswith("perfkit.") else _BETWEEN_EPOCHS
    return {(kind.__qualname__, name) for name in names if overrides(kind, name) or name in vars(owner)}
