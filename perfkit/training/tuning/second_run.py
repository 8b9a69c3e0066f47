"""Lets a batch that failed under a candidate run again, as if for the first time."""

from __future__ import annotations

import gc
from typing import Any

from perfkit.errors import PerfkitError
from perfkit.formats.sizes import format_size
from perfkit.formats.tuning_state import Failure
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.memory import state_tensors
from perfkit.runtime.untouched import snapshot
from perfkit.training.checkpointing.verification import is_out_of_memory


def failure_of(error: RuntimeError) -> Failure | None:
    """None for an error that is not the placement's fault."""
    if is_out_of_memory(error):
        return "out of memory"
    # Compiled code and custom kernels bring no operands together.
    return "mixed devices" if "same device" in str(error) or "different devices" in str(error) else None


class BeforeBatch:
    """Copies in host memory. Weights are among them, because an optimizer can fail halfway."""

    def __init__(self, trainer: Any, batch: Any, *, will_step: bool) -> None:
        self._trainer, model = trainer, trainer.lightning_module
        optimizers = trainer.optimizers if will_step else []
        gradients = {weight: weight.grad for weight in model.parameters()}
        tensors = [*state_tensors(model, optimizers), *(g for g in gradients.values() if g is not None)]
        needed = sum(tensor.numel() * tensor.element_size() for tensor in tensors if not tensor.is_sparse)
        if needed > usable_bytes("cpu", free_bytes("cpu")):
            raise PerfkitError(
                f"the host lacks the {format_size(needed)} that it takes to undo a failed trial"
            )
        self._gradients = {w: g if g is None else g.to("cpu", copy=True) for w, g in gradients.items()}
        self._undo = snapshot(
            model,
            batch,
            trainer._results,
            getattr(trainer.precision_plugin, "scaler", None),
            getattr(trainer.profiler, "current_actions", None),
            *optimizers,
            *(optimizer.state for optimizer in optimizers),
            *(config.scheduler for config in trainer.lr_scheduler_configs if will_step),
        )
        loop = trainer.fit_loop.epoch_loop
        for progress in (
            loop.automatic_optimization.optim_progress,
            loop.manual_optimization.optim_step_progress,
        ):
            self._undo.callback(progress.load_state_dict, progress.state_dict())

    def restore(self) -> None:
        """Before the model moves. It leaves the gradients out, for which this placement may lack room."""
        for weight in self._gradients:
            weight.grad = None
        gc.collect()  # The failed step's graph holds cycles.
        self._undo.close()

    def restore_gradients(self) -> None:
        for weight, gradient in self._gradients.items():
            weight.grad = None if gradient is None else gradient.to(weight.device)
