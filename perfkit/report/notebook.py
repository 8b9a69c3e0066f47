"""Objects that show their tables and pictures in a notebook, and read well as text."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfkit.report.pages import Page


class ShowsPage:
    """Shows the object's page: inline in a notebook, and as text anywhere else.

    A subclass gives `_page`. A dataclass needs `repr=False`.
    """

    def _page(self, pictures: bool) -> Page:
        """Returns the page. Text has no use for pictures, which are slow to draw."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page(pictures=False).to_text()

    def _repr_html_(self) -> str:
        return self._page(pictures=True).render(inline=True)


class TextWithPage(str):
    """A string that a prompt shows without quotes, and a notebook as a page."""

    _make_page: Callable[[], Page]

    def __new__(cls, text: str, make_page: Callable[[], Page]) -> TextWithPage:
        self = super().__new__(cls, text)
        self._make_page = make_page
        return self

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # A copy or a pickle is the plain text.

    def _repr_html_(self) -> str:
        return self._make_page().render(inline=True)
