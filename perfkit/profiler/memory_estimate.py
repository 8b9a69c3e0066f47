"""A step's memory from its tensors' sizes, for a device whose allocator reports nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from perfkit._torch.autograd import wrap_backward
from perfkit.core.storages import distinct_storages
from perfkit.core.trees import tensors_in
from perfkit.measure.memory import MemoryReading, bytes_by_device, state_tensors
from perfkit.patches import Patches
from perfkit.recompute.saved_tensors import kept_storages, nodes_under


class MemoryEstimate:
    """Adds up a step's tensors before and after each backward. Without temporaries, it is a lower bound."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], batch: Any) -> None:
        self._model, self._optimizers, self._batch = model, optimizers, tensors_in(batch)
        self._peaks, self._activations = Counter[str](), Counter[str]()
        self._fault: Exception | None = None
        self._patches = Patches()
        wrap_backward(self._patches, torch.compiler.disable(self._run_backward))

    def stop(self) -> MemoryReading:
        self._patches.undo()
        if self._fault:
            raise self._fault
        self._look(())
        return MemoryReading(dict(self._peaks), dict(self._activations))

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        self._look(roots)
        result = run(roots, *args, **kwargs)
        self._look(())
        return result

    def _look(self, roots: Sequence[Tensor]) -> None:
        try:
            gradients = [weight.grad for weight in self._model.parameters() if weight.grad is not None]
            held = distinct_storages(
                [*state_tensors(self._model, self._optimizers), *gradients, *self._batch]
            )
            saved = bytes_by_device(storage for _, storage in kept_storages(nodes_under(roots), held))
        except Exception as error:  # This runs inside the user's step.
            self._fault = error
            return
        self._activations |= saved
        self._peaks |= bytes_by_device(held) + saved
