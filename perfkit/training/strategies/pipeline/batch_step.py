"""One batch's work on this rank's stages, which the schedule calls for piece by piece."""

from __future__ import annotations

import inspect
import pickle
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from perfkit.errors import PerfkitError
from perfkit.measure.trace_log import Stamp
from perfkit.patches import Patches
from perfkit.runtime.pipeline.backward import Graph
from perfkit.runtime.pipeline.microbatches import Microbatch
from perfkit.runtime.pipeline.run import Journal, Run
from perfkit.runtime.pipeline.skeleton import fresh_copy
from perfkit.runtime.pipeline.stage import Parcel
from perfkit.runtime.pipeline.state import Change, State
from perfkit.runtime.recompute.recording import with_forwards_kernels
from perfkit.training.strategies.pipeline.cautions import TargetCounts
from perfkit.training.strategies.pipeline.logs import Logged, logged, merged_logs, merged_outputs

if TYPE_CHECKING:
    from perfkit.training.strategies.pipeline.session import Pipeline

LOSS = -2  # in the place of a value's number


@dataclass
class Report:
    """What a rank tells all others after a batch."""

    failure: BaseException | None = None
    stage_ms: dict[int, float] = field(default_factory=dict)
    wall_ms: float = 0.0
    tied_with_gradient: list[str] = field(default_factory=list)
    checkpoint_plans: dict[int, Any] = field(default_factory=dict)  # new ones, by stage
    rehearsed: bool = False
    # The last stage's.
    output: Any = None
    logs: list[Logged] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    averages_over_tokens: bool = False


class BatchStep:
    """A stage that fails does nothing more, but the schedule runs to its end, so that no rank hangs."""

    def __init__(self, pipeline: Pipeline, pieces: list[Microbatch], rest: tuple[Any, ...]) -> None:
        self._pipeline, self._pieces, self._rest = pipeline, pieces, rest
        self._module, self._last = pipeline.module, pipeline.stage_count - 1
        self._scale = 1 / sum(piece.samples for piece in pieces) / pipeline.trainer.accumulate_grad_batches
        self._has_several_stages = pipeline.stage_count > pipeline.wire.size
        self.model = pipeline.model_view()
        self.state = State(pipeline.glue, pipeline.findings.written_state, self._has_several_stages)
        self.failure: BaseException | None = None
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._stamps: list[tuple[int, Stamp, Stamp]] = []
        self._outputs: dict[int, Any] = {}
        self._logs: dict[int, list[Logged]] = {}
        self._targets = TargetCounts()
        self._run: Run | None = None

    def run(self) -> Report:
        patches, start = Patches(), self._stamp()
        signature = inspect.signature(self._module.log)

        def note(original: Any, *args: Any, **kwargs: Any) -> None:
            run = self._run
            if run is not None and run.is_live:  # Otherwise an earlier stage has noted it.
                arguments = dict(signature.bind(*args, **kwargs).arguments)
                run.journal.logs.append(logged(self.model, arguments, on_host=run.is_cut))

        patches.wrap(self._module, "log", note)
        try:
            self._pipeline.stages.run(self)
        finally:
            patches.undo()
        report = Report(wall_ms=start.ms_until(self._stamp()))
        # NCCL's wait for a neighbour blocks only the device, until a stage reads a value.
        for stage, began, ended in self._stamps:
            report.stage_ms[stage] = report.stage_ms.get(stage, 0.0) + began.device_ms_until(ended)
        if self._logs and self.failure is None:
            with self._failure_noted():
                self._sum_up(report)
        report.failure = self.failure and _portable(self.failure, self._pipeline.wire.rank)
        return report

    def _sum_up(self, report: Report) -> None:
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
        device = self._pipeline.wire.device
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

    def forward(self, stage: int, index: int, parcel: Parcel | None) -> Parcel | None:
        if self.failure is None and index < len(self._pieces) and (parcel is not None or stage == 0):
            with self._failure_noted(), ExitStack() as stack:
                parcel = parcel or Parcel(Journal(self._seed(index)), {})
                if self._has_several_stages:
                    stack.enter_context(self._own_state(stage))
                if (recompute := self._pipeline.recompute) is not None:
                    stack.enter_context(recompute.step(self, stage, index, parcel))
                with self._timed(stage):
                    self._graphs[stage, index], leaving, output = self.run_stage(stage, index, parcel)
                if stage < self._last:
                    return leaving
                self._logs[index] = parcel.note.logs
                if output is not None:
                    self._outputs[index] = output
        return None

    def _seed(self, index: int) -> int:
        """It follows the user's seed, and draws nothing from it."""
        place = f"{self._pipeline.trainer.fit_loop.epoch_loop.total_batch_idx} {index}"
        return zlib.crc32(b"".join((*self.model.randomness.of_torch(), place.encode())))

    @contextmanager
    def _own_state(self, stage: int) -> Iterator[None]:
        """Each of a rank's stages runs the step's first lines, whose writes must count once."""
        self.state.apply(self._changes[stage])
        yield
        self._changes[stage] = self.state.changes()
        self.state.restore(self._changes[stage])

    def batch_of(self, index: int) -> Any:
        return self._pieces[index].batch

    def run_stage(self, stage: int, index: int, parcel: Parcel) -> tuple[Graph, Parcel, Any]:
        """Its graph, what it hands on, and on the last stage the step's result."""
        pipeline, journal, layout = self._pipeline, parcel.note, self._pipeline.layout
        if pipeline.renew_saved_buffers():
            self.model = pipeline.model_view()
        ends_at = None if stage == self._last else lambda call: layout.stage_of(call) > stage
        run = Run(self.model, journal, parcel.tensors if stage else None, ends_at)
        run.expected = pipeline.findings.held
        if stage == self._last:
            run.on_op = self._targets.watcher(index, self._pieces[index].samples)
        batch = fresh_copy(self._pieces[index].batch)  # The step may write to it.
        with ExitStack() as stack:
            if stage:
                stack.enter_context(self.model.randomness.forked())
            stack.enter_context(pipeline.in_step())
            stack.callback(setattr, self, "_run", None)
            self._run = run
            output = run.run(lambda: self._module.training_step(batch, *self._rest))
        if stage == self._last:
            loss = loss_of(output)
            graph = Graph(run.anchors, {} if loss is None else {LOSS: loss})
            if loss is not None:
                graph.take({LOSS: torch.full_like(loss, self._pieces[index].samples * self._scale)})
            return graph, Parcel(None, {}), apply_to_collection(output, Tensor, Tensor.detach)
        leaving, run.leaving = run.leaving, {}
        journal.differentiable = {number for number, tensor in leaving.items() if tensor.requires_grad}
        detached = {number: tensor.detach() for number, tensor in leaving.items()}
        return Graph(run.anchors, leaving), Parcel(journal, detached), None

    def backward(self, stage: int, index: int, parcel: Parcel | None, whole: bool) -> Parcel | None:
        graph = self._graphs.pop((stage, index), None)
        if graph is None or (parcel is None and stage < self._last):
            return None
        if self._pipeline.trainer.fit_loop._skip_backward:  # SWA's last epoch only renews batch norm.
            return None
        if parcel is not None:
            graph.take(parcel.tensors)
        if not whole:
            self._graphs[stage, index] = graph
        gradients = self._as_backward(
            stage, graph.backward if whole else lambda: graph.backward_inputs(self._trained())
        )
        return Parcel(None, gradients) if gradients else None

    def backward_weights(self, stage: int, index: int) -> None:
        if (graph := self._graphs.pop((stage, index), None)) is not None:
            self._as_backward(stage, lambda: graph.backward_weights(self._trained()))

    def _as_backward(self, stage: int, work: Callable[[], Any]) -> Any:
        """Through the strategy, where a profiler looks for backward."""
        replays = self._pipeline.recompute is not None
        with self._failure_noted(), self._timed(stage), with_forwards_kernels() if replays else ExitStack():
            return self._pipeline.trainer.strategy.backward(work, None)

    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self._pipeline.weights.own() if parameter.requires_grad]


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise PerfkitError(
            f"training_step returned a {type(output).__name__} that is or holds no loss. Return a tensor "
            'with one element, or a mapping with one under "loss".'
        )
    return loss


def _portable(error: BaseException, rank: int) -> BaseException:
    """The same error for the other ranks to raise, with where it came from."""
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = PerfkitError(f"{type(error).__name__}: {error}")
    twin.add_note(f"It was raised on rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__)[-4:])}")
    return twin
