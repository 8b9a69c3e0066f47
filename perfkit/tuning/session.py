"""Runs the tuner during one `fit`. An error here stops the tuning, and training continues if it can."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.core.trees import shapes_in
from perfkit.core.warn import warn
from perfkit.errors import UnrepeatableStep
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Failure, Trial, TuningState
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import ends_optimizer_step
from perfkit.trainer.dry_run import StepSnapshot
from perfkit.trainer.plan_log import log_placement
from perfkit.trainer.protocols import CandidateProposer, TunableStrategy, memory_policy
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.step_hooks import Order, Point, StepHooks
from perfkit.tuning import rounds, trial_policy
from perfkit.tuning.step_timer import StepTimer, TimedBatch, TimedStep
from perfkit.tuning.trial_log import log_reason, log_table, log_trial

_WINDOW_STEPS = 5


class TuningSession:
    """Moves the model between batches as `rounds` asks, times the steps, and reruns a batch that fails."""

    def __init__(
        self, trainer: Any, strategy: TunableStrategy, state: TuningState | None, trials: int, steps: int
    ) -> None:
        """`state` is a checkpoint's or an earlier fit's. The counts are `PlacementTuner`'s arguments."""
        self.state, self._trainer, self._strategy = state, trainer, strategy
        self.reason: str | None = None
        self._most_candidates, self._steps_per_trial = trials, steps
        self._log, self._timer, self._drift = (
            RunLog(trainer),
            StepTimer(strategy.devices),
            rounds.DriftDetector(),
        )
        self._proposer: CandidateProposer | None = None
        self._current: PlacementPlan | None = None  # None until the first move
        self._proven: PlacementPlan | None = None  # where a failed batch runs again
        self._announced: PlacementPlan | None = None
        self._is_checked = self._is_mid_step = self._is_stopped = False
        self._is_cold = True  # The first step after a move fills caches and the allocator's pools.
        self._unread = 0
        self._timed: list[TimedStep] = []
        self._memory = memory_policy(trainer)
        self._hooks = StepHooks(trainer, Order.TUNER)
        self._hooks.on(Point.TRANSFER, self._batch_to_device)
        self._hooks.on(Point.BATCH, self._run_batch)

    @property
    def _state(self) -> TuningState:
        assert self.state is not None
        return self.state

    @property
    def is_trying(self) -> bool:
        return not self._is_stopped and (self.state is None or self._state.running is not None)

    def close(self) -> None:
        self._hooks.close()

    def finish(self) -> None:
        """Applies the best placement so far, if training ended mid-round. A resumed run continues it."""
        if self._is_stopped or not self._is_checked:
            return
        with self._stop_on_error():
            if (state := self._state).running is None:
                self._follow_state()
            else:
                plan = trial_policy.winner(state.trials, finished=False) if state.trials else state.plan
                self._move(plan)
                self._announce(plan)
                log_table(self._log, rounds.rows_with_winner(state, plan))
                self._explain(state.trials, finished=False)

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._is_stopped or isinstance(error, UnrepeatableStep) or not self._strategy.survives(error):
                raise
            self._is_stopped = True
            self.close()
            if self._trainer.is_global_zero:
                message = f"PlacementTuner stopped tuning ({short_error(error)}). Training goes on."
                warn(message)
            if self._proven is not None and not trial_policy.same(
                self._current or self._proven, self._proven
            ):
                self._move(self._proven)
                self._announce(self._proven)

    # Before a batch.

    def _batch_to_device(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Moves the model first, so that the user's transfer hooks bring the batch to the right device."""
        if self._trainer.training and not self._is_mid_step:
            with self._stop_on_error():
                self._follow_state()
        return original(*args, **kwargs)

    def _follow_state(self) -> None:
        if not self._is_checked and not self._adopt_state():
            return
        plan = rounds.wanted(self._state)
        if not trial_policy.same(plan, self._current) and (failure := self._try_move(plan)):
            self._fall_back(failure)
            self._follow_state()
        elif self._state.running is None and plan is not self._announced:
            self._announce(plan)

    def _try_move(self, plan: PlacementPlan) -> Failure | None:
        try:
            self._move(plan)
        except OOM_TYPES as error:
            if _failure_of(error) is None or not self._can_fall_back():
                raise
            return _failure_of(error)
        return None

    def _adopt_state(self) -> bool:
        """Keeps the state of a checkpoint or an earlier fit if it suits these devices, or starts anew.

        Returns False while the strategy has not chosen a placement yet.
        """
        state, self._proven = self.state, self._strategy.current_plan()
        if self._proven is None:
            return False
        if state is None or not self._strategy.can_run(state.plan):
            self.state = rounds.first_round(self._proven)
        self._is_checked = True
        return True

    def _move(self, plan: PlacementPlan) -> None:
        self._current, self._is_cold = plan, True
        self._strategy.move(plan)

    def _build_proposer(self, batch: Any, batch_idx: int) -> None:
        self._proposer = proposer = self._strategy.build_proposer(batch, batch_idx)
        self._is_cold = True
        if proposer is not None:
            state = self._state
            elements = state.batch_elements or _elements(batch)

            def with_prediction() -> TuningState:
                assert proposer is not None and state.running is not None
                proposer.learn(state.trials)
                running = state.running.model_copy(update={"plan": proposer.predicted(state.running.plan)})
                return rounds.changed(state, running=running, batch_elements=elements)

            self.state = self._strategy.run_on_rank_0(with_prediction)

    # The batch.

    def _run_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        """Times one batch, and reruns it if a trial fails. `args[-1]` holds `training_step`'s arguments."""
        batch, before = next(iter(args[-1].values())), None
        ends_step = ends_optimizer_step(self._trainer)
        with self._stop_on_error():
            if not self._is_mid_step:
                self._follow_state()
            if self._is_checked and self.is_trying and self._proposer is None:
                self._build_proposer(batch, self._trainer.fit_loop.epoch_loop.batch_idx)
            # The starting placement gets snapshots too, so that all trials have equally cold caches.
            if self._strategy.can_run_again and (self._proposer is not None or self._can_fall_back()):
                before = StepSnapshot(self._trainer, batch, will_step=ends_step)
            elements = _elements(batch)
            self._strategy.largest_batch = max(self._strategy.largest_batch, elements)
            size = elements / (self._state.batch_elements or elements) if self._is_checked else 1.0
            self._timer.begin()
        if self._is_stopped:
            return original(*args)
        self._is_mid_step, failure = not ends_step, None
        try:
            output = original(*args)
        except OOM_TYPES as error:
            failure = _failure_of(error)
            if failure is None or before is None or not self._can_fall_back():
                raise
        if failure is not None and before is not None:  # Outside `except`, its tensors have been freed.
            before.restore()
            with self._stop_on_error():
                self._fall_back(failure)
            before.restore_gradients()
            self._timer.begin()
            output = original(*args)
        if not self._is_stopped:
            with self._stop_on_error():
                self._after_batch(size, ends_step, is_usual=failure is None)
        return output

    def _can_fall_back(self) -> bool:
        is_proven = trial_policy.same(self._current, self._proven)
        return self._strategy.can_run_again and self._proven is not None and not is_proven

    def _fall_back(self, failure: Failure) -> None:
        assert self._proven is not None
        state = self._state
        self._move(self._proven)
        if state.running is not None and self._proposer and trial_policy.same(state.plan, self._proven):
            self._end_trial(failure=failure)
        else:  # What won in an earlier run does not fit now.
            self._begin_round(rounds.next_round(state, self._proven))

    # After it.

    def _after_batch(self, size: float, ends_step: bool, *, is_usual: bool) -> None:
        is_usual = is_usual and not self._is_cold and not (self._memory and self._memory.is_planning)
        stage_ms = self._strategy.stage_ms() if is_usual else None
        self._timer.end(TimedBatch(size, stage_ms, ends_step, self._trainer.is_last_batch))
        if not ends_step or not self._is_checked:
            return
        self._is_cold, self._unread = False, self._unread + 1
        if trial_policy.same(self._current, self._state.plan):
            self._proven = self._state.plan
        needed = self._steps_per_trial
        needed = needed if self.is_trying else max(needed, _WINDOW_STEPS)
        if len(self._timed) + self._unread < needed:
            return
        self._unread = 0
        for by_rank in zip(*self._strategy.run_on_all_ranks(self._timer.take), strict=True):
            if len(steps := [step for step in by_rank if step is not None]) == len(by_rank):
                self._timed.append(max(steps))
        if len(self._timed) < needed:
            return
        step_ms, stages = zip(*self._timed, strict=True)
        self._timed = []
        if self.is_trying:
            self._end_trial(step_ms=step_ms, stage_ms=list(map(statistics.median, zip(*stages, strict=True))))
        elif (state := self._drift.look(self._state, step_ms)).running is not None:
            self._begin_round(state)
        else:
            self.state = state

    def _begin_round(self, state: TuningState) -> None:
        self.state, self._proposer = state, None
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._timer.take()
        self._timed, self._unread = [], 0

    def _end_trial(self, **result: Any) -> None:
        self._forget_steps()
        strategy, proposer = self._strategy, self._proposer
        assert proposer is not None
        batch, described = self._trainer.fit_loop.epoch_loop.total_batch_idx, rounds.wanted(self._state)
        ended = rounds.with_trial_ended(self._state, batch, strategy.describe(described), **result)
        log_trial(self._log, ended.rows[-1])
        state = strategy.run_on_rank_0(lambda: rounds.with_next_trial(ended, proposer, self._most_candidates))
        self.state = state
        log_table(self._log, state.rows)
        if state.running is None:
            self._proposer, self._drift = None, rounds.DriftDetector()
            self._explain(ended.trials, finished=True)

    def _explain(self, trials: Sequence[Trial], *, finished: bool) -> None:
        self.reason = trial_policy.reason(trials, self._strategy.describe, finished=finished)
        log_reason(self._log, self.reason)

    def _announce(self, plan: PlacementPlan) -> None:
        self._announced = plan
        self._strategy.keep(plan)
        log_placement(self._log, plan)
        if self._trainer.is_global_zero:
            logging.getLogger("perfkit").info("PlacementTuner chose: %s", plan)


def _elements(batch: Any) -> int:
    return max(1, sum(map(math.prod, shapes_in(batch))))


def _failure_of(error: Exception) -> Failure | None:
    """Returns why a trial failed, or None for an error that is not the placement's fault."""
    if is_out_of_memory(error):
        return "out of memory"
    # perfkit cannot move operands inside compiled code or custom kernels.
    return "mixed devices" if "same device" in str(error) or "different devices" in str(error) else None
