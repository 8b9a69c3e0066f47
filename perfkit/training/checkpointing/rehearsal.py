"""Runs the user's step for measurement's sake, before training, and leaves no trace."""

from __future__ import annotations

import copy
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from perfkit.errors import UnrepeatableStep
from perfkit.measure.cold_steps import starts_cold
from perfkit.patches import Patches
from perfkit.runtime.compiler_budget import is_compiled
from perfkit.runtime.random_state import without_cudnn_dropout
from perfkit.runtime.tensors import tensors_in
from perfkit.runtime.untouched import untouched
from perfkit.training.checkpointing.step import Step


@dataclass
class Outcome:
    """Copies in host memory."""

    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)


class Rehearsal:
    def __init__(self, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any) -> None:
        self.batch, self.ms = batch, 0.0
        self._trainer, self._model = trainer, trainer.lightning_module
        self._args, self._kwargs = args, kwargs
        self._first_norms: dict[type, list[float]] = {}  # by the kind of tape

    def obstacle(self) -> str | None:
        """Why this step cannot be run and undone."""
        if any(isinstance(argument, Iterator) for argument in (*self._args, *self._kwargs.values())):
            return "training_step takes its batches from an iterator"
        if any(nn.parameter.is_lazy(p) for p in (*self._model.parameters(), *self._model.buffers())):
            return "the model has lazy layers that have not run yet"
        return None

    def highest(self, figure: float) -> float:
        """Over all ranks: a step may communicate, so they must rehearse equally often."""
        tensor = torch.tensor(figure, device=self._trainer.strategy.root_device)
        return (
            float(self._trainer.strategy.reduce(tensor, reduce_op="max"))
            if self._trainer.world_size > 1
            else figure
        )

    def run(self, make_step: Callable[[], Step], outcome: Outcome | None = None) -> Step:
        """Afterwards, `ms` is how long it took. It raises if the results differ from those of a like run."""
        is_repeatable = not self.obstacle()
        with without_cudnn_dropout(self._model), self._nothing_changes(outcome) as steps:
            start = _when_idle(self._model)
            steps.append(make_step())
            with steps[0]:
                output = self._forward_and_backward()
            self.ms = (_when_idle(self._model) - start) * 1e3
            gradients = (p.grad for p in self._model.parameters() if p.grad is not None)
            norms = [_norm(tensor) for tensor in (*gradients, *tensors_in(output))]
            if outcome is not None:
                outcome.outputs += [_on_host(tensor) for tensor in tensors_in(output)]
                self._copy_gradients(outcome)
        if is_repeatable:
            self._refuse_if_different(norms, self._first_norms.setdefault(type(steps[0].tape), norms))
        return steps[0]

    def forget_results(self) -> None:
        """Later runs are not compared with earlier ones, as the code is compiled anew."""
        self._first_norms.clear()

    def _refuse_if_different(self, norms: list[float], first: list[float]) -> None:
        # Kernels that are not deterministic, or are compiled anew, round otherwise.
        tolerance = 1e-2 if starts_cold(self._model) or is_compiled(self._model) else 1e-5
        noise = 1e-2 * tolerance * max(filter(math.isfinite, first), default=0.0)
        shared = min(len(norms), len(first))  # A stage returns its outputs only where they are wanted.
        if not np.allclose(norms[:shared], first[:shared], tolerance, noise, equal_nan=True):
            raise UnrepeatableStep(
                "Two dry runs of training_step on one batch gave different results, so the step uses state "
                "that perfkit cannot put back: a global, a closure's variable, a file or an unseeded "
                "generator. No weight has changed. Keep that state in an attribute of the module, or do "
                'without dry runs: give a plan or a mapping in place of "auto", and leave out verify=True '
                "and PlacementTuner."
            )

    def _forward_and_backward(self) -> Any:
        with self._trainer.precision_plugin.train_step_context():
            output = self._model.training_step(*self._args, **self._kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._model.automatic_optimization and loss is not None:
            loss.backward()
        return output

    def _copy_gradients(self, outcome: Outcome) -> None:
        outcome.gradients += [_on_host(p.grad) for p in self._model.parameters() if p.grad is not None]

    @contextmanager
    def _nothing_changes(self, outcome: Outcome | None) -> Iterator[list[Step]]:
        trainer, steps = self._trainer, list[Step]()

        def closure_alone(
            original: Any, optimizer: Optimizer, closure: Callable[[], Any], *_: Any, **__: Any
        ) -> Any:
            with steps[0].optimizer_step():
                with steps[0].closure(optimizer):
                    result = closure()
                if outcome is not None:
                    self._copy_gradients(outcome)
            return result

        def plain_backward(original: Any, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
            loss.backward(*args, **kwargs)
            return loss

        with ExitStack() as stack:
            stack.enter_context(
                untouched(self._model, self.batch, *trainer.callbacks, *_hook_tables(trainer.optimizers))
            )
            stack.enter_context(_schedules_restored(trainer))
            patches = Patches()
            stack.callback(patches.undo)
            patches.wrap(self._model, "log", _nothing)
            patches.wrap(trainer.strategy, "backward", plain_backward)
            patches.wrap(trainer.strategy, "optimizer_step", closure_alone)
            for optimizer in trainer.optimizers:  # for those that the user steps without Lightning
                patches.wrap(optimizer, "step", _nothing)
            yield steps


def _when_idle(model: nn.Module) -> float:
    for device in {parameter.device for parameter in model.parameters() if parameter.is_cuda}:
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _norm(tensor: Tensor) -> float:
    tensor = getattr(tensor, "to_local", lambda: tensor)().detach()
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if values.is_nested or not (values.is_floating_point() or values.is_complex()):
        return 0.0
    return float(torch.linalg.vector_norm(values))


def _hook_tables(optimizers: list[Optimizer]) -> list[Any]:
    return [
        table for optimizer in optimizers for table in vars(optimizer).values() if type(table) is OrderedDict
    ]


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return getattr(tensor, "to_local", lambda: tensor)().to("cpu", copy=True)


@contextmanager
def _schedules_restored(trainer: Any) -> Iterator[None]:
    """Under manual optimization the step itself moves schedulers and the step count on."""
    owners = [config.scheduler for config in trainer.lr_scheduler_configs]
    owners.append(trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress)
    states = [copy.deepcopy(owner.state_dict()) for owner in owners]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({name: item for name, item in g.items() if name != "params"}) for g in groups]
    try:
        yield
    finally:
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(state)
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)
