"""One batch's work on this rank's stages, which the schedule calls for piece by piece."""

from __future__ import annotations

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from perfkit._torch.modules import buffers_of
from perfkit.distributed.agreement import portable_error
from perfkit.distributed.skeleton import fresh_copy
from perfkit.measure.step_clock import Stamp
from perfkit.pipeline.logs import Logged, logged, merged_logs, merged_outputs
from perfkit.pipeline.microbatch_warnings import TargetCounts
from perfkit.pipeline.runtime.backward import Graph
from perfkit.pipeline.runtime.executor import Journal, StageExecutor
from perfkit.pipeline.runtime.microbatches import Microbatch
from perfkit.pipeline.runtime.stage import StageMessage
from perfkit.pipeline.runtime.state import Change, State
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.recompute.recording import with_forwards_kernels
from perfkit.trainer.batches import loss_of, skips_backward
from perfkit.trainer.dry_run import DryRun, undone
from perfkit.trainer.protocols import StageMemoryPolicy
from perfkit.trainer.step_hooks import Order, Point, StepHooks

LOSS = -2  # in the place of a value's number


@dataclass
class RankReport:
    """What a rank tells all others after a batch."""

    failure: BaseException | None = None
    stage_ms: dict[int, float] = field(default_factory=dict)
    wall_ms: float = 0.0
    tied_with_gradient: list[str] = field(default_factory=list)
    checkpoint_plans: dict[int, Any] = field(default_factory=dict)  # new ones, by stage
    made_dry_runs: bool = False
    # The last stage's.
    output: Any = None
    logs: list[Logged] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    averages_over_tokens: bool = False


class BatchStep:
    """Runs one batch on this rank's stages, a micro-batch at a time, as the schedule calls for them.

    A stage that fails does nothing more, but the schedule runs to its end, so that no rank hangs.
    """

    def __init__(
        self,
        model: SharedModel,
        stages: SplitStages,
        memory: StageMemoryPolicy | None,
        pieces: list[Microbatch],
        rest: tuple[Any, ...],
    ) -> None:
        """`rest` is what `training_step` takes after the batch."""
        self._model, self._stages, self._memory, self._pieces, self._rest = (
            model,
            stages,
            memory,
            pieces,
            rest,
        )
        self._module, self._trainer, self._last = model.module, model.trainer, stages.count - 1
        self._scale = 1 / sum(piece.samples for piece in pieces) / model.trainer.accumulate_grad_batches
        self._has_several_stages = stages.count > model.group.size
        self.view = model.view()
        self.state = State(model.glue, stages.structure.written_state, self._has_several_stages)
        self.failure: BaseException | None = None
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._stamps: list[tuple[int, Stamp, Stamp]] = []
        self._outputs: dict[int, Any] = {}
        self._logs: dict[int, list[Logged]] = {}
        self._targets = TargetCounts()
        self._run: StageExecutor | None = None

    def run(self) -> RankReport:
        start = self._stamp()
        signature = inspect.signature(self._module.log)

        def note(original: Any, *args: Any, **kwargs: Any) -> None:
            run = self._run
            if run is not None and run.is_live:  # Otherwise an earlier stage has noted it.
                arguments = dict(signature.bind(*args, **kwargs).arguments)
                run.journal.logs.append(logged(self.view, arguments, on_host=run.is_cut))

        with StepHooks(self._trainer, Order.STRATEGY) as hooks:
            hooks.on(Point.MODULE_LOG, note)
            self._stages.schedule.run(self)
        report = RankReport(wall_ms=start.ms_until(self._stamp()))
        # NCCL's wait for a neighbour blocks only the device, until a stage reads a value.
        for stage, began, ended in self._stamps:
            report.stage_ms[stage] = report.stage_ms.get(stage, 0.0) + began.device_ms_until(ended)
        if self._logs and self.failure is None:
            with self._failure_noted():
                self._sum_up(report)
        report.failure = self.failure and portable_error(self.failure, self._model.group.rank)
        if self._memory is not None:
            report.checkpoint_plans, report.made_dry_runs = self._memory.news()
        return report

    def _sum_up(self, report: RankReport) -> None:
        samples = [piece.samples for piece in self._pieces]
        with torch.no_grad():
            report.logs = merged_logs(list(self._logs.values()), [samples[index] for index in self._logs])
            if self._outputs:
                report.output = merged_outputs(
                    list(self._outputs.values()), [samples[i] for i in self._outputs]
                )
        report.changes = self._changes[self._last] if self._has_several_stages else self.state.changes()
        report.averages_over_tokens = self._targets.differ()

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

    def forward(self, stage: int, index: int, message: StageMessage | None) -> StageMessage | None:
        if self.failure is None and index < len(self._pieces) and (message is not None or stage == 0):
            with self._failure_noted(), ExitStack() as stack:
                message = message or StageMessage(Journal(self._seed(index)), {})
                if self._has_several_stages:
                    stack.enter_context(self._own_state(stage))
                if self._memory is not None:
                    stack.enter_context(self._within_budget(self._memory, stage, index, message))
                with self._timed(stage):
                    self._graphs[stage, index], leaving, output = self._trainer.strategy.forward_pass(
                        lambda: self._run_stage(stage, index, message)
                    )
                if stage < self._last:
                    return leaving
                self._logs[index] = message.note.logs
                if output is not None:
                    self._outputs[index] = output
        return None

    def _seed(self, index: int) -> int:
        """Returns a seed that follows the user's, and draws nothing from it."""
        place = f"{self._trainer.fit_loop.epoch_loop.total_batch_idx} {index}"
        return zlib.crc32(b"".join((*self.view.randomness.of_torch(), place.encode())))

    @contextmanager
    def _within_budget(
        self, memory: StageMemoryPolicy, stage: int, index: int, message: StageMessage
    ) -> Iterator[None]:
        batch = self._pieces[index].batch
        dry_run = _StageDryRun(
            self._model, self._stages, batch, message, lambda copy: self._run_stage(stage, index, copy)
        )
        with self._model.weights.shapes_shown():
            step = memory.begin(self._stages.facts[stage], dry_run)
        with step:
            yield
        memory.finish(stage, step)

    @contextmanager
    def _own_state(self, stage: int) -> Iterator[None]:
        """Each of a rank's stages runs the step's first lines, whose writes must count once."""
        self.state.apply(self._changes[stage])
        yield
        self._changes[stage] = self.state.changes()
        self.state.restore(self._changes[stage])

    def _run_stage(self, stage: int, index: int, message: StageMessage) -> tuple[Graph, StageMessage, Any]:
        """Returns the stage's graph, what it hands on, and on the last stage the step's result."""
        journal, layout, structure = message.note, self._stages.layout, self._stages.structure
        # Backward needs such a buffer as it was, although the next micro-batch has written it since.
        for name in structure.renewed_buffers:
            path, _, attribute = name.rpartition(".")
            buffers = buffers_of(self._module.get_submodule(path))
            buffers[attribute] = buffers[attribute].detach().clone()
        if structure.renewed_buffers:
            self.view = self._model.view()
        ends_at = None if stage == self._last else lambda call: layout.stage_of(call) > stage
        run = StageExecutor(self.view, journal, message.tensors if stage else None, ends_at)
        run.expected = structure.held
        if stage == self._last:
            run.on_op = self._targets.watcher(index, self._pieces[index].samples)
        batch = fresh_copy(self._pieces[index].batch)  # The step may write to it.
        with ExitStack() as stack:
            if stage:
                stack.enter_context(self.view.randomness.forked())
            stack.enter_context(self._model.in_step())
            stack.callback(setattr, self, "_run", None)
            self._run = run
            output = run.run(lambda: self._module.training_step(batch, *self._rest))
        if stage == self._last:
            loss = loss_of(output)
            graph = Graph(run.anchors, {} if loss is None else {LOSS: loss})
            if loss is not None:
                graph.take({LOSS: torch.full_like(loss, self._pieces[index].samples * self._scale)})
            return graph, StageMessage(None, {}), apply_to_collection(output, Tensor, Tensor.detach)
        leaving, run.leaving = run.leaving, {}
        journal.differentiable = {number for number, tensor in leaving.items() if tensor.requires_grad}
        detached = {number: tensor.detach() for number, tensor in leaving.items()}
        return Graph(run.anchors, leaving), StageMessage(journal, detached), None

    def backward(
        self, stage: int, index: int, message: StageMessage | None, whole: bool
    ) -> StageMessage | None:
        graph = self._graphs.pop((stage, index), None)
        if graph is None or (message is None and stage < self._last):
            return None
        if skips_backward(self._trainer):
            return None
        if message is not None:
            graph.take(message.tensors)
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
        """Through the strategy, where a profiler looks for backward."""
        replays = self._memory is not None
        with self._failure_noted(), self._timed(stage), with_forwards_kernels() if replays else ExitStack():
            return self._trainer.strategy.backward(work, None)

    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self._model.weights.own() if parameter.requires_grad]


class _StageDryRun(DryRun):
    """A stage's forward on a micro-batch that has arrived, and its backward from gradients of one."""

    def __init__(
        self,
        model: SharedModel,
        stages: SplitStages,
        batch: Any,
        message: StageMessage,
        run_stage: Callable[[StageMessage], tuple[Graph, StageMessage, Any]],
    ) -> None:
        super().__init__(model.trainer, (batch, list(message.tensors.values())))
        self._message, self._run_stage = message, run_stage
        self._writes_weights = None if stages.structure.writes_parameters else False

    def max_over_ranks(self, figure: float) -> float:
        return figure  # A stage makes its dry runs alone.

    def undone(self) -> AbstractContextManager[StepHooks]:
        return undone(self._trainer, self._message.tensors, writes_weights=self._writes_weights)

    def forward_and_backward(self, *, keeps_outputs: bool) -> Any:
        aliases = {number: tensor.detach() for number, tensor in self._message.tensors.items()}
        graph, leaving, output = self._run_stage(StageMessage(fresh_copy(self._message.note), aliases))
        if leaving.note is not None:
            graph.take({n: torch.ones_like(leaving.tensors[n]) for n in leaving.note.differentiable})
        results = output, leaving.tensors if keeps_outputs else None
        del leaving
        graph.backward()
        return results
