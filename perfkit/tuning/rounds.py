"""Advances the `TuningState` from trial to trial and from round to round. It uses no Lightning or torch."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Failure, Trial, TrialRow, TuningState
from perfkit.trainer.protocols import CandidateProposer
from perfkit.tuning import trial_policy

_MOST_ROWS = 1000
_PATIENCE, _MOST_PATIENCE = 2, 128
WON = "won"


def changed(state: TuningState, **fields: Any) -> TuningState:
    return state.model_copy(update=fields)


def first_round(plan: PlacementPlan) -> TuningState:
    return TuningState(plan=plan, running=Trial(role="start", plan=plan))


def next_round(state: TuningState, plan: PlacementPlan) -> TuningState:
    start = Trial(role="start", plan=plan)
    return changed(state, plan=plan, round=state.round + 1, trials=[], running=start, batch_elements=0)


def wanted(state: TuningState) -> PlacementPlan:
    """Returns the placement to run now: the current trial's, or else the last winner."""
    return state.running.plan if state.running else state.plan


def with_trial_ended(
    state: TuningState,
    batch: int,
    description: str,
    step_ms: Sequence[float] = (),
    stage_ms: Sequence[float] = (),
    failure: Failure | None = None,
) -> TuningState:
    assert state.running is not None
    fields = {"step_ms": list(step_ms), "stage_ms": list(stage_ms), "failure": failure}
    trial = state.running.model_copy(update=fields)
    row = TrialRow(
        round=state.round,
        batch=batch,
        role=trial.role,
        placement=description,
        predicted_ms=trial.plan.predicted_ms,
        measured_ms=None if failure else trial.ms,
        result=failure or "timed",
    )
    return changed(state, trials=[*state.trials, trial], rows=[*state.rows, row][-_MOST_ROWS:], running=None)


def with_next_trial(state: TuningState, proposer: CandidateProposer, most_candidates: int) -> TuningState:
    """Returns the state with its next trial begun, or with the round's winner if no trial is left."""
    trials = state.trials
    proposer.learn(trials)
    if trial := trial_policy.next_trial(trials, proposer, most_candidates):
        return changed(state, running=trial)
    plan = trial_policy.winner(trials)
    # If retuning kept the placement, the drift had another cause, so wait longer before the next round.
    in_vain = state.round > 1 and trial_policy.same(plan, state.plan)
    steps = [ms for trial in trials if trial_policy.same(trial.plan, plan) for ms in trial.step_ms]
    return changed(
        state,
        plan=proposer.predicted(plan),
        trials=[],
        rows=rows_with_winner(state, plan),
        usual_ms=statistics.median(steps),
        noise=trial_policy.noise(trials),
        patience=min(2 * state.patience, _MOST_PATIENCE) if in_vain else _PATIENCE,
    )


def rows_with_winner(state: TuningState, plan: PlacementPlan) -> list[TrialRow]:
    """Returns the table of trials, with the winner's last trial marked as won."""
    rows = list(state.rows)
    for back, trial in enumerate(reversed(state.trials[-len(rows) :]), start=1):
        if trial_policy.same(trial.plan, plan):
            rows[-back] = rows[-back].model_copy(update={"result": WON})
            break
    return rows


class DriftDetector:
    """Watches the step time between rounds, and starts a new round when it drifts."""

    def __init__(self) -> None:
        self._windows = self._drifting = 0

    def look(self, state: TuningState, window_ms: Sequence[float]) -> TuningState:
        assert state.usual_ms is not None
        self._windows += 1
        if self._windows == 1:  # Trials wait for the devices at each step, and training does not.
            state = changed(state, usual_ms=min(state.usual_ms, statistics.median(window_ms)))
        side = trial_policy.drift(window_ms, state.usual_ms or 0.0, state.noise)
        self._drifting = self._drifting + side if self._drifting * side > 0 else side
        return next_round(state, state.plan) if abs(self._drifting) >= state.patience else state
