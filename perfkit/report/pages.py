"""A page that needs no other file and runs no script, so that it shows in MLflow's artifact viewer."""

from __future__ import annotations

import base64
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from perfkit.report.runs import PARTS, Estimate, number
from perfkit.report.tables import Table, as_text, printable

if TYPE_CHECKING:
    from jinja2 import Template


@dataclass(frozen=True)
class StepBar:
    """A step, divided into its parts."""

    label: str
    total: float
    parts: dict[str, float]

    @classmethod
    def of(cls, label: str, step: Estimate, parts: Iterable[Estimate | None]) -> StepBar:
        named = zip(PARTS.values(), parts, strict=True)
        return cls(label, step.value, {name: part.value for name, part in named if part and part.value > 0})


@dataclass(frozen=True)
class Line:
    """A line chart: its points, from 0 to 100 across and down, and the values at its edges."""

    points: str
    first: int
    last: int
    top: float
    is_cut: bool


@dataclass
class Page:
    """An HTML report: its title, figures, pictures and tables."""

    title: str
    subtitle: str = ""
    verdict: Sequence[tuple[str, str]] = ()  # question, answer
    warnings: Sequence[str] = ()
    findings: Sequence[str] = ()
    tiles: list[tuple[str, str, str]] = field(default_factory=list)  # figure, name, detail
    bars: list[StepBar] = field(default_factory=list)
    bar_statistic: str = "median"
    bar_unit: str = "ms a step"
    line: Line | None = None
    lead_picture: str | None = None
    lead_caption: str = ""
    lead_table: Table | None = None  # It comes before the pictures.
    pictures: Sequence[tuple[str, str]] = ()  # caption, SVG
    tables: Sequence[Table] = ()
    rows_shown: int = 25  # The rest of a table opens at a click.
    notes: Sequence[str] = ()

    def render(self, *, inline: bool = False) -> str:
        """Returns an HTML document, or with `inline` an element for a notebook's cell."""
        return template("page.html").render(page=self, part_names=PARTS.values(), inline=inline)

    def to_text(self) -> str:
        """Returns all but the pictures, as plain text."""
        opening = [
            f"{self.title}: {self.subtitle}" if self.subtitle else self.title,
            *(f"{question}: {answer}" for question, answer in self.verdict),
            *(f"Warning: {warning}" for warning in self.warnings),
            *(f"{figure} {name}" + f" ({detail})" * bool(detail) for figure, name, detail in self.tiles),
            *self.findings,
        ]
        tables = [self.lead_table, *self.tables] if self.lead_table else self.tables
        return "\n\n".join(filter(None, (as_text((), opening), as_text(tables, self.notes))))


@functools.cache
def template(name: str) -> Template:
    """Returns the page's template, which escapes all text."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(
        loader=PackageLoader("perfkit.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {"number": number, "image": _image}
    return environment.get_template(name)


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def _image(svg: str) -> str:
    """Returns an SVG as an image's source. Then it can run nothing, and its ids and styles stay its own."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
