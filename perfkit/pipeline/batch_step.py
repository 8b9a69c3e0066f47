"""One batch's work on this rank's stages, which the schedule calls for piece by piece."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perfkit._torch.modules import buffers_of
from perfkit.distributed.agreement import portable_error
from perfkit.distributed.skeleton import fresh_copy
from perfkit.measure.step_clock import Stamp
from perfkit.microbatch.exact_batch import Division
from perfkit.microbatch.recording import Recorder
from perfkit.pipeline.batch_results import AveragedResults, BatchResult, BatchResults, ExactResults
from perfkit.pipeline.runtime.backward import Graph
from perfkit.pipeline.runtime.executor import Journal, StageExecutor
from perfkit.pipeline.runtime.stage import StageMessage
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.pipeline.stage_dry_run import StageDryRun
from perfkit.recompute.recording import with_forwards_kernels
from perfkit.trainer.batches import skips_backward
from perfkit.trainer.protocols import StageMemoryPolicy
from perfkit.trainer.step_hooks import Order, Point, StepHooks


@dataclass
class RankReport:
    """What a rank tells all others after a batch."""

    failure: BaseException | None = None
    saw_new_events: bool = False
    stage_ms: dict[int, float] = field(default_factory=dict)
    wall_ms: float = 0.0
    tied_with_gradient: list[str] = field(default_factory=list)
    checkpoint_plans: dict[int, Any] = field(default_factory=dict)  # new ones, by stage
    made_dry_runs: bool = False
    result: BatchResult | None = None  # Only the last stage runs the step to its end.


class BatchStep:
    """Runs one batch on this rank's stages, a micro-batch at a time, as the schedule calls for them.

    A stage that fails does nothing more, but the schedule runs to its end, so that no rank hangs.
    """

    def __init__(
        self,
        model: SharedModel,
        stages: SplitStages,
        memory: StageMemoryPolicy | None,
        division: Division,
        rest: tuple[Any, ...],
        scale: float | Tensor,
    ) -> None:
        """`rest` is what `training_step` takes after the batch. `scale` multiplies the loss in backward."""
        self._model, self._stages, self._memory, self._rest = model, stages, memory, rest
        self._trainer, self._last, self._division = model.trainer, stages.count - 1, division
        self._view = model.view()
        kind = AveragedResults if division.rules is None else ExactResults
        self.results: BatchResults = kind(
            model, stages, self._view, division, partial(self._step, model, rest), scale
        )
        self._random_state = b"".join(model.randomness.of_torch())
        self.failure: BaseException | None = None
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._stamps: list[tuple[int, Stamp, Stamp]] = []
        self._executor: StageExecutor | None = None
        self._saw_new_events = False

    @staticmethod  # A bound method would make a cycle, which holds the batch.
    def _step(model: SharedModel, rest: tuple[Any, ...], batch: Any) -> Any:
        with model.in_step():
            return model.step(batch, *rest)

    def run(self) -> RankReport:
        start, report = self._stamp(), RankReport()
        signature = inspect.signature(self._model.module.log)

        def log(_: Any, *args: Any, **kwargs: Any) -> None:
            self.results.log(dict(signature.bind(*args, **kwargs).arguments), self._executor)

        with StepHooks(self._trainer, Order.STRATEGY) as hooks:
            hooks.on(Point.MODULE_LOG, log)
            with self._failure_noted():
                self.results.begin()
            self._stages.schedule.run(self)
            if self.failure is None and self._model.group.rank == self._last % self._model.group.size:
                with self._failure_noted(), self._timed(self._last):
                    report.result = self.finish()
        report.wall_ms, report.saw_new_events = start.ms_until(self._stamp()), self._saw_new_events
        # NCCL's wait for a neighbour blocks only the device, until a stage reads a value.
        for stage, began, ended in self._stamps:
            report.stage_ms[stage] = report.stage_ms.get(stage, 0.0) + began.device_ms_until(ended)
        report.failure = self.failure and portable_error(self.failure, self._model.group.rank)
        if self._memory is not None:
            report.checkpoint_plans, report.made_dry_runs = self._memory.news()
        return report

    def finish(self) -> BatchResult:
        """Returns the batch's result. Only the last stage's rank calls it, after the schedule."""
        return self.results.finish()

    def _stamp(self) -> Stamp:
        device = self._model.group.device
        return Stamp(device if device.type == "cuda" else None)

    @contextmanager
    def _failure_noted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            self._graphs.clear()

    @contextmanager
    def _timed(self, stage: int) -> Iterator[None]:
        start = self._stamp()
        yield
        self._stamps.append((stage, start, self._stamp()))

    # Forward.

    def forward(self, stage: int, index: int, message: StageMessage | None) -> StageMessage | None:
        if (
            self.failure is None
            and index < len(self._division.pieces)
            and (message is not None or stage == 0)
        ):
            with self._failure_noted(), ExitStack() as stack:
                message = message or StageMessage(Journal(self._seed(index)), {})
                stack.enter_context(self.results.run_of(stage))
                if self._memory is not None:
                    stack.enter_context(self._within_budget(self._memory, stage, index, message))
                with self._timed(stage):
                    self._graphs[stage, index], leaving, _ = self._trainer.strategy.forward_pass(
                        lambda: self._run_stage(stage, index, message)
                    )
                return leaving if stage < self._last else None
        return None

    def _seed(self, index: int) -> int:
        """Returns a seed that follows the user's, and draws nothing from it."""
        place = f"{self._trainer.fit_loop.epoch_loop.total_batch_idx} {index} {self._trainer.global_rank}"
        return zlib.crc32(self._random_state + place.encode())

    @contextmanager
    def _within_budget(
        self, memory: StageMemoryPolicy, stage: int, index: int, message: StageMessage
    ) -> Iterator[None]:
        def run(copy: StageMessage) -> tuple[Graph, StageMessage, Any]:
            return self._run_stage(stage, index, copy, is_dry=True)

        dry_run = StageDryRun(self._trainer, self._stages, self._division.pieces[index].batch, message, run)
        with self._model.weights.shapes_shown():
            step = memory.begin(self._stages.facts[stage], dry_run)
        with step:
            yield
        memory.finish(stage, step)

    def _run_stage(
        self, stage: int, index: int, message: StageMessage, *, is_dry: bool = False
    ) -> tuple[Graph, StageMessage, Any]:
        """Returns the stage's graph, what it hands on, and on the last stage the step's output."""
        journal, layout, rules = message.note, self._stages.layout, self._division.rules
        self._renew_saved_buffers()
        batch = fresh_copy(self._division.pieces[index].batch)  # The step may write to it.
        recorder = self.results.recorder(self._view, index, batch, stage == self._last)
        ends_at = None if stage == self._last else lambda call: layout.stage_of(call) > stage
        arrived, sees_functions = message.tensors if stage else None, bool(rules and rules.sees_functions)
        executor = StageExecutor(self._view, journal, arrived, ends_at, recorder, sees_functions)
        executor.expected = self._stages.structure.held
        with ExitStack() as stack:
            if stage and recorder is None:
                stack.enter_context(self._view.randomness.forked())
            stack.callback(self._after_run, recorder)
            stack.enter_context(self._model.in_step())
            self._executor = executor
            output = executor.run(lambda: self._model.step(batch, *self._rest))
        if stage == self._last:
            roots = self.results.add(index, output, journal, recorder, is_dry)
            return Graph(executor.anchors, roots), StageMessage(None, roots), output
        leaving, executor.leaving = executor.leaving, {}
        journal.differentiable = {number for number, tensor in leaving.items() if tensor.requires_grad}
        detached = {number: tensor.detach() for number, tensor in leaving.items()}
        return Graph(executor.anchors, leaving), StageMessage(journal, detached), None

    def _after_run(self, recorder: Recorder | None) -> None:
        self._executor = None
        self._saw_new_events |= recorder is not None and recorder.has_unknown_events

    def _renew_saved_buffers(self) -> None:
        """Backward needs such a buffer as it was, although the next micro-batch has written it since."""
        for name in self._stages.structure.renewed_buffers:
            path, _, attribute = name.rpartition(".")
            buffers = buffers_of(self._model.module.get_submodule(path))
            buffers[attribute] = buffers[attribute].detach().clone()
        if self._stages.structure.renewed_buffers:
            self._view = self._model.view()

    # Backward.

    def backward(
        self, stage: int, index: int, message: StageMessage | None, whole: bool
    ) -> StageMessage | None:
        graph = self._graphs.pop((stage, index), None)
        if graph is None or (message is None and stage < self._last) or skips_backward(self._trainer):
            return None
        with self._failure_noted(), self._timed(stage):
            graph.take(message.tensors if message is not None else self.results.gradients_for(index))
        if self.failure is not None:
            return None
        if not whole:
            self._graphs[stage, index] = graph
        gradients = self._as_backward(
            stage, graph.backward if whole else lambda: graph.backward_inputs(self._trained())
        )
        return StageMessage(None, gradients) if gradients else None

    def backward_weights(self, stage: int, index: int) -> None:
        if (graph := self._graphs.pop((stage, index), None)) is not None:
            self._as_backward(stage, lambda: graph.backward_weights(self._trained()))

    def _as_backward(self, stage: int, work: Callable[[], Any]) -> Any:
        """Runs it through the strategy, where a profiler looks for backward."""
        replays = self._memory is not None
        with self._failure_noted(), self._timed(stage), with_forwards_kernels() if replays else ExitStack():
            return self._trainer.strategy.backward(work, None)

    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self._model.weights.own() if parameter.requires_grad]
