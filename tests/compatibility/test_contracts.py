"""torch's private names live in `perfkit._torch`, and each has a check. CI runs this on torch 2.11 too."""

import ast
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch

import perfkit
from perfkit._torch import contracts, features, release

PACKAGE = Path(perfkit.__file__).parent
MODULES = [module.name for module in pkgutil.iter_modules(contracts.__path__) if module.name != "__main__"]
CHECKS = [(name, check) for name in MODULES for check in contracts.checks_of(name)]


@pytest.mark.parametrize(("module", "check"), CHECKS, ids=[f"{m}.{c.__name__}" for m, c in CHECKS])
def test_contract(module, check):
    users = [feature for feature, needs in features.FEATURES.items() if module in needs.contracts]
    assert users
    if all(map(features.why_too_old, users)):
        pytest.skip(features.why_too_old(users[0]))
    check()


def test_each_name_has_a_check():
    assert {path.stem for path in (PACKAGE / "_torch").glob("*.py")} == {
        *MODULES,
        "__init__",
        "features",
        "release",
    }
    for module in MODULES:
        names = set()
        for node in ast.parse((PACKAGE / "_torch" / f"{module}.py").read_text()).body:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names |= {part.id for it in targets if it for part in ast.walk(it) if isinstance(part, ast.Name)}
            names.add(getattr(node, "name", "_"))
        used = re.findall(rf"\b{module}\.(\w+)", (PACKAGE / "_torch/contracts" / f"{module}.py").read_text())
        assert not {name for name in names if name[0] != "_"} - {*used, "Function"}, module


def test_no_other_module_names_a_private_part_of_torch_or_asks_its_version():
    leaf = torch.ones(1, requires_grad=True)
    owners = leaf, leaf.untyped_storage(), leaf.sin().grad_fn, torch.nn.Module(), torch.ops.aten.sin.default
    owners += torch.optim.SGD([leaf]), torch.distributed.ProcessGroup
    private = {name for owner in owners for name in dir(owner) if re.match(r"_[a-zA-Z]", name)}
    found = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - set((PACKAGE / "_torch").rglob("*.py"))):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom | ast.Compare):
                continue
            text = ast.unparse(node)
            if (
                re.match(r"(import |from )?(torch|dist|nn|F)\b[\w. ,]*[. ]_[a-zA-Z]", text)
                or (getattr(node, "attr", "") in private and not re.fullmatch(r"(self|cls)\.\w+", text))
                or re.search(r"_torch\.release|torch\.__version__ [<>]", text)
            ):
                found.append(f"{path.relative_to(PACKAGE)}:{node.lineno} {text}")
    assert not found


MAKERS = {
    "ActivationCheckpointing": perfkit.ActivationCheckpointing,
    "LayerParallelStrategy": perfkit.LayerParallelStrategy,
    "PipelineStrategy": perfkit.PipelineStrategy,
    "PlacementStrategy": perfkit.PlacementStrategy,
    "PlacementTuner": perfkit.PlacementTuner,
    "StepProfiler": perfkit.StepProfiler,
    "benchmark": lambda: perfkit.benchmark(torch.nn.Linear(1, 1), torch.ones(1, 1), runs=2, repeats=1),
}


@pytest.mark.parametrize("feature", MAKERS)
def test_an_old_torch_refuses_by_name_with_the_release_that_is_needed(feature, monkeypatch):
    monkeypatch.setattr(release, "RELEASE", (2, 10))
    if feature in ("PipelineStrategy", "LayerParallelStrategy"):
        with pytest.raises(perfkit.PerfkitError, match=rf"{feature} needs torch 2\.11 or later"):
            MAKERS[feature]()
    else:
        assert MAKERS[feature]() is not None
    monkeypatch.setattr(release, "RELEASE", (2, 8))
    with pytest.raises(perfkit.PerfkitError, match=f"{feature} needs torch"):
        MAKERS[feature]()


def test_a_missing_name_breaks_its_caller_and_no_import():
    missing = release.private("torch._C:_gone")
    assert not isinstance(1, missing)
    with pytest.raises(perfkit.PerfkitError, match=r"has no torch\._C:_gone"):
        missing()


@pytest.fixture
def untested_torch(monkeypatch, tmp_path):
    """Gives a function that changes torch in the process that runs the checks."""
    monkeypatch.setattr(features, "NEWEST_TESTED", (2, 0))
    monkeypatch.setattr(features, "_passed", set())
    monkeypatch.setattr(features, "FEATURES", {"A": features.Needs((2, 9), ("tensors",))})
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    return lambda code: (tmp_path / "sitecustomize.py").write_text(code)


@pytest.mark.slow
def test_an_untested_torch_is_refused_if_a_check_fails_and_is_checked_once_if_none_does(untested_torch):
    untested_torch("import torch; torch._C._storage_Use_Count = lambda _: 1")
    with pytest.raises(perfkit.PerfkitError, match=r"A cannot run on torch .*check_a_storage_counts.*2\.0"):
        features.require("A")
    untested_torch("")
    features.require("A")
    untested_torch("import os; os._exit(9)")
    features._passed.clear()  # as in a new process
    features.require("A")


def test_a_crash_of_the_checks_is_a_refusal(untested_torch):
    untested_torch("import os; os._exit(9)")
    with pytest.raises(perfkit.PerfkitError, match="A cannot run on torch"):
        features.require("A")
