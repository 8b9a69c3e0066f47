"""The `perfkit` command."""

from __future__ import annotations

import atexit
import gc
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from perfkit import __version__
from perfkit.cli import commands
from perfkit.errors import PerfkitError

BAD_INPUT = 2


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"perfkit {__version__}")
        raise typer.Exit


_Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
]


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def perfkit(version: _Version = False) -> None:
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
