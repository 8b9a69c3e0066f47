"""Trains a batch in micro-batches on one device, or on one rank of DDP, with the whole batch's result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from perfkit.core.collector import without_frames
from perfkit.core.oom import is_out_of_memory
from perfkit.core.rng import Randomness, rnns_with_cudnn_dropout
from perfkit.microbatch.attempt import Around, Attempt
from perfkit.microbatch.events import ModelView
from perfkit.microbatch.exact_batch import Division, Step
from perfkit.microbatch.forward import WrittenWeights
from perfkit.microbatch.hand_over import loss_scale, stand_in
from perfkit.microbatch.learning import MOST_RETRIES, Learner, reason_of
from perfkit.microbatch.logs import replay_logs
from perfkit.microbatch.obstacles import obstacle_in
from perfkit.microbatch.rules import NotExact, NotLinear
from perfkit.microbatch.sample_runs import SampleRuns
from perfkit.microbatch.slicing import CannotSlice, rows_of, sliced
from perfkit.microbatch.state import Path
from perfkit.microbatch.units import Units
from perfkit.trainer.batches import collated_shapes, evident_batch_size, loss_of, skips_backward

_CUDNN_DROPOUT = "the loss needs a second forward pass, in which cuDNN's RNN dropout would draw other masks"


@dataclass(frozen=True)
class Findings:
    """What dry runs show of a step in micro-batches."""

    reason: str | None  # why they cannot be exact, as words that can follow "because"
    rows: int = 0  # of the batch, if it can be sliced
    draws: bool = False  # The layers draw random numbers, so dropout's masks would be other ones.
    is_joined: bool = False  # Forward runs twice.
    tail_bytes: int = 0  # what the records and the whole batch's run hold
    least_rows: int = 1  # of a micro-batch. A step that squeezes its tensors may need 2.


_UNKNOWN = Findings("the step has not been analysed")


class MicrobatchRunner:
    """Runs a trainer's step in micro-batches, for one fit. It sends nothing to other ranks."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._randomness = Randomness(trainer.strategy.root_device)
        self.findings = _UNKNOWN  # the latest, which `run` may have changed
        self._forget()

    def _forget(self) -> None:
        self._units, self._learner = Units(self._module), Learner(self._module)
        self._filled: set[Path] = set()

    def _view(self) -> ModelView:
        module, device = self._module, self._trainer.strategy.root_device
        parameters = dict(module.named_parameters())
        return ModelView.of(module, self._units.by_name, parameters, device, self._randomness)

    def _rows_in(self, batch: Any) -> int | None:
        rows = evident_batch_size(batch, self._trainer)
        if rows is None:  # A loader's workers may each end on a short batch.
            sizes = {shape[0] for shape in collated_shapes(batch) if shape}
            return min(sizes) if len(sizes) == 1 and min(sizes) < self.findings.rows else None
        return rows

    def _divide(self, batch: Any, rows: int | None, count: int) -> Division:
        try:
            pieces = sliced(batch, rows, count)
        except CannotSlice as error:
            raise NotExact(error.reason) from None
        if len(pieces) == 1:
            return Division(batch, pieces)
        return Division(batch, pieces, self._learner.rules, self._learner.is_joined)

    # Analysis.

    def analyse(self, step: Step, batch: Any, may_use_four_rows: bool = True) -> Findings:
        """Learns the step afresh, from dry runs on two of the batch's rows or four. It changes nothing."""
        self.findings = _UNKNOWN
        rows, reason = self._rows_in(batch), obstacle_in(self._trainer)
        if reason is not None or rows == 1:
            self.findings = Findings(reason or "the batch has only one row", rows or 0)
            return self.findings
        for least_rows in (1, 2) if rows and rows >= 4 and may_use_four_rows else (1,):
            self._forget()
            self._update(self._learn(step, batch, rows, least_rows))
            if self.findings.reason is None:
                break
        return self.findings

    def _update(self, findings: Findings) -> None:
        self.findings = replace(findings, is_joined=self._learner.is_joined)
        if findings.reason is None and self._learner.is_joined and rnns_with_cudnn_dropout(self._module):
            self.findings = replace(self.findings, reason=_CUDNN_DROPOUT)

    def _learn(self, step: Step, batch: Any, rows: int | None, least_rows: int) -> Findings:
        """Adds to the rules, and tries them."""
        try:
            self._divide(batch, rows, 1)
        except NotExact as error:
            return Findings(error.reason)
        assert rows is not None
        # Neighbours are more often alike, as in a batch that is sorted by length.
        ends = sorted({*range(min(least_rows, rows)), *range(max(rows - least_rows, 0), rows)})
        sample, units, learner = rows_of(batch, ends), self._units, self._learner
        has_cudnn_dropout = bool(rnns_with_cudnn_dropout(self._module))  # Dry runs switch it off.
        units.find()
        division, dry_runs = self._divide(sample, len(ends), 2), SampleRuns(self._trainer, self._view, step)
        with dry_runs.undone():
            reason = learner.learn(
                lambda rules: dry_runs.compare(rules, units, division), units.open, units.close
            )
            for _ in range(MOST_RETRIES if reason is None else 0):
                try:
                    attempt = dry_runs.attempt(units, self._divide(sample, len(ends), 2))
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    reason = reason_of(error)
                    if learner.adapt(error):
                        continue
                    break
                self._filled |= attempt.filled
                draws, tail_bytes = attempt.draws or has_cudnn_dropout, attempt.tail_bytes * rows // len(ends)
                return Findings(None, rows, draws, learner.is_joined, tail_bytes, least_rows)
        return Findings(reason, rows)

    # Training.

    def run(self, step: Step, batch: Any, count: int, around: Around) -> Any:
        """Takes the place of `training_step`, and returns its output, whose loss hands over the gradients.

        `around(piece)` surrounds each micro-batch's forward and backward, and
        `around(piece, with_backward=False)` a joined loss's first forward pass. Before it raises `NotExact`
        or anything else, it undoes the batch. An error of the step's own becomes `NotExact`, unless it is
        an OOM or a `PerfkitError`, or the batch was not divided.
        """
        rows = self._rows_in(batch)
        count = max(1, min(count, (rows or 1) // self.findings.least_rows))
        if count > 1 and self.findings.reason is None and self._learner.begin_batch():
            self._learn_again(step, batch, rows)
        while self.findings.reason is None:
            model, division = self._view(), self._divide(batch, rows, count)
            glue, written = self._units.glue, WrittenWeights(model.weights.values())
            attempt = Attempt(self._trainer, model, glue, division, step, self._filled, written)
            try:
                with attempt:
                    return self._train(attempt, model, around)
            except (NotExact, NotLinear) as error:
                failure = without_frames(error)
            saw_new_events = attempt.saw_new_events
            del attempt
            if count == 1 or not self._learner.retry(
                failure, saw_new_events, lambda: self._learn_again(step, batch, rows)
            ):
                raise NotExact(reason_of(failure))
            self._update(self.findings)
        raise NotExact(self.findings.reason)

    def _learn_again(self, step: Step, batch: Any, rows: int | None) -> None:
        found = self._learn(step, batch, rows, self.findings.least_rows)
        self._update(replace(self.findings, reason=found.reason, tail_bytes=found.tail_bytes))

    def _train(self, attempt: Attempt, model: ModelView, around: Around) -> Any:
        scale = loss_scale(self._trainer)
        output = attempt.run(scale, None if skips_backward(self._trainer) else around)
        if attempt.draws and not self.findings.draws:
            raise NotExact("the layers have begun to draw random numbers, and would draw other ones")
        loss, output = loss_of(output), apply_to_collection(output, Tensor, Tensor.detach)
        replay_logs(self._module, model, attempt.logs)
        if loss is None:
            return None
        loss = stand_in(loss, scale, attempt.gradients.take())
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss
