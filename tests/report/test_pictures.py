"""Pictures of a 500-module model, at the size at which MLflow's compare page shows them."""

import base64
import re
from typing import get_args

import pytest

from perfkit.comparison.comparison import Comparison
from perfkit.formats.memory_plan import Saving, Technique
from perfkit.formats.sizes import format_size
from perfkit.memory.budget_picture import budget_picture
from perfkit.memory.picture import checkpoint_picture
from perfkit.profiler.report.sheets import plan_sheet, summary_sheet
from perfkit.report.placement_picture import placement_svg
from perfkit.report.runs import RunRecord
from tests.report.support import NASTY, checkpoint_plan, memory_plan, placement_plan, summary
from tests.support.pictures import texts_of

NAME = NASTY + "模型"


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_plan_names_what_it_recomputes():
    recompute = {f"blocks.{index}.act:gelu#0": "once" for index in range(250)}
    recompute |= {f"{NAME}{index}:relu#0": "once" for index in range(250)}
    text = texts_of(checkpoint_picture(checkpoint_plan(model=NAME, recompute=recompute)))
    assert "250 × gelu in blocks.*.act" in text and "245 others" in text and "[bold]$x$" in text


@pytest.mark.filterwarnings("error")
def test_a_memory_plan_shows_its_parts_savings_curve_limit_and_grade():
    text = texts_of(budget_picture(plan := memory_plan(model=NAME)))
    assert f"logits {format_size(plan.plain_parts['logits'])}" in text and "Results: rounding" in text
    assert len(plan.savings) > 1 and f"limit: {format_size(plan.limit_bytes)}\n" in text
    for saving in plan.savings[:2]:
        assert f"{saving.technique}\n−{format_size(saving.saved_bytes)}, +{saving.added_ms:.1f} ms" in text
    assert all(words in text for words in ("this plan: +", "limits: bit-identical", "limits: rounding"))


@pytest.mark.filterwarnings("error")
def test_a_memory_plan_is_drawn_with_every_technique_or_none():
    savings = [Saving(technique=name, saved_bytes=-1024, added_ms=0) for name in get_args(Technique)]
    text = texts_of(budget_picture(memory_plan(savings=savings, limit_bytes=None)))
    assert all(f"{each.technique}\n+1.0 KiB" in text for each in savings) and "limit:" not in text
    idle = memory_plan(savings=[], curve=[], plain_parts={}, plain_step_ms=0, limit_bytes=2**36)
    assert "limit: 64.00 GiB, off the scale" in texts_of(budget_picture(idle))


@pytest.mark.filterwarnings("error")
def test_a_placement_in_hundreds_of_pieces_names_its_longest():
    placement = {f"{NAME}.{index}": int(index % 2 or index >= 400) for index in range(500)}
    text = texts_of(placement_svg(placement_plan(0).model_copy(update={"placement": placement})))
    assert "cuda:1 (300 of 500)" in text and "longest of 400 stretches" in text and "99 more" in text


def test_the_frontier_of_200_runs_names_only_the_baseline_and_the_best():
    costs = [(150, 500), (100, 600), (180, 200)] + [(190 + index / 10, 650) for index in range(197)]
    runs = [RunRecord(str(at), f"run-{at}", "FINISHED", {}, summary(*cost)) for at, cost in enumerate(costs)]
    (image,) = re.findall(r"base64,([^\"]+)", Comparison(runs).to_html())
    assert re.findall(r"run-\d+", texts_of(base64.b64decode(image).decode())) == ["run-0", "run-1", "run-2"]


def test_every_run_has_sheets_that_name_it():
    plans = {"plans/checkpoint.svg": checkpoint_picture(checkpoint_plan()), "search/scores.svg": "<svg/>"}
    sheet = plan_sheet("half", plans)
    (image,) = re.findall(r"base64,([^\"]+)", sheet)
    assert base64.b64decode(image).decode() == plans["plans/checkpoint.svg"] and texts_of(sheet) == "half"
    assert "No plan" in plan_sheet("plain", {})
    text = texts_of(summary_sheet(NAME, summary(125, 200), plans))
    assert text.startswith("=SUM(A1) <script>") and "ms a step\n125.0" in text and "peak MiB\n200.0" in text
