"""What every picture shares. Pictures are SVG, which MLflow's compare page shows at any size."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart without colour vision.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")
_STYLE = {
    "text.parse_math": False,  # A name with dollar signs is text.
    "text.usetex": False,
    "svg.hashsalt": "perfkit",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Draw, and call `to_svg`, inside this. It leaves pyplot and the user's style alone."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def to_svg(picture: Figure) -> str:
    text = io.StringIO()
    picture.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
