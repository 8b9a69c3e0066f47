"""What a comparison says of memory plans, and the order of its parameters."""

import perfkit
from perfkit.comparison.differences import (
    parameter_cells,
    parameter_differences,
    plan_differences,
    varying_parameters,
)
from perfkit.formats.memory_plan import Mix
from perfkit.report.runs import RunRecord
from tests.report.support import SAMPLES, memory_plan, summary


def run(plan=None, **params):
    return RunRecord("id", "run", "FINISHED", params, summary(100), plans={"memory": plan} if plan else {})


def test_the_first_memory_plan_format_opens_and_is_set_against_a_run_without_one():
    plan = perfkit.load_plan(SAMPLES / "memory-plan-v1.json")
    (line,) = plan_differences(run(plan), run())
    assert line.startswith("memory plan: none → ") and "tiled_loss, recompute, for 3." in line
    assert line.endswith(f"({plan.share:.2f} of plain); rounding") and not plan_differences(
        run(plan), run(plan)
    )


def test_two_memory_plans_differ_in_techniques_settings_recompute_and_grade():
    old = memory_plan()
    kept = old.checkpointing.model_copy(update={"recompute": {}})
    loss = old.mix.tiled_loss.model_copy(update={"includes_projection": False, "rounds": False})
    mix = old.mix.model_copy(update={"tiled_loss": loss, "step_in_backward": True})
    new = memory_plan(mix=mix, checkpointing=kept, peak_bytes=12 * 2**20)
    first, *lines = (line.removeprefix("memory plan: ") for line in plan_differences(run(new), run(old)))
    assert "→ 12.0 MiB (0.53 of plain)" in first and lines[-2].startswith("no longer recomputes")
    assert lines[:2] == ["also uses step_in_backward", "no longer uses recompute"]
    assert "tiled_loss.includes_projection: True → False" in lines
    assert lines[-1] == "results: rounding → bit-identical"
    halves, quarters = (run(memory_plan(mix=Mix(microbatch_rows=rows))) for rows in (16, 8))
    assert plan_differences(quarters, halves)[1:] == ["memory plan: microbatch_rows: 16 → 8"]


def test_the_seed_comes_after_the_other_parameters():
    runs = [run(lr=str(at), seed=str(at), width=str(at)) for at in range(2)]
    assert varying_parameters(runs) == ["lr", "width", "seed"]
    assert parameter_differences(*runs)[-1] == "seed: 1 → 0"


def test_a_limit_reads_as_a_size_unless_that_hides_a_difference():
    runs = [run(max_memory=limit) for limit in (str(2**30), "min", str(2**30 + 1))]
    assert parameter_cells([run(), *runs[:2]], "max_memory") == ["-", "1.00 GiB", "min"]
    assert parameter_differences(runs[1], runs[0]) == ["max_memory: 1.00 GiB → min"]
    assert parameter_differences(runs[2], runs[0]) == ["max_memory: 1073741824 → 1073741825"]
