"""One batch's work on a rank of one replica among several."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from perfkit._torch.distributed import as_default_group
from perfkit.pipeline.batch_results import BatchResult
from perfkit.pipeline.batch_step import BatchStep, RankReport
from perfkit.pipeline.replicas.buckets import Buckets
from perfkit.pipeline.replicas.step_collectives import end_collectives
from perfkit.pipeline.replicas.world import Answers
from perfkit.pipeline.runtime.stage import StageMessage
from perfkit.trainer.step_hooks import Order, Point, StepHooks


class ReplicaStep(BatchStep):
    """A `BatchStep` that also says which runs' collectives are true, and sends gradients as they are made.

    In exact micro-batches, only the runs on the whole batch exchange values. Otherwise every run does,
    but for the dry runs of a memory policy.
    """

    buckets: Buckets | None = None  # on a batch that steps the optimizer

    def run(self) -> RankReport:
        self._replicas, is_exact = self._model.replicas, self._division.rules is not None
        self._backwards: Counter[int] = Counter()

        def under(answers: Answers) -> Callable[..., Any]:
            def subscriber(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                with self._replicas.answering(answers):
                    return proceed(*args, **kwargs)

            return subscriber

        with ExitStack() as stack:
            if self._replicas.count > 1:
                hooks = stack.enter_context(StepHooks(self._trainer, Order.STRATEGY))
                if is_exact:
                    hooks.on(Point.BACKWARD, under(Answers.NONE))
                else:
                    hooks.on(Point.FORWARD_PASS, under(Answers.TRUE))
            stack.enter_context(self._replicas.answering(Answers.TRUE))
            report = super().run()
        if self.buckets is not None:
            self.buckets.send_rest()
        if self._replicas.count > 1:
            end_collectives(self._replicas.column)
        return report

    def finish(self) -> BatchResult:
        with as_default_group(self._replicas.mesh.for_user):  # It may run the tail's backward.
            return super().finish()

    def forward(self, stage: int, index: int, message: StageMessage | None) -> StageMessage | None:
        with as_default_group(self._replicas.mesh.for_user), self._replicas.answering(Answers.MADE_UP):
            return super().forward(stage, index, message)

    def backward(
        self, stage: int, index: int, message: StageMessage | None, whole: bool
    ) -> StageMessage | None:
        with self._in_backward(stage, index, reaches_weights=whole):
            return super().backward(stage, index, message, whole)

    def backward_weights(self, stage: int, index: int) -> None:
        with self._in_backward(stage, index, reaches_weights=True):
            super().backward_weights(stage, index)

    @contextmanager
    def _in_backward(self, stage: int, index: int, *, reaches_weights: bool) -> Iterator[None]:
        with ExitStack() as stack:
            pieces = len(self._division.pieces)
            if self.buckets is not None and reaches_weights and index < pieces:
                self._backwards[stage] += 1
                if self._backwards[stage] == pieces:
                    stack.enter_context(self.buckets.last_backward(stage))
            stack.enter_context(as_default_group(self._replicas.mesh.for_user))
            yield
