"""What an object with a page gives to a prompt and to a notebook."""

import pickle

from perfkit.report.notebook import ShowsPage, TextWithPage
from perfkit.report.pages import Page
from perfkit.report.tables import Table


class Thing(ShowsPage):
    def _page(self, pictures):
        table = Table("Layers", ["layer", "ms"], [["<b>[red]first", "1.5"]])
        return Page("Thing", "small", tables=[table], pictures=[("Drawn", "<svg/>")] * pictures)


def test_a_page_shows_as_text_and_as_an_element_that_styles_only_itself():
    lines = repr(Thing()).splitlines()
    assert lines[0] == "Thing: small" and lines[-1].split() == ["<b>[red]first", "1.5"]
    html = Thing()._repr_html_()
    assert "&lt;b&gt;[red]first" in html and '<img alt="Drawn"' in html and "<body" not in html
    rules = [line for line in html.partition("</style>")[0].splitlines() if "{" in line]
    assert rules and all("div.perfkit" in rule for rule in rules)


def test_text_with_a_page_is_still_a_string():
    text = TextWithPage("two\nlines", lambda: Page("Title"))
    assert repr(text) == text == pickle.loads(pickle.dumps(text)) == "two\nlines"
    assert "<h1>Title" in text._repr_html_()
