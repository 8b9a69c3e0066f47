"""Chooses the next placement to time, and the winner. It depends only on the trials, so a round can resume.

    start ─▶ candidates ─▶ is the fastest ahead beyond the noise? ── no ─▶ the start stays
                                 │ yes
                                 └─▶ time the start again, and the fastest again: is it still?

The second look is needed because the best of several noisy trials looks better than it is, and
because a run's first steps are often its slowest.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

from perfkit.formats.placement_plan import PlacementPlan
from perfkit.formats.tuning_state import Role, Trial
from perfkit.trainer.protocols import CandidateProposer

_LEAST_GAIN = 0.03
_UNKNOWN_NOISE = 0.03
_DIFFERENCE_OVER_DEVIATION = 0.954  # the median distance between two normal draws
_SURE = 2.5  # deviations of a mean, which is two of a median
_RECHECKS = 2  # One stall of the machine should not undo a real gain.
_LEAST_DRIFT = math.log(1.2)


def same(one: PlacementPlan | None, other: PlacementPlan | None) -> bool:
    if one is None or other is None or one is other:
        return one is other
    fields = ("devices", "split", "placement", "schedule", "microbatches")
    return all(getattr(one, name) == getattr(other, name) for name in fields)


def next_trial(trials: Sequence[Trial], proposer: CandidateProposer, most_candidates: int) -> Trial | None:
    """Returns the next trial to run, or None when the round is over."""

    def trial(role: Role, plan: PlacementPlan) -> Trial:
        return Trial(role=role, plan=proposer.predicted(plan))

    rechecks = [done for done in trials if done.role == "recheck"]
    may_explore = not rechecks and len(trials) <= most_candidates
    if may_explore and (plan := proposer.propose(trials) or _underrated(trials, proposer)):
        return trial("candidate", plan)
    leader = _leader(trials)
    if leader is None or not _gains(best_ms(trials, leader), trials):
        return None
    if not rechecks:
        return trial("recheck", trials[0].plan)
    if len(rechecks) <= _RECHECKS and not _is_confirmed(leader, trials):
        return trial("recheck", leader)
    return None


def winner(trials: Sequence[Trial], *, finished: bool = True) -> PlacementPlan:
    """Returns the round's winner. If training cut the round short, a gain need not have been rechecked."""
    leader = _leader(trials)
    if leader is not None and (
        _is_confirmed(leader, trials) if finished else _gains(best_ms(trials, leader), trials)
    ):
        return leader
    return trials[0].plan


def reason(
    trials: Sequence[Trial], describe: Callable[[PlacementPlan], str], *, finished: bool = True
) -> str:
    """Returns why the round's `winner` won, above all where another placement looks faster."""
    if not trials:
        return "Training ended before the first trial did, so the starting placement stays. Train for longer."
    start, leader = trials[0].plan, _leader(trials)
    start_ms = best_ms(trials, start)
    cut_short = "" if finished else " Training ended before the round did."
    kept = f"Kept the starting placement ({describe(start)}), at {start_ms:.1f} ms."
    if leader is None:
        untried = "No other was predicted to be faster." if finished else "No other was timed."
        return f"{kept} {'Every other failed.' if len(_plans(trials)) > 1 else untried}{cut_short}"
    ms = best_ms(trials, leader)
    gain = f"{1 - ms / start_ms:.1%} faster"
    if same(winner(trials, finished=finished), leader):
        moved = f"Moved to ({describe(leader)}), at {ms:.1f} ms"
        return f"{moved}: {gain} than the start's {start_ms:.1f} ms.{cut_short}"
    if start_ms < trials[0].ms:
        kept += f" It took {trials[0].ms:.1f} ms at first, and less when timed again."
    rival = f"The best other ({describe(leader)}) took {ms:.1f} ms"
    if ms >= start_ms:
        why = "which is no faster."
    elif _gains(ms, trials):
        again = [t.ms for t in trials if t.role == "recheck" and same(t.plan, leader)]
        why = f"but {min(again):.1f} ms when timed again." if again else "but was not timed again."
    elif (margin := _margin(trials)) > _LEAST_GAIN:
        why = (
            f"{gain}, but the noise between steps could explain {-math.expm1(-margin):.1%}. "
            "A higher steps_per_trial tells smaller gains apart."
        )
    else:
        why = f"{gain}, but a move must gain {_LEAST_GAIN:.0%}."
    return f"{kept} {rival}, {why}{cut_short}"


def best_ms(trials: Sequence[Trial], plan: PlacementPlan) -> float:
    """Returns a placement's fastest trial, as disturbances only add time, or infinity if it failed."""
    own = [trial for trial in trials if same(trial.plan, plan)]
    return math.inf if any(trial.failure for trial in own) else min(trial.ms for trial in own)


def noise(trials: Sequence[Trial]) -> float:
    """Returns the standard deviation of log step time, estimated from successive steps of each placement."""
    differences = []
    for plan in _plans(trials):
        steps = [ms for trial in trials if same(trial.plan, plan) for ms in trial.step_ms]
        differences += [abs(math.log(b / a)) for a, b in pairwise(steps)]
    return statistics.median(differences) / _DIFFERENCE_OVER_DEVIATION if differences else _UNKNOWN_NOISE


def drift(window_ms: Sequence[float], usual_ms: float, deviation: float) -> int:
    """Returns 1 if these steps are clearly slower than usual, -1 if clearly faster, and otherwise 0."""
    change = math.log(statistics.median(window_ms) / usual_ms)
    is_clear = abs(change) > max(_LEAST_DRIFT, _SURE * deviation)
    return int(math.copysign(is_clear, change))


def _plans(trials: Sequence[Trial]) -> list[PlacementPlan]:
    plans: list[PlacementPlan] = []
    for trial in trials:
        if not any(same(trial.plan, plan) for plan in plans):
            plans.append(trial.plan)
    return plans


def _working_candidates(trials: Sequence[Trial]) -> list[PlacementPlan]:
    return [plan for plan in _plans(trials)[1:] if best_ms(trials, plan) < math.inf]


def _leader(trials: Sequence[Trial]) -> PlacementPlan | None:
    return min(_working_candidates(trials), key=lambda plan: best_ms(trials, plan), default=None)


def _margin(trials: Sequence[Trial]) -> float:
    """The least gain that counts, on a log scale."""
    return max(_LEAST_GAIN, _SURE * noise(trials) * math.sqrt(2 / max(len(trials[0].step_ms), 1)))


def _gains(ms: float, trials: Sequence[Trial]) -> bool:
    """Whether `ms` beats the starting placement by more than the noise."""
    return ms * math.exp(_margin(trials)) < best_ms(trials, trials[0].plan)


def _is_confirmed(plan: PlacementPlan, trials: Sequence[Trial]) -> bool:
    return any(t.role == "recheck" and same(t.plan, plan) and _gains(t.ms, trials) for t in trials)


def _underrated(trials: Sequence[Trial], proposer: CandidateProposer) -> PlacementPlan | None:
    """Returns a placement to try again, because the simulator still rates it well above the fastest."""

    def predicted_ms(plan: PlacementPlan) -> float:
        return proposer.predicted(plan).predicted_ms or 0.0

    once = [plan for plan in _working_candidates(trials) if sum(same(t.plan, plan) for t in trials) == 1]
    favourite = min(once, key=predicted_ms, default=None)
    fastest = min(_plans(trials), key=lambda plan: best_ms(trials, plan))
    if favourite is not None and predicted_ms(favourite) * (1 + _LEAST_GAIN) < predicted_ms(fastest):
        return favourite
    return None
