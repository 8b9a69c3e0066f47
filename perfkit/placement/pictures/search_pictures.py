"""Pictures of a placement search: its history, and the MAP-Elites archive."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, NullFormatter
from PIL import Image

from perfkit.placement.planning.search import Archive, Search, Space
from perfkit.report.pictures import PALETTE, figure, to_svg
from perfkit.report.placement_picture import shortened

_AXIS_NAMES = ("main device", "devices used", "jumps between devices")
_SPAN = 20  # Scores beyond this many times the best, as with any overflow, share the last colour.
_MOST_PANELS, _MOST_FRAMES = 16, 60


def history_svg(search: Search) -> str:
    with figure(7, 3.4) as picture:
        axes = picture.subplots()
        for measured, label, style in ((False, "simulated", "-"), (True, "measured", "--")):
            points = [
                (point.evaluation, point.score) for point in search.history if point.measured == measured
            ]
            if points:
                later = [point.evaluation for point in search.history if point.measured > measured]
                points.append((min(later, default=search.evaluations), points[-1][1]))
                axes.step(
                    *zip(*points, strict=True), style, where="post", color=PALETTE[measured], label=label
                )
        best = min(point.score for point in search.history)
        highest = max(point.score for point in search.history)
        axes.set(xscale="log", xlabel="placements scored", ylabel="best score (ms, plus bytes of overflow)")
        axes.set_ylim(0, 1.1 * min(highest, _SPAN / 4 * max(best, search.best.score)) or 1)
        # The default labels of a log axis are math, which these pictures do not parse.
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.legend()
        return to_svg(picture)


def archive_svg(archive: Archive, axes: Sequence[int], space: Space, devices: Sequence[str]) -> str:
    with figure(*_size(archive, axes)) as picture:
        _draw_archive(picture, archive, axes, space, devices, _colour_scale(archive))
        picture.suptitle("The best score in each niche")
        return to_svg(picture)


def archive_gif(
    archives: Mapping[str, Archive], axes: Sequence[int], space: Space, devices: Sequence[str], fps: float
) -> bytes:
    """Returns an animation with a frame for each archive, all on the last one's colour scale."""
    names, frames = list(archives), []
    scale = _colour_scale(archives[names[-1]])
    for at in np.unique(np.linspace(0, len(names) - 1, _MOST_FRAMES).round().astype(int)):
        with figure(*_size(archives[names[at]], axes)) as picture:
            _draw_archive(picture, archives[names[at]], axes, space, devices, scale)
            picture.suptitle(names[at].replace("_", " "))
            png = io.BytesIO()
            picture.savefig(png, format="png", dpi=80)
        frames.append(Image.open(png).convert("RGB"))
    gif = io.BytesIO()
    duration = int(np.clip(1000 / fps, 20, 60_000))
    frames[0].save(gif, format="gif", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return gif.getvalue()


def _colour_scale(archive: Archive) -> LogNorm:
    scores = [max(elite.score, 1e-9) for elite in archive.elites.values()]
    return LogNorm(min(scores), max(min(max(scores), _SPAN * min(scores)), 1.01 * min(scores)))


def _panels(archive: Archive, axes: Sequence[int]) -> list[int]:
    """Returns the panels to draw. With three axes, there is one for each occupied value of the first."""
    return sorted({niche[axes[0]] for niche in archive.elites})[:_MOST_PANELS] if len(axes) == 3 else [0]


def _size(archive: Archive, axes: Sequence[int]) -> tuple[float, float]:
    return 8, 1.4 + 1.5 * min(archive.shape[axes[0]], _MOST_PANELS) if len(axes) == 3 else 3.4


def _draw_archive(
    picture: Figure,
    archive: Archive,
    axes: Sequence[int],
    space: Space,
    devices: Sequence[str],
    scale: LogNorm,
) -> None:
    def label(axis: int, at: float) -> str:
        size = archive.shape[axis]
        if not 0 <= at < size:
            return ""
        if axis == 2:
            return str(round(at * len(space.edges) / max(size - 1, 1)))
        first = min(-(-int(at) * len(devices) // size), len(devices) - 1)
        return shortened(devices[first], 14) if axis == 0 else str(first + 1)

    panels, shown = _panels(archive, axes), list(axes[-2:])
    plots = picture.subplots(len(panels), squeeze=False, sharex=True)[:, 0]
    for panel, plot in zip(panels, plots, strict=True):
        grid = np.full([archive.shape[axis] for axis in shown], np.nan)
        for niche, elite in archive.elites.items():
            if len(axes) < 3 or niche[axes[0]] == panel:
                cell = tuple(niche[axis] for axis in shown)
                grid[cell] = np.fmin(grid[cell], max(elite.score, 1e-9))
        image = plot.imshow(np.atleast_2d(grid), norm=scale, cmap="cividis_r", aspect="auto", origin="lower")
        plot.set_yticks([])
        for side, axis in zip((plot.xaxis, plot.yaxis), reversed(shown), strict=False):
            side.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            side.set_major_formatter(lambda at, _, axis=axis: label(axis, at))
            side.set_label_text(_AXIS_NAMES[axis])
        plot.label_outer()
        if len(axes) == 3:
            plot.set_title(f"{_AXIS_NAMES[axes[0]]}: {label(axes[0], panel)}", fontsize=9, loc="left")
    bar = picture.colorbar(image, ax=plots, extend="max", label="score (ms); white is empty", format="%.4g")
    bar.ax.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
