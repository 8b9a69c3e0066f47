"""The tuner's decisions, on made-up step times."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from perfkit import PerfkitError, PlacementPlan, PlacementStrategy, PlacementTuner
from perfkit.errors import PerfkitWarning
from perfkit.formats.tuning_state import Trial
from perfkit.placement.planning.correction import with_measured_times, with_proven_room
from perfkit.placement.planning.trial_candidates import TrialCandidates
from perfkit.tuning import rounds, trial_policy
from perfkit.tuning.step_timer import StepTimer, TimedBatch
from tests.support import nets
from tests.support.placement import Task, fit, make
from tests.tuning.support import MadeUpTime

SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-state-v1.json"


def plan(device):
    return PlacementPlan(model="Task", devices=list("abcdefghi"), placement={"": device})


class InOrder:
    def __init__(self, count, predicted=None):
        self.count, self.predicted_ms = count, predicted or {}

    def learn(self, trials):
        pass

    def predicted(self, plan):
        return plan.model_copy(update={"predicted_ms": self.predicted_ms.get(plan.placement[""], 10.0)})

    def propose(self, trials):
        return plan(len(trials)) if len(trials) < self.count else None


def settle(ms_of, adviser=None, state=None):
    """`ms_of` takes the device and the number of the trial."""
    state, count = state or rounds.first_round(plan(0)), 0
    while state.running:
        steps = [ms_of(state.running.plan.placement[""], count) for _ in range(3)]
        state = rounds.with_next_trial(
            rounds.with_trial_ended(state, count, "", steps), adviser or InOrder(9), 8
        )
        count += 1
    return state


def winner(*arguments):
    return settle(*arguments).plan.placement[""]


@pytest.mark.parametrize("deviation", [0.01, 0.05, 0.2])
def test_noise_alone_seldom_moves_the_model_and_a_clear_gain_nearly_always_does(deviation):
    draws = random.Random(0)

    def noisy(gain):
        return lambda device, _: draws.lognormvariate(-gain * (device == 5), deviation)

    assert sum(winner(noisy(0)) != 0 for _ in range(100)) <= 3
    assert sum(winner(noisy(0.03 + 5 * deviation)) == 5 for _ in range(100)) >= 95


def test_a_slow_beginning_or_a_lucky_trial_is_no_gain():
    assert winner(lambda device, trial: 20 if trial == 0 else 10) == 0
    assert winner(lambda device, trial: 5 if trial == 4 else 10) == 0


def test_one_stall_does_not_undo_a_real_gain():
    assert winner(lambda device, trial: 30 if trial == 10 else 5 if device == 4 else 10) == 4
    trusted = InOrder(3, {1: 5.0})
    assert winner(lambda device, trial: 30 if trial == 1 else 5 if device == 1 else 10, trusted) == 1


@pytest.mark.parametrize(
    ("rounds_trials", "finished", "expected"),
    [
        ([(0, 100, 100)], True, "Kept the starting placement (a), at 100.0 ms. No other was predicted"),
        ([(0, 100, 100), (1,)], True, "Every other failed."),
        ([(0, 100, 100), (1, 120, 120)], True, "(b) took 120.0 ms, which is no faster."),
        ([(0, 100, 100), (1, 98, 98)], True, "98.0 ms, 2.0% faster, but a move must gain 3%."),
        ([(0, 95, 105), (1, 85, 95)], True, "10.0% faster, but the noise between steps could explain 24.2%"),
        (
            [(0, 100, 100), (1, 80, 80), (0, 70, 70)],
            True,
            "It took 100.0 ms at first, and less when timed again",
        ),
        (
            [(0, 100, 100), (1, 80, 80), (0, 100, 100), (1, 99, 99)],
            True,
            "80.0 ms, but 99.0 ms when timed again.",
        ),
        (
            [(0, 100, 100), (1, 80, 80), (0, 100, 100), (1, 81, 81)],
            True,
            "Moved to (b), at 80.0 ms: 20.0% faster",
        ),
        ([(0, 100, 100), (1, 80, 80)], False, "the start's 100.0 ms. Training ended before the round did."),
        ([], False, "Training ended before the first trial did"),
    ],
)
def test_the_tuner_says_why_it_chose(rounds_trials, finished, expected):
    trials = [
        Trial(
            role=("start", "candidate", "recheck")[min(at, 2)],
            plan=plan(device),
            step_ms=steps,
            failure=None if steps else "out of memory",
        )
        for at, (device, *steps) in enumerate(rounds_trials)
    ]
    assert expected in trial_policy.reason(trials, lambda it: it.devices[it.placement[""]], finished=finished)


def test_lasting_drift_begins_a_round_and_one_in_vain_makes_the_next_wait_longer():
    def windows_until_a_round(state, windows):
        watch = rounds.DriftDetector()
        for count, ms in enumerate(windows, start=1):
            if (state := watch.look(state, [ms] * 5)).running:
                return count, state
        return None, state

    state = settle(lambda *_: 10)
    assert windows_until_a_round(state, [10, 11, 11.5, 30, 10, 30, 5, 30, 10])[0] is None
    assert windows_until_a_round(state, [10, 6, 6])[0] == 3
    count, state = windows_until_a_round(state, [15] * 9)
    assert count == 2 and state.round == 2
    assert windows_until_a_round(settle(lambda *_: 15, state=state), [30] * 9)[0] == 4


def test_steps_are_scaled_to_the_usual_batch_and_odd_ones_are_left_out(monkeypatch):
    clock, timer = MadeUpTime(monkeypatch), StepTimer([])
    for ms, batch in [
        (10, TimedBatch(1.0, [4.0], False, False)),
        (50, TimedBatch(2.0, [8.0], True, False)),
        (99, TimedBatch(1.0, None, True, False)),
        (9, TimedBatch(0.25, [1.0], True, True)),
    ]:
        timer.begin()
        clock.pass_ms(ms)
        timer.end(batch)
    assert timer.take() == [(20.0, [4.0]), None, None]


def test_measured_steps_correct_the_simulator_for_placements_not_yet_tried():
    problem = nets.problem(nets.BRANCHY)
    owners = list(problem.genes)
    slowed = problem.graph.times_ms * np.array([1.5, 4.0, 1.5])
    truth = replace(problem, graph=replace(problem.graph, times_ms=slowed))
    seen = [dict.fromkeys(owners, device) for device in (1, 2)]
    corrected = with_measured_times(problem, [(one, truth.simulate(one).makespan_ms) for one in seen])
    for placement in seen:
        assert corrected.step_ms(placement) == pytest.approx(truth.simulate(placement).makespan_ms, rel=0.05)
    unseen = dict.fromkeys(owners, 1) | {owners[-1]: 2}
    assert corrected.step_ms(unseen) == pytest.approx(truth.simulate(unseen).makespan_ms, rel=0.25)


def test_candidates_are_varied_and_avoid_what_ran_out_of_memory():
    problem, candidates = nets.problem(nets.BRANCHY), TrialCandidates()
    tried = [dict.fromkeys(problem.genes, device) for device in (0, 1)]
    limited = with_proven_room(problem, tried[:1], tried[1:])
    too_much = problem.simulate(tried[1]).peak_bytes[1]
    for _ in range(4):
        placement = limited.placement_of(candidates.best_untried(limited, tried))
        assert placement not in tried and problem.simulate(placement).peak_bytes[1] < 0.51 * too_much
        tried.append(placement)
    assert len({len(set(placement.values())) for placement in tried[2:]}) > 1


def test_the_first_state_format_opens_and_a_damaged_one_is_passed_over():
    tuner = PlacementTuner()
    tuner.load_state_dict({"tuning": SAMPLE.read_text()})
    assert tuner.plan.placement == {"": 0} and '"role":"candidate"' in tuner.state_dict()["tuning"]
    with pytest.warns(PerfkitWarning, match=r"plans again.*newer than this perfkit"):
        tuner.load_state_dict({"tuning": SAMPLE.read_text().replace('"version": 1', '"version": 2', 1)})
    assert tuner.plan is None


class TakesIterator(Task):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


def test_what_cannot_be_tuned_is_said():
    for options in ({"trials": 0}, {"trials": "8"}, {"steps_per_trial": True}, {"steps_per_trial": 1.5}):
        with pytest.raises(PerfkitError, match=f"{next(iter(options))}=.* is not a count"):
            PlacementTuner(**options)
    with pytest.raises(PerfkitError, match=r"under SingleDeviceStrategy.*PipelineStrategy"):
        fit(make(), callbacks=[PlacementTuner()])
    with pytest.raises(PerfkitError, match="dataloader_iter"):
        fit(make(task=TakesIterator), PlacementStrategy(), callbacks=[PlacementTuner()])
    with pytest.warns(PerfkitWarning, match="nothing to tune: cpu is the only device"):
        assert (
            fit(
                make(), PlacementStrategy({"": "cpu"}, devices=["cpu"]), callbacks=[PlacementTuner()]
            ).global_step
            == 4
        )
