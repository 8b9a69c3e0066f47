"""Decides how each batch is divided, so that the pipeline learns what one process would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit.core.warn import WarnOnce
from perfkit.microbatch.exact_batch import Division
from perfkit.microbatch.learning import MOST_RETRIES, Learner, is_fatal, reason_of
from perfkit.microbatch.slicing import CannotSlice, Microbatch, sliced, split_by
from perfkit.pipeline import inspection
from perfkit.pipeline.inspection import StepStructure
from perfkit.pipeline.request import PipelineRequest
from perfkit.pipeline.shared_model import SharedModel
from perfkit.trainer.batches import evident_batch_size

_PATIENCE = 3  # batches in a row that had to run whole, before all do


class Exactness(Learner):
    """Knows where the step's samples meet, and what to do when a batch shows otherwise. All ranks agree."""

    def __init__(self, model: SharedModel, request: PipelineRequest) -> None:
        super().__init__(model.module)
        self._model, self._request, self._warn = model, request, WarnOnce()
        self.count = 1
        self.reason: str | None = None  # why micro-batches cannot be exact
        self._has_failed = False  # on real batches, and not just in the analysis
        self._whole_in_a_row = 0

    @property
    def is_named(self) -> bool:
        return self._request.microbatches is not None

    @property
    def runs_whole(self) -> bool:
        """Whether every batch is one micro-batch. A count that the user named is kept where it can run."""
        return self.reason is not None and (not self.is_named or self._has_failed)

    @property
    def findings(self) -> tuple[Any, ...]:
        """What replicas must have in common, to run one schedule and the same runs on the whole batch."""
        return self.reason, self._has_failed, self.is_joined, self.rules.needs_head

    def adopt(self, findings: Sequence[tuple[Any, ...]]) -> None:
        """Takes the most careful of all replicas' `findings`."""
        reasons, *flags = zip(*findings, strict=True)
        before, self.reason = self.reason, next(filter(None, reasons), None)
        self._has_failed, self.is_joined, self.rules.needs_head = map(any, flags)
        if self.reason != before:
            self._explain()

    def pieces_of(self, batch: Any, count: int) -> list[Microbatch]:
        trainer, splitter = self._model.trainer, self._request.split_batch
        if splitter is not None:
            sampler = getattr(trainer.train_dataloader, "batch_sampler", None)
            return split_by(splitter, batch, count, getattr(sampler, "batch_size", None))
        if count > 1:
            try:
                return sliced(batch, evident_batch_size(batch, trainer), count)
            except CannotSlice as error:
                self._say(f"{error} It trains as one micro-batch, so the ranks take turns.", "slicing")
        return [Microbatch(batch, 1)]

    def divide(self, batch: Any, count: int | None = None) -> Division:
        if self.runs_whole:
            return Division(batch, [Microbatch(batch, 1)])
        pieces = self.pieces_of(batch, count or self.count)
        is_exact = self.reason is None and len(pieces) > 1
        return Division(batch, pieces, self.rules if is_exact else None, self.is_joined and is_exact)

    # Planning.

    def analyse(self, batch: Any, rest: tuple[Any, ...], *, may_open_units: bool = False) -> None:
        """Learns where samples meet, from dry runs on this batch."""
        model, pieces = self._model, self.pieces_of(batch, self.count)
        if len(pieces) == 1:
            return
        self.reason = self.learn(
            lambda rules: inspection.learn_rules(model, rules, batch, pieces, rest),
            model.open_unit if may_open_units else None,
            model.close_units,
        )
        if self.reason is not None:
            self._explain()

    def inspect(self, batch: Any, rest: tuple[Any, ...], count: int) -> StepStructure:
        """Returns the step's structure, from a dry run of its first micro-batch."""
        for _ in range(MOST_RETRIES):
            division = self.divide(batch, count)
            structure, failure = inspection.inspect_step(self._model, division, rest)
            if failure is None and structure is not None:
                return structure
            if not self.adapt(failure):
                self.reason = reason_of(failure)
                self._explain()
        raise AssertionError("The step's structure did not settle.")

    # Training.

    def begin(self, batch: Any, rest: tuple[Any, ...]) -> Division:
        """Returns how to try a batch first."""
        if self.begin_batch():
            self.analyse(batch, rest)
        return self.divide(batch)

    def succeeded(self, division: Division) -> None:
        if division.rules is not None:
            self._whole_in_a_row = 0

    def after(
        self, failure: BaseException, division: Division, rest: tuple[Any, ...], saw_new_events: bool
    ) -> Division | None:
        """Returns how to run a batch again, or None if the failure is not the micro-batches' fault."""
        if division.rules is None or is_fatal(failure):
            return None
        batch = division.batch
        if self.retry(failure, saw_new_events, lambda: self.analyse(batch, rest)):
            return self.divide(batch)
        self._whole_in_a_row += 1
        if self._whole_in_a_row >= _PATIENCE:
            self.reason, self._has_failed = reason_of(failure), True
            self._explain()
        return Division(batch, [Microbatch(batch, 1)])

    def _explain(self) -> None:
        ranks, count = self._model.group.size, max(self.count, 2)
        effect = "would see one micro-batch at a time, as with accumulate_grad_batches"
        if not self.runs_whole:
            self._say(
                f"microbatches={self.count} does not learn what one process would, because {self.reason}. "
                'The step sees one micro-batch at a time, as with accumulate_grad_batches. Give "auto" for '
                "the whole batch's result.",
                self.reason,
            )
        elif ranks > 1:
            gain = count * ranks / (count + ranks - 1)
            choice = f" microbatches={count} could be up to {gain:.1f}× as fast, but the step {effect}."
            line = f"PipelineStrategy runs each batch as one micro-batch, because {self.reason}."
            self._say(line + ("" if self._has_failed else choice), self.reason)

    def _say(self, message: str, topic: str | None) -> None:
        if self._model.trainer.is_global_zero:
            say: Callable[[str], None] | None = None if self.is_named else rank_zero_info
            self._warn(message, topic, say)
