"""What every picture shares. Pictures are SVG, which MLflow's compare page shows at any size."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart without colour vision.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")
_STYLE = {
    "text.parse_math": False,  # A name with dollar signs is text.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser draws the text, in any script, and the file is far smaller.
    "svg.hashsalt": "perfkit",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# MLflow's compare page gives each run about this many inches, and shrinks what is wider.
COLUMN_WIDTH = 5.0


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Gives a figure, and leaves pyplot and the user's style alone. Call `to_svg` inside the block."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(width, height), layout="constrained")


def to_svg(picture: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        # `savefig` would draw it twice.
        FigureCanvasSVG(picture).print_svg(text, metadata={"Date": None, "Creator": None})
    return _NOT_IN_XML.sub(" ", text.getvalue())
