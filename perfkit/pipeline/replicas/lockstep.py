"""Keeps the replicas on one plan, and has them all try a batch again when one must.

Each replica analyses and measures its own batches, within its own row of ranks. They meet only here.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from perfkit.errors import PerfkitError
from perfkit.microbatch.exact_batch import Division
from perfkit.microbatch.slicing import Microbatch
from perfkit.pipeline.batch_step import RankReport
from perfkit.pipeline.exactness import Exactness
from perfkit.pipeline.replicas.buckets import Buckets
from perfkit.pipeline.replicas.step_collectives import OutOfStep
from perfkit.pipeline.shared_model import SharedModel
from perfkit.pipeline.splitting import SplitStages
from perfkit.trainer.batches import ends_optimizer_step


class _Outcome(NamedTuple):
    """What a rank tells its column after a try."""

    failure: BaseException | None
    changed: set[str]
    unused: set[str]
    tied_with_gradient: set[str]


class Lockstep:
    """The replicas' agreements during one fit. With one replica, it sends nothing."""

    def __init__(self, model: SharedModel, exactness: Exactness) -> None:
        self._model, self._exactness, self._replicas = model, exactness, model.replicas
        self._is_alone = model.replicas.count == 1
        self._earlier: dict[str, Tensor] = {}
        self._late: set[str] = set()

    def _gathered(self, own: Any) -> list[Any]:
        return [own] if self._is_alone else self._replicas.column.all_gather_object(own)

    # Planning.

    def agree_on_analysis(self, batch: Any, rest: tuple[Any, ...]) -> None:
        """After the first analysis, which may have opened a unit in only some replicas."""
        units = self._gathered(list(self._model.units))
        if any(theirs != units[0] for theirs in units):
            self._model.close_units()
            self._exactness.analyse(batch, rest)
        self._exactness.adopt(self._gathered(self._exactness.findings))

    def first(self, own: Any) -> Any:
        """Returns the first replica's. Machines measure and round differently, so only one may decide."""
        return self._replicas.column.broadcast(own, 0)

    # Training.

    def agree(self, division: Division) -> Division:
        """Returns how this replica runs its batch: exactly if all can, since their collectives must pair."""
        while not self._is_alone:
            findings, are_exact = zip(
                *self._gathered((self._exactness.findings, division.rules is not None)), strict=True
            )
            if len(set(findings)) == 1:
                return division if len(set(are_exact)) == 1 else _whole(division)
            self._exactness.adopt(findings)
            if division.rules is not None:
                division = self._exactness.divide(division.batch)
        return division

    def begin(self, division: Division, zeroed: Collection[int]) -> Division:
        """Call it before the gradients are set aside. `zeroed` has ids of parameters, as for `Gradients`."""
        if self._is_alone:
            return division
        self._steps = ends_optimizer_step(self._model.trainer)
        self._replicas.renew_buffers(self._model.module, again=self._steps)
        self._earlier = {
            weight.name: weight.parameter.grad
            for weight in (self._model.weights if self._steps else ())
            if weight.parameter.grad is not None and id(weight.parameter) not in zeroed
        }
        return self.agree(division)

    def buckets(self, stages: SplitStages) -> Buckets | None:
        """Returns those of a try, unless the batch only accumulates."""
        if self._is_alone or not self._steps:
            return None
        model = self._model
        own = [w for w in model.weights if model.group.rank in w.holders and w.parameter.requires_grad]
        aside = {
            w.name: self._earlier[w.name] for w in own if w.name in self._earlier and w.parameter.grad is None
        }
        sparse = {
            id(module.weight)
            for module in model.module.modules()
            if vars(module).get("sparse") is True and hasattr(module, "weight")
        }
        sparse -= {id(weight.parameter) for weight in own if len(weight.holders) > 1}
        return Buckets(self._replicas.mesh, own, stages, aside, sparse, self._late)

    def settle(self, buckets: Buckets | None, reports: list[RankReport]) -> BaseException | None:
        """Returns a failure if any replica had one. Otherwise the gradients are now the averages."""
        failure = _own_failure(reports) or next((r.failure for r in reports if r.failure), None)
        if self._is_alone:
            return failure
        tied = {name for report in reports for name in report.tied_with_gradient}
        tied.update(w.name for w in self._model.weights if len(w.holders) > 1 and w.name in self._earlier)
        changed, unused = (buckets.changed(), buckets.unused()) if buckets else (set(), set())
        outcomes = self._gathered(_Outcome(failure, changed, unused, tied))
        failures = [outcome.failure for outcome in outcomes if outcome.failure is not None]
        if failures:
            if buckets is not None:
                buckets.wait()
            return next((each for each in failures if not isinstance(each, OutOfStep)), failures[0])
        if buckets is not None:
            changed = changed.union(*(outcome.changed for outcome in outcomes))
            buckets.deliver(changed, unused.intersection(*(outcome.unused for outcome in outcomes)))
            # Each holder of a tied weight now has its part of every replica's gradient, earlier ones too.
            tied.update(*(outcome.tied_with_gradient for outcome in outcomes))
            reports[0].tied_with_gradient = sorted(tied)
        self._earlier = {}
        return None

    def after(
        self, failure: BaseException, division: Division, rest: tuple[Any, ...], reports: list[RankReport]
    ) -> Division | None:
        """Returns how to run the batch again, or None if a replica's failure ends the fit."""
        own, again = _own_failure(reports), division
        if own is not None:
            saw_new_events = any(report.saw_new_events for report in reports)
            again = self._exactness.after(own, division, rest, saw_new_events)  # type: ignore[assignment]
        if self._is_alone:
            return again
        fatal = self._gathered(own if again is None else None)
        if (first := next((error for error in fatal if error is not None), None)) is not None:
            if again is None:
                return None
            raise first
        if isinstance(failure, OutOfStep):
            if division.rules is None:
                raise PerfkitError(
                    f"Under PipelineStrategy, {failure.reason}. As under DDP, every replica must run the "
                    "same ones, in one order and on tensors of one size."
                ) from failure
            again = _whole(division)
        return self.agree(again)


def _own_failure(reports: list[RankReport]) -> BaseException | None:
    return next((r.failure for r in reports if r.failure and not isinstance(r.failure, OutOfStep)), None)


def _whole(division: Division) -> Division:
    return Division(division.batch, [Microbatch(division.batch, 1)])
