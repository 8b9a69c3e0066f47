"""Runs the user's step and undoes it, to measure it or to run it again.

A step may do anything: take a batch from an iterator, register a hook, step an optimizer of its own. So all
that the module, the batch and the callbacks hold is put back, in place (`core/snapshot.py`). State that lies
elsewhere shows when two dry runs differ, and the fit is then refused.
"""

from __future__ import annotations

import copy
import gc
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from perfkit.core.devices import CPU
from perfkit.core.modules import has_lazy_layers, is_compiled
from perfkit.core.optimizers import weights_of
from perfkit.core.rng import without_cudnn_dropout
from perfkit.core.snapshot import preserve_state, snapshot
from perfkit.core.source_lines import first_difference
from perfkit.core.trees import tensors_in
from perfkit.errors import PerfkitError, UnrepeatableStep
from perfkit.formats.sizes import format_size
from perfkit.measure.capacity import free_bytes, usable_bytes
from perfkit.measure.cold_steps import starts_cold
from perfkit.measure.memory import state_tensors
from perfkit.measure.timing import time_when_idle
from perfkit.trainer.step_hooks import Order, Point, StepHooks


class StepWatcher(Protocol):
    """A context around forward and backward, such as a tracer or a meter."""

    @property
    def kind(self) -> Hashable:
        """Dry runs under watchers of one kind must give the same results."""

    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: object) -> None: ...
    def optimizer_step(self) -> AbstractContextManager[None]: ...
    def closure(self, optimizer: Optimizer) -> AbstractContextManager[None]: ...


Watcher = TypeVar("Watcher", bound=StepWatcher)


@dataclass
class StepResults:
    """Host copies of what a dry run returned, and of its gradients."""

    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)


@contextmanager
def undone(trainer: Any, batch: Any, *, writes_weights: bool | None = None) -> Iterator[StepHooks]:
    """Undoes whatever runs inside: `self.log` and optimizers do nothing, and state is put back.

    `writes_weights` is for a caller who knows. Subscriptions to the hooks that it yields end with it.
    """
    model = trainer.lightning_module
    holders = batch, *trainer.callbacks, *_hook_tables(trainer.optimizers), weights_of(*trainer.optimizers)
    with (
        without_cudnn_dropout(model),
        preserve_state(model, *holders, writes_weights=writes_weights),
        _schedules_restored(trainer),
        _without_scheduler_warnings(model),
        StepHooks(trainer, Order.DRY_RUN) as hooks,
    ):
        hooks.on(Point.MODULE_LOG, _nothing)
        hooks.on(Point.UPDATE, _nothing)  # The user may step an optimizer without Lightning.
        yield hooks


def refuse_if_different(
    first: list[float], again: list[float], tolerance: float, find_line: Callable[[], str] = str
) -> None:
    """Raises `UnrepeatableStep` if the norms of two dry runs' results differ. `find_line` says where."""
    noise = 1e-2 * tolerance * max(filter(math.isfinite, first), default=0.0)
    shared = min(len(again), len(first))  # A stage returns its outputs only where they are wanted.
    if not np.allclose(again[:shared], first[:shared], tolerance, noise, equal_nan=True):
        raise UnrepeatableStep(
            "Two dry runs of training_step on one batch gave different results, so the step uses state "
            "that perfkit cannot put back: a global, a closure's variable, a file or an unseeded "
            "generator. No weight has changed. Keep that state in an attribute of the module. Except "
            'in a pipeline, you can also do without dry runs: give a plan or a mapping in place of "auto", '
            "and leave out verify=True and PlacementTuner."
            + (f" The runs first differ at {line}." if (line := find_line()) else "")
        )


def tolerance_for(model: torch.nn.Module) -> float:
    """Returns how far two runs may differ. Kernels that are not deterministic, or are compiled anew, do."""
    return 1e-2 if starts_cold(model) or is_compiled(model) else 1e-5


class DryRun:
    """Runs forward and backward on one batch, as often as asked, and undoes each run."""

    def __init__(
        self, trainer: Any, batch: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`args` and `kwargs` are those of `training_step`."""
        self.batch = batch
        self.ms = 0.0  # of the last run
        self._trainer, self._model = trainer, trainer.lightning_module
        self._args, self._kwargs = args, kwargs or {}
        self._first_norms: dict[Hashable, list[float]] = {}

    def unsupported_reason(self) -> str | None:
        """Returns why this step cannot be run and undone, or None."""
        if any(isinstance(argument, Iterator) for argument in (*self._args, *self._kwargs.values())):
            return "training_step takes its batches from an iterator"
        if getattr(self._trainer.strategy.model, "static_graph", False) is True:
            return "DDP's static_graph would count a dry run's backward as part of the step"
        return "the model has lazy layers that have not run yet" if has_lazy_layers(self._model) else None

    def max_over_ranks(self, figure: float) -> float:
        """Returns the ranks' largest figure. A step may communicate, so all make as many dry runs."""
        if self._trainer.world_size == 1:
            return figure
        strategy = self._trainer.strategy
        return float(strategy.reduce(torch.tensor(figure, device=strategy.root_device), reduce_op="max"))

    def run(self, make_watcher: Callable[[], Watcher], results: StepResults | None = None) -> Watcher:
        """Returns the watcher, and fills in `results`. It raises if an earlier run gave other results."""
        is_repeatable = not self.unsupported_reason()
        gpus = {parameter.device for parameter in self._model.parameters() if parameter.is_cuda}

        def closure_alone(_: Any, optimizer: Optimizer, closure: Callable[[], Any], *a: Any, **k: Any) -> Any:
            with watcher.optimizer_step():
                with watcher.closure(optimizer):
                    loss = closure()
                self._copy_gradients(results)
                self.after_skipped_update(optimizer)
            return loss

        with self.undone() as hooks:
            hooks.on(Point.BACKWARD, _plain_backward)
            hooks.on(Point.OPTIMIZER, closure_alone)
            start = time_when_idle(gpus)
            with (watcher := make_watcher()):
                output = self.forward_and_backward(keeps_outputs=results is not None)
            self.ms = (time_when_idle(gpus) - start) * 1e3
            gradients = (p.grad for p in self._model.parameters() if p.grad is not None)
            norms = [norm_of(tensor) for tensor in (*gradients, *tensors_in(output))]
            if results is not None:
                results.outputs += [_on_host(tensor) for tensor in tensors_in(output)]
            self._copy_gradients(results)
        if is_repeatable:
            first = self._first_norms.setdefault(self.kind_of(watcher), norms)
            refuse_if_different(first, norms, tolerance_for(self._model), self._line_that_differs)
        return watcher

    def _line_that_differs(self) -> str:
        if self._trainer.world_size > 1:  # The step may communicate, and the other ranks may not be here.
            return ""

        @contextmanager
        def forward_alone() -> Iterator[None]:
            with self.undone() as hooks, self._trainer.precision_plugin.train_step_context():
                hooks.on(Point.BACKWARD, _nothing)
                hooks.on(Point.OPTIMIZER, _nothing)
                yield

        step = partial(self._model.training_step, *self._args, **self._kwargs)
        return first_difference(step, forward_alone, tolerance_for(self._model))

    def forget_results(self) -> None:
        """Compares no later run with an earlier one, for when the code is compiled anew."""
        self._first_norms.clear()

    # A pipeline stage and a memory budget override these.

    def after_skipped_update(self, optimizer: Optimizer) -> None:
        pass

    def kind_of(self, watcher: StepWatcher) -> Hashable:
        return watcher.kind

    def undone(self) -> AbstractContextManager[StepHooks]:
        return undone(self._trainer, self.batch)

    def forward_and_backward(self, *, keeps_outputs: bool) -> Any:
        with self._trainer.precision_plugin.train_step_context():
            output = self._model.training_step(*self._args, **self._kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._model.automatic_optimization and loss is not None:
            loss.backward()
        return output

    def _copy_gradients(self, results: StepResults | None) -> None:
        if results is not None:
            results.gradients += [_on_host(p.grad) for p in self._model.parameters() if p.grad is not None]


class StepSnapshot:
    """The state before a real batch, so that the batch can run again if it fails.

    With `will_step` it holds host copies of the weights and the optimizer's state too, because an optimizer
    can fail halfway.
    """

    def __init__(self, trainer: Any, batch: Any, *, will_step: bool) -> None:
        model, optimizers = trainer.lightning_module, trainer.optimizers if will_step else []
        gradients = {weight: weight.grad for weight in model.parameters()}
        tensors = [*state_tensors(model, optimizers), *(g for g in gradients.values() if g is not None)]
        needed = sum(tensor.numel() * tensor.element_size() for tensor in tensors if not tensor.is_sparse)
        if needed > usable_bytes("cpu", free_bytes("cpu")):
            raise PerfkitError(
                f"the host lacks the {format_size(needed)} that it takes to undo a failed trial"
            )
        self._gradients = {w: g if g is None else g.to(CPU, copy=True) for w, g in gradients.items()}
        self._undo = snapshot(
            model,
            batch,
            *trainer.callbacks,
            trainer._results,
            getattr(trainer.precision_plugin, "scaler", None),
            getattr(trainer.profiler, "current_actions", None),
            *optimizers,
            *(optimizer.state for optimizer in optimizers),
            writes_weights=True,
        )
        self._undo.enter_context(_schedules_restored(trainer))

    def restore(self) -> None:
        """Puts back all but the gradients, for which the placement that failed may lack room."""
        for weight in self._gradients:
            weight.grad = None
        gc.collect()  # The failed step's graph holds cycles.
        self._undo.close()

    def restore_gradients(self) -> None:
        for weight, gradient in self._gradients.items():
            weight.grad = None if gradient is None else gradient.to(weight.device)


def _schedules_restored(trainer: Any) -> ExitStack:
    """Returns a stack whose `close` puts back learning rates, schedulers and step counts."""
    loop, undo = trainer.fit_loop.epoch_loop, ExitStack()
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            settings = {name: item for name, item in group.items() if name != "params"}
            undo.callback(group.update, copy.deepcopy(settings))
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    progress = loop.automatic_optimization.optim_progress, loop.manual_optimization.optim_step_progress
    for owner in (*schedulers, *progress):
        undo.callback(owner.load_state_dict, copy.deepcopy(owner.state_dict()))
    return undo


@contextmanager
def _without_scheduler_warnings(model: Any) -> Iterator[None]:
    """Silences a scheduler that the user steps, which would warn that the optimizer has not stepped."""
    with ExitStack() as stack:
        if not model.automatic_optimization:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Seems like `optimizer\.step|Detected call of `lr_scheduler")
        yield


def _hook_tables(optimizers: list[Optimizer]) -> list[Any]:
    return [
        table for optimizer in optimizers for table in vars(optimizer).values() if type(table) is OrderedDict
    ]


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _plain_backward(_: Any, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
    loss.backward(*args, **kwargs)
    return loss


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "to_local", lambda: tensor)().detach()


def _on_host(tensor: Tensor) -> Tensor:
    return _local(tensor).to(CPU, copy=True)


def norm_of(tensor: Tensor) -> float:
    tensor = _local(tensor)
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if values.is_nested or not (values.is_floating_point() or values.is_complex()):
        return 0.0
    return float(torch.linalg.vector_norm(values))
