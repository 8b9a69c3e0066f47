import csv
import io
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import perfkit
from perfkit.bench.ratios import paired_ratio
from perfkit.bench.report import BenchmarkReport
from perfkit.formats.bench_config import SweepConfig
from tests.bench.support import HERE, NASTY, report_of

SAMPLES = Path(__file__).parents[1] / "samples"


def noisy_rounds(random, ratio, count):
    """A machine that wanders, jitters by 2% and stalls in one run of twenty."""
    pace = np.exp(random.normal(0, 0.1, count).cumsum())
    times = (
        pace * np.exp(random.normal(0, 0.02, (2, count))) * np.where(random.random((2, count)) < 0.05, 3, 1)
    )
    return times[0] * ratio, times[1]


@pytest.mark.parametrize("count", [3, 5, 10, 20, 100])
def test_an_interval_holds_the_true_ratio(count):
    random = np.random.default_rng(0)
    ratios = [paired_ratio(*noisy_rounds(random, 1.0, count)) for _ in range(500)]
    assert np.mean([ratio.differs for ratio in ratios]) <= 0.02


def test_a_small_real_difference_is_found():
    random = np.random.default_rng(0)
    ratios = [paired_ratio(*noisy_rounds(random, 1.05, 20)) for _ in range(200)]
    assert np.mean([ratio.differs for ratio in ratios]) > 0.95
    assert np.median([ratio.value for ratio in ratios]) == pytest.approx(1.05, abs=0.003)


def test_too_few_runs_give_no_interval_and_no_verdict():
    ratio = paired_ratio([4, 4], [2, 2])
    assert ratio == (2, None, None) and not ratio.differs and paired_ratio([], []) is None


@pytest.fixture
def report(clock):
    layers = {NASTY: {"layer": f"{HERE}:Costly", "input_shape": [1]}}
    named = {"twice": f"{HERE}:doubled", "@[red]x": f"{HERE}:broken"}
    return report_of(layers=layers, variants=named, batch_sizes=[2, 4])


def test_the_terminal_pivots_and_shows_names_as_text(report, capsys):
    report.print()
    output = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "layer batch control twice @[red]x" in lines and "\x1b" not in output
    assert "=SUM(A1) <script>'\"[bold]$x$\\x1b[2J 4 7.000 ms 2.00× failed" in lines


def test_the_csv_and_the_dataframe_have_a_row_for_each_case(report):
    rows, frame = list(csv.DictReader(io.StringIO(report.to_csv()))), report.to_dataframe()
    assert list(rows[0]) == list(frame.columns) and len(rows) == len(frame) == 6
    assert (rows[2]["layer"], rows[2]["variant"], rows[2]["status"]) == (f"'{NASTY}", "'@[red]x", "failed")
    assert float(rows[1]["time_ratio_low"]) == pytest.approx(2) and rows[2]["time_ratio"] == ""
    pivot = frame.pivot(index=["layer", "batch_size"], columns="variant", values="time_ratio")
    assert pivot.loc[NASTY, 4].to_dict() == pytest.approx(
        {"control": 1, "twice": 2, "@[red]x": np.nan}, nan_ok=True
    )
    twice = frame.iloc[1]
    assert (twice.forward_min_ms, twice.backward_mean_ms, twice.memory_ratio_high) == pytest.approx(
        (4, 10, 1)
    )


def test_the_picture_names_every_case_as_text(report):
    picture = ElementTree.fromstring(report.to_svg())
    texts = {"".join(item.itertext()) for item in picture.iter() if item.tag.endswith("}text")}
    assert {"twice", "@[red]x: failed", "2×"} <= texts and any("[bold]$x$" in text for text in texts)
    assert not any(item.tag.endswith("script") for item in picture.iter())


def test_the_first_formats_open():
    assert perfkit.BenchmarkResult.load(SAMPLES / "benchmark-v1.json").wall.median_ms == pytest.approx(7)
    assert SweepConfig.load(SAMPLES / "bench-config-v1.json").variants["fast"] == ["bf16", "compiled"]
    frame = BenchmarkReport.load(SAMPLES / "bench-results-v1.json").to_dataframe()
    assert list(frame.status) == ["ok", "ok", "out of memory"] and frame.time_ratio[1] == pytest.approx(2)
