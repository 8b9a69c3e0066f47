"""Reads perfkit's pictures, at the size at which MLflow's compare page shows them."""

import re
from xml.etree import ElementTree

from perfkit.formats.sizes import format_size
from perfkit.memory.budget_picture import budget_picture

COLUMN_PIXELS = 393


def texts_of(svg):
    picture = ElementTree.fromstring(svg)
    assert not list(picture.iter("{http://www.w3.org/2000/svg}script"))
    width, height = (float(picture.get(side).removesuffix("pt")) for side in ("width", "height"))
    smallest = min(map(float, re.findall(r"font(?:-size)?:(?: \d00)? ([\d.]+)px", svg)))
    assert smallest * COLUMN_PIXELS / width >= 9 and height * COLUMN_PIXELS / width < 1000
    return "\n".join(text.text for text in picture.iter("{http://www.w3.org/2000/svg}text"))


def assert_draws_what_it_saves(plan, technique):
    (saved,) = (saving.saved_bytes for saving in plan.savings if saving.technique == technique)
    assert saved > 0 and f"{technique}\n−{format_size(saved)}" in texts_of(budget_picture(plan))
