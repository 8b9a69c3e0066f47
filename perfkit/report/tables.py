"""A table of text for a terminal, a spreadsheet or a browser. In each, users' text stays text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jinja2 import Environment
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>{{ title }}</title>
<style>
body { font: 15px system-ui, sans-serif; margin: 2em; color: #1a1a1a; background: #fff }
table { border-collapse: collapse; margin: 1.5em 0; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600; padding: .4em .8em }
th, td { padding: .4em .8em; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top;
         white-space: pre-line }
th:first-child, td:first-child { text-align: left }
</style>
<h1>{{ title }}</h1>
{% for table in tables %}
<table>
<caption>{{ table.title }}</caption>
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% endfor %}
{% for note in notes %}<p>{{ note }}</p>
{% endfor %}</html>
"""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:  # A file or a pipe has no edge to fold at.
        console.width = 1000
    for table in tables:
        shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for index, name in enumerate(table.header):
            shown.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            shown.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(printable(table.title), style="bold"), shown, "", sep="\n")
    for note in notes:
        console.print(Text(printable(note)))


def as_page(title: str, tables: Iterable[Table], notes: Iterable[str] = ()) -> str:
    return Environment(autoescape=True).from_string(_PAGE).render(title=title, tables=tables, notes=notes)


def as_csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    def inert(cell: str | float | None) -> str | float | None:
        is_formula = isinstance(cell, str) and (
            cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r")
        )
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()
