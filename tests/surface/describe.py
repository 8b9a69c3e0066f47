"""Prints what users may rely on. After adding to that: python -m tests.surface.describe --write"""

import ast
import inspect
import re
import sys
from pathlib import Path

import typer
from pydantic import BaseModel

import perfkit
from perfkit.cli import build_app

PINNED = Path(__file__).with_name("surface.txt")
GROUPS = "time|memory|summary|throughput|checkpoint|verify|tuner|placement|pipeline|parallel|search"
GROUPS += "|budget|plans|profile|bench|comparison"


def _signature(function):
    signature = inspect.signature(function)
    bare = [it.replace(annotation=it.empty) for it in signature.parameters.values() if it.name != "self"]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def names():
    for name in perfkit.__all__:
        public = getattr(perfkit, name)
        if inspect.isclass(public) and issubclass(public, BaseModel):
            yield from (f"{name}.{field}" for field in public.model_fields)
        elif name in ("PerfkitError", "PerfkitWarning"):
            yield name
        else:
            yield name + _signature(public)


def commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for parameter in command.params:
            default = getattr(parameter.default, "value", parameter.default)
            spelled = parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()
            given = "" if default is None else f" = {default}"
            yield f"perfkit {name} {spelled}" + (" (required)" if parameter.required else given)


def keys():
    """Each key or artifact that the source spells out whole. test_surface.py meets the others in a fit."""
    for path in Path(perfkit.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        pieces = {piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
        for node in nodes:
            text = node.value if isinstance(node, ast.Constant) and node not in pieces else None
            if isinstance(text, str) and re.fullmatch(rf"({GROUPS})/[\w.]*[a-z]", text):
                yield text


def describe():
    return [*names(), *commands(), *sorted(set(keys()))]


if __name__ == "__main__":
    text = "\n".join(describe()) + "\n"
    PINNED.write_text(text) if "--write" in sys.argv else print(text)
