"""The simulator's events, as a picture and as a trace for Perfetto."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.patches import Patch

from perfkit.report.pictures import figure, to_svg
from perfkit.report.placement_picture import device_colour, shortened
from perfkit.simulator.simulator import Simulation, Span

_DIRECTIONS = ("forward", "backward")
_MOST_LANES, _FINEST = 96, 1 / 4000  # Gaps below this share of the makespan cannot be seen.


def _lanes(spans: Sequence[Span], devices: Sequence[str]) -> list[tuple[str, list[Span]]]:
    """Groups the jobs into named lanes: first the devices, then the channels."""
    lanes: dict[tuple[bool, int], list[Span]] = defaultdict(list)
    for span in spans:
        lanes[span.channel is not None, span.device if span.channel is None else span.channel].append(span)
    named = []
    for (is_channel, index), own in sorted(lanes.items()):
        senders = "/".join(devices[at] for at in sorted({span.device for span in own}))
        named.append((f"channel {index} from {senders}" if is_channel else devices[index], own))
    return named


def timeline_svg(outcome: Simulation, devices: Sequence[str]) -> str:
    """Draws each lane with forward above and backward below. Colours and numbers identify the batches."""
    lanes, end = _lanes(outcome.spans, devices)[:_MOST_LANES], outcome.makespan_ms or 1.0
    batches = 1 + max(span.batch for span in outcome.spans)
    with figure(11, 1.5 + 0.42 * len(lanes)) as picture:
        axes = picture.subplots()
        for lane, (_, spans) in enumerate(lanes):
            axes.axhline(lane, color="0.85", linewidth=0.5, zorder=0)
            for direction in (0, 1):
                bars = _merged([span for span in spans if span.direction == direction], end * _FINEST)
                top = lane - 0.42 + 0.43 * direction
                colours = [device_colour(batch % 7) for _, _, batch in bars]
                axes.broken_barh(
                    [(a, b - a) for a, b, _ in bars], (top, 0.41), facecolors=colours, linewidth=0
                )
                for a, b, batch in bars if batches > 1 else ():
                    if b - a > end / 70:
                        axes.text(
                            (a + b) / 2,
                            top + 0.22,
                            str(batch + 1),
                            ha="center",
                            va="center",
                            size=6,
                            in_layout=False,
                        )
        axes.set_yticks(range(len(lanes)), [shortened(name, 32) for name, _ in lanes])
        axes.set(xlim=(0, end), ylim=(len(lanes) - 0.4, -0.6), xlabel="milliseconds")
        axes.set_title(
            f"{outcome.makespan_ms:.2f} ms simulated; in each lane, forward above and backward below"
        )
        if 1 < batches <= 7:
            keys = [Patch(color=device_colour(batch), label=f"batch {batch + 1}") for batch in range(batches)]
            picture.legend(handles=keys, loc="outside lower center", ncols=batches)
        return to_svg(picture)


def _merged(spans: list[Span], gap: float) -> list[tuple[float, float, int]]:
    """Joins neighbouring jobs of one batch, and returns each bar's start, end and batch."""
    bars: list[tuple[float, float, int]] = []
    for span in spans:
        if bars and bars[-1][2] == span.batch and span.start_ms - bars[-1][1] <= gap:
            bars[-1] = bars[-1][0], span.end_ms, span.batch
        elif span.end_ms > span.start_ms:
            bars.append((span.start_ms, span.end_ms, span.batch))
    return bars


def chrome_trace(outcome: Simulation, devices: Sequence[str]) -> str:
    """Returns the jobs as Chrome's trace-event JSON, whose times are in microseconds."""
    events: list[dict[str, object]] = []
    for lane, (name, spans) in enumerate(_lanes(outcome.spans, devices), start=1):
        where = {"pid": 1, "tid": lane}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **where})
        for span in spans:
            details = {"batch": span.batch} | ({} if span.target is None else {"to": devices[span.target]})
            kind = _DIRECTIONS[span.direction] + ("" if span.target is None else " transfer")
            times = {"ts": span.start_ms * 1000, "dur": (span.end_ms - span.start_ms) * 1000}
            events.append({"ph": "X", "name": span.layer, "cat": kind, "args": details, **times, **where})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
