"""The rules of the package's design that import-linter does not check. They read the source, and run none."""

import ast
import functools
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# The methods of Lightning's step, by what the code calls their owner.
STEP_OWNERS = {"trainer", "strategy", "precision_plugin", "precision", "fit_loop", "epoch_loop", "val_loop"}
STEP_OWNERS |= {"loop", "automatic_optimization", "manual_optimization", "_results"}
STEP_METHODS = {
    *("advance", "on_advance_end", "on_run_end", "batch_to_device", "training_step", "validation_step"),
    *("backward", "optimizer_step", "zero_grad", "clip_grad_by_norm", "clip_grad_by_value"),
    *("save_checkpoint", "_after_closure", "_run_stage", "_evaluation_step", "_predict_step"),
    *("_on_before_fetch", "_on_after_fetch", "_start_profiler", "_stop_profiler"),
}

# Names that belong to Lightning's objects. Every private member of one is Lightning's own.
LIGHTNING_OBJECTS = {"trainer", "pl_module", "lightning_module", "precision_plugin", "launcher", "callback"}
LIGHTNING_OBJECTS |= {"fit_loop", "epoch_loop", "val_loop", "validate_loop", "test_loop", "predict_loop"}
LIGHTNING_OBJECTS |= {"fetcher", "strategy"}
LIGHTNING_PACKAGES = {"pytorch_lightning", "lightning", "lightning_fabric"}
BY_NAME = {"getattr", "setattr", "hasattr", "wrap"}  # They take an object, and then its member's name.


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def sources():
    """Returns the nodes of each of perfkit's modules."""
    paths = sorted((ROOT / "perfkit").rglob("*.py"))
    return {module_name(path): list(ast.walk(ast.parse(path.read_bytes()))) for path in paths}


def parsed(**modules):
    return {f"perfkit.{name}": list(ast.walk(ast.parse(text))) for name, text in modules.items()}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def last_name(node):
    """Returns `c` for `a.b.c`, for `a.b._c` and for `c`."""
    return getattr(node, "attr", getattr(node, "id", "")).removeprefix("_")


def imports(nodes):
    """Yields the line, the local name and the dotted path of every import, wherever it stands."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "These checks read only absolute imports."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield node.lineno, alias.asname or alias.name.partition(".")[0], prefix + alias.name


def members_named_by_calls(nodes, functions):
    """Yields the line, the object and the member's name, if it is a literal, of calls such as `getattr`."""
    for node in nodes:
        if isinstance(node, ast.Call) and last_name(node.func) in functions and len(node.args) > 1:
            yield node.lineno, node.args[0], str(getattr(node.args[1], "value", ""))


def public_classes(modules):
    for module, nodes in modules.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield module, node


def import_cycles(modules):
    graph = defaultdict(set)
    for module, nodes in modules.items():
        for *_, path in imports(nodes):
            if (target := path if path in modules else path.rpartition(".")[0]) in modules:
                graph[module].add(target)
    found = []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return found
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            found.append(" imports ".join(cycle))
            graph[cycle[0]].remove(cycle[1])


def classes_without_docstring(modules):
    return [
        f"{module}.{node.name}" for module, node in public_classes(modules) if not ast.get_docstring(node)
    ]


def class_names_used_twice(modules):
    homes = defaultdict(list)
    for module, node in public_classes(modules):
        homes[node.name].append(module)
    return [f"{name} in {' and '.join(found)}" for name, found in homes.items() if len(found) > 1]


def patches_of_the_step_outside_step_hooks(modules):
    return [
        f"{module}:{line} wraps {ast.unparse(owner)}.{name}"
        for module, nodes in modules.items()
        if module != "perfkit.trainer.step_hooks"
        for line, owner, name in members_named_by_calls(nodes, {"wrap"})
        if last_name(owner) in STEP_OWNERS or name in STEP_METHODS
    ]


def patches_of_perfkit(modules):
    found = []
    for module, nodes in modules.items():
        own = {"self", *(name for _, name, path in imports(nodes) if path.partition(".")[0] == "perfkit")}
        own |= {node.name for node in nodes if isinstance(node, ast.ClassDef)}
        for line, owner, name in members_named_by_calls(nodes, {"wrap"}):
            path = ast.unparse(owner)
            if path in own or path.partition(".")[0] in own - {"self"}:
                found.append(f"{module}:{line} wraps {path}.{name}")
    return found


def private_lightning_names_outside_trainer_and_strategies(modules):
    found = []
    for module, nodes in modules.items():
        if module.startswith("perfkit.trainer.") or module.endswith(".strategy"):
            continue
        for line, _, path in imports(nodes):
            package, *names = path.split(".")
            if package in LIGHTNING_PACKAGES and any(map(is_private, names)):
                found.append(f"{module}:{line} imports {path}")
        members = [(node.lineno, node.value, node.attr) for node in nodes if isinstance(node, ast.Attribute)]
        for line, owner, name in (*members, *members_named_by_calls(nodes, BY_NAME)):
            if is_private(name) and last_name(owner) in LIGHTNING_OBJECTS:
                found.append(f"{module}:{line} uses {ast.unparse(owner)}.{name}")
    return found


# Each rule, with modules that break it.
BREACHES = [
    (
        import_cycles,
        {"a": "if TYPE_CHECKING: from perfkit.b import B", "b": "def f(): from perfkit import a"},
    ),
    (classes_without_docstring, {"a": "class A: ..."}),
    (class_names_used_twice, {"a": "class A: ...", "b": "class A: ..."}),
    (patches_of_the_step_outside_step_hooks, {"a": "patches.wrap(self._trainer.fit_loop, name, f)"}),
    (patches_of_the_step_outside_step_hooks, {"a": "patches.wrap(anything, 'training_step', f)"}),
    (patches_of_perfkit, {"a": "from perfkit import b\npatches.wrap(b, 'g', f)"}),
    (private_lightning_names_outside_trainer_and_strategies, {"a": "self._trainer.fit_loop._results"}),
    (private_lightning_names_outside_trainer_and_strategies, {"a": "getattr(trainer, '_results')"}),
    (private_lightning_names_outside_trainer_and_strategies, {"a": "from lightning.pytorch.a import _B"}),
]


@pytest.mark.parametrize("rule", list(dict(BREACHES)), ids=lambda rule: rule.__name__)
def test_perfkit_has_no(rule):
    found = rule(sources())
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("rule", "modules"), BREACHES)
def test_each_rule_finds_a_breach(rule, modules):
    assert len(rule(parsed(**modules))) == 1
