"""A table of text for a terminal or a spreadsheet. In both, users' text stays text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

_UNBOUNDED, _GAP, _WIDEST_FIGURE, _LEAST_NAME_WIDTH = 10_000, 3, 30, 24


@dataclass(frozen=True)
class Table:
    """Rows of text under a header, for a terminal or a page."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # These come first and are set to the left. The rest hold figures.


def printable(text: str) -> str:
    """Returns the text without the control characters that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str, length: int | None = None) -> str:
    """Returns a name as one line, so that it cannot pass for other output. A long one loses its middle."""
    text = printable(text).replace("\n", "\\n")
    if length is None or len(text) <= length:
        return text
    return f"{text[: (length - 1) // 2]}…{text[-(length // 2) :]}"


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    console = Console(highlight=False, force_jupyter=False)
    if not console.is_terminal:  # A file or a pipe has no edge to fold at.
        console.width = _UNBOUNDED
    _print(console, tables, notes)


def as_text(tables: Iterable[Table], notes: Iterable[str] = ()) -> str:
    """Returns what `print_tables` would write to a file."""
    text = io.StringIO()
    _print(Console(file=text, width=_UNBOUNDED, color_system=None, force_jupyter=False), tables, notes)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().split("\n"))


def _print(console: Console, tables: Iterable[Table], notes: Iterable[str]) -> None:
    def plain(text: str, style: str = "") -> Text:
        return Text(printable(text).encode(console.encoding, "replace").decode(console.encoding), style)

    for table in tables:
        console.print(plain(table.title, "bold"))
        for columns in _groups_that_fit(table, console.width):
            shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
            for index, width in columns.items():
                shown.add_column(
                    plain(table.header[index]),
                    justify="left" if index < table.text_columns else "right",
                    overflow="fold",
                    width=width,
                )
            for row in table.rows:
                shown.add_row(*(plain(row[index]) for index in columns if index < len(row)))
            console.print(shown, "", sep="\n")
    for note in notes:
        console.print(plain(note))


def _groups_that_fit(table: Table, room: int) -> list[dict[int, int | None]]:
    """Columns and their widths. Figures that do not fit go on below, because folding would garble them."""
    widths = [1] * len(table.header)
    for row in (table.header, *table.rows):
        for index, cell in enumerate(row[: len(widths)]):
            widths[index] = max(widths[index], *map(cell_len, printable(cell).split("\n")))
    if sum(widths) + _GAP * (len(widths) - 1) <= room:
        return [dict(enumerate(widths))]
    names, figures = range(len(widths))[: table.text_columns], range(len(widths))[table.text_columns :]
    room -= sum(min(widths[index], _LEAST_NAME_WIDTH) + _GAP for index in names) - _GAP
    groups: list[dict[int, int | None]] = [dict.fromkeys(names)]
    used = 0
    for index in figures:
        width = min(widths[index], _WIDEST_FIGURE)
        if used and used + _GAP + width > room:
            groups.append(dict.fromkeys(names))
            used = 0
        groups[-1][index] = width if width == widths[index] else None
        used += _GAP + width
    return groups


def as_csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    def inert(cell: str | float | None) -> str | float | None:
        is_formula = isinstance(cell, str) and (
            cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r")
        )
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()
