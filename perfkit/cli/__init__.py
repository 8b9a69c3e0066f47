"""The `perfkit` command."""

from __future__ import annotations

import atexit
import gc
import pkgutil
import sys
from importlib import import_module

import typer

from perfkit.cli import commands
from perfkit.errors import PerfkitError

BAD_INPUT = 2


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def perfkit() -> None:
        """Measure, plan and cut the time and memory of PyTorch Lightning training."""

    for module in pkgutil.iter_modules(commands.__path__):
        app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))
    return app


def main() -> None:
    atexit.register(gc.freeze)  # Or Python searches all the libraries' objects as it exits.
    try:
        build_app()(prog_name="perfkit")
    except PerfkitError as error:
        print(f"perfkit: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
