"""Intervals, differences, the terminal and a run's page, without a store."""

import math
import subprocess

import numpy as np
import pytest

from perfkit.comparison.comparison import Comparison
from perfkit.comparison.differences import parameter_differences, plan_differences
from perfkit.errors import PerfkitWarning
from perfkit.formats.parallel_plan import ParallelPlan, PlannedLayer, Split
from perfkit.profiler.report.run_page import run_page
from perfkit.report.runs import Estimate, RunRecord, frontier, ratio
from perfkit.report.statistics import last_value_interval, median_interval
from perfkit.report.tables import Table, print_tables
from tests.report.support import NASTY, checkpoint_plan, summary
from tests.support.tracking import python


def record(name="run", metrics=(), params=(), **plans):
    return RunRecord(name * 8, name, "FINISHED", dict(params), dict(metrics), plans=plans)


def test_a_ratios_interval_holds_the_true_ratio():
    random = np.random.default_rng(0)

    def measured(ms):
        steps = ms * random.lognormal(0, 0.2, 200)
        return Estimate(float(np.median(steps)), median_interval(steps))

    intervals = [ratio(measured(120), measured(100)).interval for _ in range(200)]
    assert 0.9 <= np.mean([low <= 1.2 <= high for low, high in intervals]) < 1


@pytest.mark.parametrize("count", [3, 5, 10, 25, 200])
@pytest.mark.parametrize("noise", ["independent", "hiccups", "drifting"])
def test_a_medians_interval_covers_the_true_median(count, noise):
    random, trials = np.random.default_rng(0), 400
    errors = random.normal(0, 0.1, (trials + 1000, count))
    if noise == "hiccups":
        errors += 2 * (random.random(errors.shape) < 0.05)
    elif noise == "drifting":
        errors += np.repeat(random.normal(0, 0.1, errors.shape), max(1, count // 20), axis=1)[:, :count]
    steps = 100 * np.exp(errors)
    truth = np.median(steps)
    covered = np.mean([low <= truth <= high for low, high in map(median_interval, steps[:trials])])
    assert 0.91 <= covered <= 0.995


@pytest.mark.parametrize(("count", "hiccups"), [(5, 1), (8, 2), (10, 3), (20, 3), (100, 20)])
def test_a_few_slow_steps_in_the_baseline_do_not_hide_a_regression(count, hiccups):
    random = np.random.default_rng(0)
    for _ in range(50):
        baseline, slower = (ms * random.lognormal(0, 0.02, count) for ms in (40, 60))
        baseline[1 : 1 + hiccups] += 300
        found = ratio(*(Estimate(np.median(steps), median_interval(steps)) for steps in (slower, baseline)))
        assert found.interval[0] > 1.05


def test_a_last_values_interval_follows_the_noise_and_not_the_trend():
    random, trend = np.random.default_rng(0), np.linspace(5, 1, 20)
    assert last_value_interval(trend, 1) == pytest.approx((1, 1))
    intervals = [last_value_interval(noisy, noisy[-1]) for noisy in trend + random.normal(0, 0.1, (200, 20))]
    assert 0.9 <= np.mean([low <= 1 <= high for low, high in intervals]) < 1


@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (-1, -2), (-1, 2), (math.nan, 1), (1, math.inf)])
def test_no_ratio_where_it_would_mislead(ours, theirs):
    assert ratio(Estimate(ours), Estimate(theirs)) is None


def test_the_frontier_keeps_ties_and_leaves_out_the_unmeasured():
    assert frontier([(1, 9), (1, 9), (2, 9), (5, 1), (5, 2), None]) == [True, True, False, True, False, None]


def test_more_ranks_count_as_a_larger_batch(capsys):
    one = record("one", summary(100, batch=32), {"batch_size": "32", "world_size": "1"})
    two = record("two", summary(120, batch=64), {"batch_size": "32", "world_size": "2"})
    Comparison([one, two]).print()
    assert "two takes 0.60× the time a sample" in capsys.readouterr().out


def test_long_parameters_are_shown_where_they_differ():
    old, new = (record(params={"config": "x" * 500 + f"lr={rate}"}) for rate in (1, 2))
    assert parameter_differences(new, old) == [f"config: …{'x' * 12}lr=1 → …{'x' * 12}lr=2"]


def test_checkpoint_and_parallel_plans_differ_by_their_choices_and_not_their_predictions():
    def run(recompute, by, ms):
        layers = [PlannedLayer(module="fc", op="linear", split=Split(by=by, devices=2), compute_ms=ms)]
        return record(
            checkpoint=checkpoint_plan(recompute=dict.fromkeys(recompute, "once"), recompute_ms=ms),
            parallel=ParallelPlan(model="Net", devices=2, layers=layers, predicted_ms=ms),
        )

    old = run(["a:relu#0", "b:gelu#0"], "sample", 1)
    assert plan_differences(run(["a:relu#0", "b:gelu#0"], "sample", 2), old) == []
    assert plan_differences(run(["a:relu#0", "c:mm#0", "d:mm#0"], "filter", 1), old)[1:] == [
        "checkpoint plan: also recomputes 2 values (2 mm)",
        "checkpoint plan: no longer recomputes 1 value (1 gelu)",
        "parallel plan: differs in 1 of 1 layers (fc: sample over 0-1 → filter over 0-1)",
    ]


def test_a_narrow_terminal_breaks_no_figure(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
    figures = [f"{index}23.45 1.00×" for index in range(8)]
    print_tables([Table("title", ["run", *"abcdefgh"], [["[bold]name" * 5, *figures]])])
    output = capsys.readouterr().out
    assert all(figure in output for figure in figures) and "[bold]name" in output


def test_a_runs_page_shows_its_figures_and_keeps_names_as_text():
    page = run_page(
        NASTY + "\ud800",
        summary(125, 200) | {NASTY: 0.25},
        params={NASTY: NASTY, "model": NASTY},
        findings=[NASTY],
        pictures={"plans/checkpoint.svg": f"<svg>{NASTY}</svg>", "huge.svg": " " * 10**7},
        tables=[Table(NASTY, [NASTY], [[f"{NASTY} {index}"] for index in range(500)])],
        steps=[(step, 125.0) for step in range(100_000)],
    )
    assert all(text in page for text in ("125.0", "123.8–126.2", "200.0", "475 more rows", "batch 99999"))
    assert "<script" not in page and "\x1b" not in page and len(page.encode()) < 200_000
    assert page.count("data:image/svg+xml") == 1 and "huge.svg is too large" in page


def test_a_runs_page_never_raises():
    assert "<h1>empty" in run_page(
        "empty", {"summary/step_ms": 0, "summary/data_ms": math.nan}, steps=[(0, 0)] * 2
    )
    with pytest.warns(PerfkitWarning, match="could not build report.html"):
        assert run_page("broken", {"summary/step_ms": "text"}) is None


@pytest.mark.slow
def test_a_runs_page_loads_nothing_heavy():
    code = """
import sys
from perfkit.profiler.report.run_page import run_page
assert run_page("run", {"summary/step_ms": 1.0})
print(sorted({"matplotlib", "mlflow", "scipy", "torch"} & set(sys.modules)))
"""
    assert python("-c", code, stdout=subprocess.PIPE).communicate()[0] == "[]\n"
