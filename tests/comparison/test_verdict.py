"""What a comparison concludes, from runs with known figures."""

import math

import numpy as np
import pytest

from perfkit.comparison.comparison import Comparison
from perfkit.comparison.learning import learning_of
from perfkit.report.runs import RunRecord
from tests.report.support import summary, sweep_records


def run(name, ms=100, mib=400, losses=(1.0,), *, peaks=(), **params):
    metrics = summary(ms, mib) | {f"summary/{device}/peak_mib": it for device, it in dict(peaks).items()}
    metrics |= {"train_loss": losses[-1]} if len(losses) else {}
    return RunRecord(name, name, "FINISHED", params, metrics, {"train_loss": list(enumerate(losses))})


def verdict(*runs):
    return dict(line.split(": ", 1) for line in repr(Comparison(runs)).splitlines()[1:4])


def test_a_run_that_learned_less_wins_nothing():
    found = verdict(run("plain"), run("lean", 130, 200), run("piped", 60, 100, [3.2]))
    assert found == {
        "Fastest": "plain, at 100.0 ms a step. piped is faster, but its loss is worse.",
        "Smallest": "lean, at 200.0 MiB (0.50× the baseline's), for 1.30× the time. "
        "piped is smaller, but its loss is worse.",
        "Learning": "The final loss is higher than the baseline's in piped (3.20×); "
        "identical to the baseline's in lean.",
    }


def test_a_lead_within_noise_and_a_missing_loss_are_said():
    found = verdict(run("a", losses=()), run("b", 99.5, losses=()))
    assert found["Fastest"].endswith("Within noise of it: a.") and found["Learning"].startswith("Unknown")


@pytest.mark.parametrize(
    ("peaks", "ranks"), [({"rank0": 300, "rank1": 250}, "2"), ({"cuda:0": 300, "cuda:1": 250, "cpu": 9}, "1")]
)
def test_a_runs_memory_is_that_of_all_its_devices(peaks, ranks):
    runs = run("one"), run("two", 150, 300, peaks=peaks, world_size=ranks)
    assert verdict(*runs)["Smallest"] == (
        "one, at 400.0 MiB. On its fullest device: two, at 300.0 MiB (0.75× the baseline's)."
    )
    row = Comparison(runs).to_dataframe().iloc[1]
    assert (row.total_peak_mib, row.peak_mib, row.on_frontier) == (550, 300, "no")
    assert run("two", world_size="2").total_peak is None


@pytest.mark.parametrize(
    ("theirs", "ours", "outcome"),
    [
        ([2, 1], [2, 1], "identical"),
        ([2, 1], [2, 1.01], "same"),
        ([2, 1], [2, 1.1], "higher"),
        ([2, 1], [2, 0.5], "lower"),
        ([2, -1], [2, -0.5], "higher"),
        ([2, 0], [2, 0.5], "higher"),
        ([2, 1], [2, math.nan], "diverged"),
        ([2, math.inf], [2, 1], "unknown"),
        ([2, 1], [], "unknown"),
    ],
)
def test_the_final_loss_is_judged(theirs, ours, outcome):
    assert learning_of(run("b", losses=ours), run("a", losses=theirs), "train_loss").outcome == outcome


def test_a_noisy_loss_seldom_counts_as_worse_and_a_real_gap_always_does():
    draws = np.random.default_rng(0)

    def worse(factor):
        a, b = (run("x", losses=it * draws.normal(1, 0.1, 20)) for it in (1, factor))
        return learning_of(b, a, "train_loss").is_worse

    assert sum(worse(1) for _ in range(100)) <= 3 and all(worse(1.5) for _ in range(100))


def test_the_page_opens_with_the_verdict_which_stays_short_for_a_sweep():
    runs = sweep_records(30)
    page = Comparison(runs).to_html(["Gate passed."]).partition("</h1>")[2]
    assert page.lstrip().startswith('<div class="verdict"><p><b>Fastest:') and "Gate passed." in page
    assert all(len(answer) < 200 for answer in verdict(*runs).values())
