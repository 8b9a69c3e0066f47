"""Turns the runs on a batch's micro-batches into the batch's own loss, logs and state, in one of two ways."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from perfkit.microbatch.events import ModelView, real_value
from perfkit.microbatch.exact_batch import Division, ExactBatch, Step
from perfkit.microbatch.logs import Logged, logged, replay_logs
from perfkit.microbatch.recording import Recorder
from perfkit.microbatch.state import Change, ModuleState
from perfkit.pipeline.logs import merged_logs, merged_outputs
from perfkit.pipeline.runtime.executor import Journal, StageExecutor
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer.batches import loss_of

Roots = dict[Hashable, Tensor]
_LOSS = "loss"


class BatchResult(NamedTuple):
    """What the last stage tells the others."""

    output: Any
    logs: list[Logged]
    changes: list[Change]
    random_state: Any = None


class BatchResults(ABC):
    """One batch's, on one rank. Only the last stage calls `add`, `gradients_for` and `finish`."""

    def __init__(
        self,
        model: SharedModel,
        stages: SplitStages,
        view: ModelView,
        division: Division,
        step: Step,
        scale: float | Tensor,
    ) -> None:
        self._model, self._stages, self._view = model, stages, view
        self._division, self._step, self._scale = division, step, scale
        self._is_last_rank = model.group.rank == model.group.size - 1

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def run_of(self, stage: int) -> Any:
        """Returns a context in which the stage finds the state that its next micro-batch should see."""

    def recorder(self, view: ModelView, index: int, batch: Any, is_last: bool) -> Recorder | None:
        return None

    @abstractmethod
    def log(self, arguments: dict[str, Any], executor: StageExecutor | None) -> None:
        """Takes a call of `self.log`."""

    @abstractmethod
    def add(
        self, index: int, output: Any, journal: Journal, recorder: Recorder | None, is_dry: bool
    ) -> Roots:
        """Takes a run that has reached the step's end, and returns the tensors at which backward starts."""

    @abstractmethod
    def gradients_for(self, index: int) -> Roots: ...

    @abstractmethod
    def finish(self) -> BatchResult: ...

    @abstractmethod
    def apply(self, result: BatchResult) -> None:
        """Gives this rank the batch's state and logs."""

    def undo(self) -> None:  # noqa: B027
        """Puts the state back, for a batch that will run again."""


class AveragedResults(BatchResults):
    """Averages the micro-batches' losses by their samples, as `accumulate_grad_batches` would."""

    def begin(self) -> None:
        self._has_several_stages = self._stages.count > self._model.group.size
        written = self._stages.structure.written_state
        self._state = ModuleState(self._model.glue, written, self._has_several_stages)
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._outputs: dict[int, Any] = {}
        self._logs: dict[int, list[Logged]] = {}
        self._samples = [piece.samples for piece in self._division.pieces]

    @contextmanager
    def run_of(self, stage: int) -> Iterator[None]:
        """Each of a rank's stages runs the step's first lines, whose writes must count once."""
        if not self._has_several_stages:
            yield
            return
        self._state.apply(self._changes[stage])
        yield
        self._changes[stage] = self._state.changes()
        self._state.rewind(iterators=stage < self._stages.count - self._model.group.size)

    def log(self, arguments: dict[str, Any], executor: StageExecutor | None) -> None:
        if executor is not None and executor.is_live:  # Otherwise an earlier stage has noted it.
            executor.journal.logs.append(logged(self._view, arguments, on_host=executor.is_cut))

    def add(
        self, index: int, output: Any, journal: Journal, recorder: Recorder | None, is_dry: bool
    ) -> Roots:
        loss = loss_of(output)
        if not is_dry:
            self._logs[index] = journal.logs
            if output is not None:
                self._outputs[index] = apply_to_collection(output, Tensor, Tensor.detach)
        return {} if loss is None else {_LOSS: loss}

    def gradients_for(self, index: int) -> Roots:
        loss = loss_of(self._outputs.get(index))
        weight = self._samples[index] / sum(self._samples)
        return {} if loss is None else {_LOSS: torch.full_like(loss, weight) * self._scale}

    def finish(self) -> BatchResult:
        samples, outputs, output = self._samples, self._outputs, None
        with torch.no_grad():
            logs = merged_logs(list(self._logs.values()), [samples[index] for index in self._logs])
            if len(samples) == 1:
                output = outputs.get(0)
            elif outputs:
                output = merged_outputs(list(outputs.values()), [samples[index] for index in outputs])
        last = self._stages.count - 1
        changes = self._changes[last] if self._has_several_stages else self._state.changes()
        return BatchResult(output, logs, changes)

    def apply(self, result: BatchResult) -> None:
        if not self._is_last_rank or self._has_several_stages:
            self._state.apply(result.changes)
        self._state.close()
        replay_logs(self._model.module, self._view, result.logs)


class ExactResults(BatchResults):
    """Gives the whole batch's results, through `microbatch.ExactBatch`."""

    def begin(self) -> None:
        model, structure, layout = self._model, self._stages.structure, self._stages.layout
        self._state = ModuleState(model.glue, structure.written_state, restorable=True)
        self._logs: list[Logged] = []
        # What a stage's own layers write is the same for every micro-batch, so each starts from before it.
        self._of_stages: dict[int, tuple[ModuleState, list[tuple[Tensor, Tensor]]]] = {}
        for stage in range(model.group.rank, self._stages.count, model.group.size):
            units = [name for name in structure.writing_units if layout.homes[name] == stage]
            modules = {
                path: inner for name in units for path, inner in model.units[name].named_modules(prefix=name)
            }
            weights = [self._view.weights[name] for name in self._stages.written_weights(stage)]
            self._of_stages[stage] = (
                ModuleState(modules, None, True),
                [(w, w.detach().clone()) for w in weights],
            )
        self._exact = ExactBatch(self._view, self._division, self._step, self._state, self._scale)

    @contextmanager
    def run_of(self, stage: int) -> Iterator[None]:
        self._exact.rewind()
        self._rewind_stage(stage)
        yield

    def _rewind_stage(self, stage: int) -> None:
        state, weights = self._of_stages[stage]
        state.rewind()
        for weight, before in weights:
            weight.data.copy_(before)

    def recorder(self, view: ModelView, index: int, batch: Any, is_last: bool) -> Recorder:
        return self._exact.recorder(view, index, batch, is_last)

    def log(self, arguments: dict[str, Any], executor: StageExecutor | None) -> None:
        arguments["value"] = real_value(arguments["value"])
        if executor is None and hasattr(self, "_exact") and self._exact.is_final:
            self._logs.append(logged(self._view, arguments, on_host=False))

    def add(
        self, index: int, output: Any, journal: Journal, recorder: Recorder | None, is_dry: bool
    ) -> Roots:
        assert recorder is not None
        return (
            recorder.record.detach(lambda t: t.requires_grad) if is_dry else self._exact.add(recorder, output)
        )

    def gradients_for(self, index: int) -> Roots:
        return self._exact.gradients_for(index)

    def finish(self) -> BatchResult:
        self._exact.finish()
        output = apply_to_collection(self._exact.output, Tensor, Tensor.detach)
        return BatchResult(output, self._logs, self._state.changes(), self._view.randomness.of_all())

    def apply(self, result: BatchResult) -> None:
        if not self._is_last_rank:
            self._state.restore(self._state.changes())  # A micro-batch's writes count for nothing.
            self._state.apply(result.changes)
            self._view.randomness.set_all(result.random_state)
        self._close()
        replay_logs(self._model.module, self._view, result.logs)

    def undo(self) -> None:
        self._exact.rewind() if hasattr(self, "_exact") else self._state.rewind()
        for stage in self._of_stages:
            self._rewind_stage(stage)
        self._close()

    def _close(self) -> None:
        for state in (self._state, *(state for state, _ in self._of_stages.values())):
            state.close()
