"""The package as a user meets it: its names, its wheel, its examples and its stored files."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import perfkit
import perfkit.lightning
from perfkit.formats.graph import StepGraph
from perfkit.formats.sizes import parse_share, parse_size
from perfkit.recompute.planning.planner import Planner
from tests.support.forked import forked_python
from tests.support.tracking import ready_store

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def test_both_namespaces_have_every_public_name():
    assert perfkit.__all__ == perfkit.lightning.__all__
    different = [
        name for name in perfkit.__all__ if getattr(perfkit, name) is not getattr(perfkit.lightning, name)
    ]
    assert different == ["LayerParallelStrategy", "PipelineStrategy", "PlacementStrategy"]
    with pytest.raises(AttributeError, match="Planner"):
        perfkit.Planner  # noqa: B018


def test_help_answers_without_torch():
    result = python("-X", "importtime", "-m", "perfkit", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "demo" in result.stdout and "typer" in imported and not imported & {"torch", "mlflow", "numba"}


def test_ci_runs_the_readmes_test_command():
    (command,) = (
        line for line in (ROOT / "README.md").read_text("utf-8").splitlines() if line.endswith("/pytest")
    )
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(example, warm_start):
    warm_start("all")
    ready_store()
    assert forked_python(example).stdout.strip()


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package():
    python("-m", "build", "--wheel", "--outdir", ".", ROOT)
    packed = set(zipfile.ZipFile(next(Path().glob("*.whl"))).namelist())
    files = (
        path for path in (ROOT / "perfkit").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    assert {path.relative_to(ROOT).as_posix() for path in files} <= packed


def test_the_first_plan_and_graph_formats_open():
    plan, graph = (
        perfkit.load_plan(SAMPLES / "checkpoint-plan-v1.json"),
        StepGraph.load(SAMPLES / "step-graph-v1.json"),
    )
    assert plan.recompute and "Checkpoint plan for Task" in str(plan)
    assert Planner(graph).following(plan.recompute).activation_bytes == plan.activation_bytes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_another_editor_reads_the_same(encoding):
    sample = SAMPLES / "checkpoint-plan-v1.json"
    text = sample.read_text().replace('"once"', '" Once"').replace('"version": 1', '"version": "1"')
    Path("plan.json").write_text(text, encoding, newline="\r\n")
    assert perfkit.load_plan("plan.json") == perfkit.load_plan(sample)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "newer than this perfkit"),
        ('"recompute":', '"recomputed":', "recompute"),
        ("#0", "", "MODULE:OP#OCCURRENCE"),
        ('"notes": []', '"notes": ' + "[" * 100 + "]" * 100, "nested deeper"),
        ("{", "", "not valid JSON"),
        ('"compiler_budget": null', '"compiler_budget": NaN', "compiler_budget"),
        ('"version": 1', '"version": 1, "model": "Other"', "given twice"),
    ],
)
def test_a_damaged_plan_is_refused_by_name(old, new, message):
    Path("plan.json").write_text((SAMPLES / "checkpoint-plan-v1.json").read_text().replace(old, new))
    with pytest.raises(perfkit.PerfkitError, match=rf"plan\.json.*{message}"):
        perfkit.load_plan("plan.json")


def test_sizes_and_shares_as_people_type_them():
    sizes = [parse_size(text, "size") for text in ("6GiB", " 6 gb", "1.5 MiB", 4096)]
    assert sizes == [6 * 2**30, 6 * 10**9, 3 * 2**19, 4096]
    assert [parse_share(text, "share") for text in ("40%", " 40 %", "0.4", ".4", 0.4)] == [0.4] * 5
