"""A page that needs no other file and runs no script, so that it shows in MLflow's artifact viewer."""

from __future__ import annotations

import base64
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING

from perfkit.report.runs import PARTS, Estimate, number
from perfkit.report.tables import Table, printable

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
    warnings: Sequence[str] = ()
    findings: Sequence[str] = ()
    tiles: list[tuple[str, str, str]] = field(default_factory=list)  # figure, name, detail
    bars: list[StepBar] = field(default_factory=list)
    bar_statistic: str = "median"
    bar_unit: str = "ms a step"
    line: Line | None = None
    lead_picture: str | None = None
    pictures: Sequence[tuple[str, str]] = ()  # caption, SVG
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def render(self) -> str:
        return template("page.html").render(page=self, part_names=PARTS.values())


@functools.cache
def template(name: str) -> Template:
    """Returns the page's template, which escapes all text."""
    from jinja2 import Environment

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown)
    environment.filters |= {"number": number, "image": _image}
    return environment.from_string(
        resources.files(__package__).joinpath(f"templates/{name}").read_text("utf-8")
    )


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def _image(svg: str) -> str:
    """Returns an SVG as an image's source. Then it can run nothing, and its ids and styles stay its own."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
