"""Ties the tuner to one call of `fit`. A fault in here stops the tuning, and training goes on if it can."""

from __future__ import annotations

import logging
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from perfkit.errors import PerfkitWarning, UnrepeatableStep
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Failure, TuningState
from perfkit.patches import Patches
from perfkit.runtime.tensors import shapes_in
from perfkit.tracking.store import brief
from perfkit.training.run_log import RunLog
from perfkit.training.strategies.placement_log import log_plan
from perfkit.training.tuning import course, rounds
from perfkit.training.tuning.ground import Ground
from perfkit.training.tuning.second_run import BeforeBatch, failure_of
from perfkit.training.tuning.step_timer import Batch, StepTimer, TimedStep
from perfkit.training.tuning.trial_log import log_table, log_trial

if TYPE_CHECKING:
    from perfkit.training.callbacks.placement_tuner import PlacementTuner

_WINDOW_STEPS = 5


class Session:
    def __init__(self, tuner: PlacementTuner, trainer: Any, ground: Ground) -> None:
        self._tuner, self._trainer, self._ground = tuner, trainer, ground
        self._log, self._timer, self._watch = RunLog(trainer), StepTimer(ground.devices), rounds.Watch()
        self._adviser: course.Adviser | None = None
        self._in_force: PlacementPlan | None = None  # None until the first move
        self._proven: PlacementPlan | None = None  # where a failed batch runs again
        self._announced: PlacementPlan | None = None
        self._is_checked = self._is_mid_step = self._is_stopped = False
        self._is_cold = True  # The first step after a move fills caches and the allocator's pools.
        self._unread = 0
        self._timed: list[TimedStep] = []
        self._planners = [c for c in trainer.callbacks if c is not tuner and hasattr(c, "_planning")]
        loop, self._patches = trainer.fit_loop.epoch_loop, Patches()
        self._patches.wrap(trainer.strategy, "batch_to_device", self._batch_to_device)
        self._patches.wrap(loop.automatic_optimization, "run", self._run_batch)
        self._patches.wrap(loop.manual_optimization, "run", self._run_batch)

    @property
    def _state(self) -> TuningState:
        assert self._tuner._state is not None
        return self._tuner._state

    @property
    def is_trying(self) -> bool:
        return not self._is_stopped and (self._tuner._state is None or self._state.running is not None)

    def close(self) -> None:
        self._patches.undo()

    def finish(self) -> None:
        """If training ended in a round, the best so far is put in force. A resumed run goes on trying."""
        if self._is_stopped or not self._is_checked:
            return
        with self._guarded():
            if (state := self._state).running is None:
                self._follow_state()
            else:
                plan = course.winner(state.trials, finished=False) if state.trials else state.plan
                self._move(plan)
                self._announce(plan)
                log_table(self._log, rounds.rows_with_winner(state, plan))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._is_stopped or isinstance(error, UnrepeatableStep) or not self._ground.survives(error):
                raise
            self._is_stopped = True
            self.close()
            if self._trainer.is_global_zero:
                message = f"PlacementTuner stopped tuning ({brief(error)}). Training goes on."
                warnings.warn(message, PerfkitWarning, stacklevel=2)
            if self._proven is not None and not course.same(self._in_force or self._proven, self._proven):
                self._move(self._proven)
                self._announce(self._proven)

    # Before a batch.

    def _batch_to_device(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Moving now lets the user's transfer hooks bring the batch to the right device."""
        if self._trainer.training and not self._is_mid_step:
            with self._guarded():
                self._follow_state()
        return original(*args, **kwargs)

    def _follow_state(self) -> None:
        if not self._is_checked and not self._take_up_state():
            return
        plan = rounds.wanted(self._state)
        if not course.same(plan, self._in_force) and (failure := self._try_move(plan)):
            self._fall_back(failure)
            self._follow_state()
        elif self._state.running is None and plan is not self._announced:
            self._announce(plan)

    def _try_move(self, plan: PlacementPlan) -> Failure | None:
        try:
            self._move(plan)
        except RuntimeError as error:
            if failure_of(error) is None or not self._can_fall_back():
                raise
            return failure_of(error)
        return None

    def _take_up_state(self) -> bool:
        """A checkpoint's, or an earlier fit's, where it suits these devices."""
        state, self._proven = self._tuner._state, self._ground.in_force()
        if self._proven is None:
            return False
        if state is None or not self._ground.can_run(state.plan):
            self._tuner._state = rounds.first_round(self._proven)
        self._is_checked = True
        return True

    def _move(self, plan: PlacementPlan) -> None:
        self._in_force, self._is_cold = plan, True
        self._ground.move(plan)

    def _study(self, batch: Any, batch_idx: int) -> None:
        self._adviser = adviser = self._ground.study(batch, batch_idx)
        self._is_cold = True
        if adviser is not None:
            state = self._state
            elements = state.batch_elements or _elements(batch)

            def with_prediction() -> TuningState:
                assert adviser is not None and state.running is not None
                adviser.learn(state.trials)
                running = state.running.model_copy(update={"plan": adviser.predicted(state.running.plan)})
                return rounds.changed(state, running=running, batch_elements=elements)

            self._tuner._state = self._ground.decided_once(with_prediction)

    # The batch.

    def _run_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        """Forward, backward and the optimizer. The last argument holds those of `training_step`."""
        batch, before = next(iter(args[-1].values())), None
        ends_step = not self._trainer.fit_loop._should_accumulate()
        with self._guarded():
            if not self._is_mid_step:
                self._follow_state()
            if self._is_checked and self.is_trying and self._adviser is None:
                self._study(batch, self._trainer.fit_loop.epoch_loop.batch_idx)
            # The start is copied too, though only so that its steps meet the same cold caches.
            if self._ground.can_run_again and (self._adviser is not None or self._can_fall_back()):
                before = BeforeBatch(self._trainer, batch, will_step=ends_step)
            elements = _elements(batch)
            self._ground.largest_batch = max(self._ground.largest_batch, elements)
            size = elements / (self._state.batch_elements or elements) if self._is_checked else 1.0
            self._timer.begin()
        if self._is_stopped:
            return original(*args)
        self._is_mid_step, failure = not ends_step, None
        try:
            output = original(*args)
        except RuntimeError as error:
            failure = failure_of(error)
            if failure is None or before is None or not self._can_fall_back():
                raise
        if failure is not None and before is not None:  # Out here, the failed step's tensors are let go.
            before.restore()
            with self._guarded():
                self._fall_back(failure)
            before.restore_gradients()
            self._timer.begin()
            output = original(*args)
        if not self._is_stopped:
            with self._guarded():
                self._after_batch(size, ends_step, is_usual=failure is None)
        return output

    def _can_fall_back(self) -> bool:
        is_proven = course.same(self._in_force, self._proven)
        return self._ground.can_run_again and self._proven is not None and not is_proven

    def _fall_back(self, failure: Failure) -> None:
        assert self._proven is not None
        state = self._state
        self._move(self._proven)
        if state.running is not None and self._adviser and course.same(state.plan, self._proven):
            self._end_trial(failure=failure)
        else:  # What won in an earlier run does not fit now.
            self._begin_round(rounds.next_round(state, self._proven))

    # After it.

    def _after_batch(self, size: float, ends_step: bool, *, is_usual: bool) -> None:
        is_usual = is_usual and not self._is_cold and not any(c._planning for c in self._planners)
        stage_ms = self._ground.stage_ms() if is_usual else None
        self._timer.end(Batch(size, stage_ms, ends_step, self._trainer.is_last_batch))
        if not ends_step or not self._is_checked:
            return
        self._is_cold, self._unread = False, self._unread + 1
        if course.same(self._in_force, self._state.plan):
            self._proven = self._state.plan
        needed = self._tuner.steps_per_trial
        needed = needed if self.is_trying else max(needed, _WINDOW_STEPS)
        if len(self._timed) + self._unread < needed:
            return
        self._unread = 0
        for by_rank in zip(*self._ground.from_all_ranks(self._timer.take), strict=True):
            if len(steps := [step for step in by_rank if step is not None]) == len(by_rank):
                self._timed.append(max(steps))
        if len(self._timed) < needed:
            return
        step_ms, stages = zip(*self._timed, strict=True)
        self._timed = []
        if self.is_trying:
            self._end_trial(step_ms=step_ms, stage_ms=list(map(statistics.median, zip(*stages, strict=True))))
        elif (state := self._watch.look(self._state, step_ms)).running is not None:
            self._begin_round(state)
        else:
            self._tuner._state = state

    def _begin_round(self, state: TuningState) -> None:
        self._tuner._state, self._adviser = state, None
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._timer.take()
        self._timed, self._unread = [], 0

    def _end_trial(self, **result: Any) -> None:
        self._forget_steps()
        ground, adviser = self._ground, self._adviser
        assert adviser is not None
        batch, described = self._trainer.fit_loop.epoch_loop.total_batch_idx, rounds.wanted(self._state)
        ended = rounds.with_trial_ended(self._state, batch, ground.describe(described), **result)
        log_trial(self._log, ended.rows[-1])
        state = ground.decided_once(lambda: rounds.with_next_trial(ended, adviser, self._tuner.trials))
        self._tuner._state = state
        log_table(self._log, state.rows)
        if state.running is None:
            self._adviser, self._watch = None, rounds.Watch()

    def _announce(self, plan: PlacementPlan) -> None:
        self._announced = plan
        self._ground.keep(plan)
        log_plan(self._log, plan)
        if self._trainer.is_global_zero:
            logging.getLogger("perfkit").info("PlacementTuner chose: %s", plan)


def _elements(batch: Any) -> int:
    return max(1, sum(map(math.prod, shapes_in(batch))))
