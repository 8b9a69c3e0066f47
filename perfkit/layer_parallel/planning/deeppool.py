"""Reads DeepPool's `.prof` files. A row is a layer, its total in ms, and its forward and backward in µs:

conv2d{"in_channels":3,"kernel_size":3,"out_channels":64,"padding":1,"stride":1}[32][3,224,224] 1.088 1087 3
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from perfkit.errors import PerfkitError
from perfkit.formats.files import parse_json, read_bytes, validate
from perfkit.formats.kernel import Kernel

_ROW = re.compile(
    r"(\w+)\s*(\{.*\})\s*\[([^\]]*)\]\s*(?:\[([^\]]*)\]|(\d+))\s+(\S+)\s+(\S+)\s+(\S+)(?:\s+\S+)?"
)
_LONGEST_ROW = 1000
_SIMPLE = {"relu1d": "relu", "relu2d": "relu", "batchnorm2d": "batch_norm"}
_WINDOWED = {"conv2d": "conv", "maxpool2d": "max_pool", "avgpool2d": "avg_pool"}
_KNOWN = {*_SIMPLE, *_WINDOWED, "linear", "adavgpool2d", "resnetbottleneck"}
_RESOLUTION_MS = 0.001
_RELU_BACKWARD, _PRODUCT_BACKWARD = 1.5, 2.0  # times forward
_UNBOOKED = 0.1  # A product's backward below this share of its forward was booked elsewhere, or lost.


@dataclass(frozen=True)
class Roofline:
    """A roofline model: a kernel's time is its launch, plus the slower of its compute and its traffic."""

    launch_ms: float
    flops_rate: float
    traffic_rate: float

    def ms(self, flops: Any, traffic: Any) -> Any:
        return self.launch_ms + np.maximum(flops / self.flops_rate, traffic / self.traffic_rate)


A100 = Roofline(0.01, 1e11, 1.3e9)  # Roughly; it only divides a block's measured time among its kernels.

_Size = Annotated[int, Field(ge=1, le=10**7)]
_Margin = Annotated[int, Field(ge=0, le=10**7)]
_Time = Annotated[float, Field(ge=0, le=10**12)]
_both_sides = BeforeValidator(lambda sides: sides if isinstance(sides, list) else (sides, sides))


class _Row(BaseModel):
    kind: str
    batch: _Size
    shape: list[_Size]
    total_ms: _Time
    forward_us: _Time
    backward_us: _Time
    out_channels: _Size | None = None
    out_features: _Size | None = None
    planes: _Size | None = None
    kernel_size: Annotated[tuple[_Size, _Size], _both_sides] = (1, 1)
    stride: Annotated[tuple[_Size, _Size], _both_sides] = (1, 1)
    padding: Annotated[tuple[_Margin, _Margin], _both_sides] = (0, 0)
    dilation: Annotated[tuple[_Size, _Size], _both_sides] = (1, 1)
    groups: _Size = 1
    base_width: _Size = 64
    output_height: _Size = 1
    output_width: _Size = 1
    downsample: Any = Field(None, alias="downsampleParams")

    @property
    def lacks_backward(self) -> bool:
        return self.kind in ("conv2d", "linear") and self.backward_us < _UNBOOKED * self.forward_us


@dataclass(frozen=True)
class ProfileFile:
    """The kernels' times in one `.prof` file, and the kinds of row that were skipped."""

    digest: str
    times: dict[Kernel, float]
    passed_over: list[str]


def read_profile(path: str | os.PathLike[str]) -> ProfileFile:
    """Reads a file. Rows of one kernel are averaged, which keeps the total; DeepPool keeps the last."""
    content = read_bytes(path)
    try:
        lines = [line.strip() for line in content.decode(json.detect_encoding(content)).splitlines()]
    except UnicodeDecodeError as error:
        raise PerfkitError(f"{path}: not Unicode text (byte {error.start}). Save it as UTF-8.") from None
    rows = {
        f"{path}, line {number}": line
        for number, line in enumerate(lines, start=1)
        if line and not line.lower().startswith(("sum", "#"))
    }
    parsed = [_parse(line, place) for place, line in rows.items()]
    samples: dict[Kernel, list[float]] = defaultdict(list)
    for place, row, ms in zip(rows, parsed, _rebooked(parsed), strict=True):
        kernels = _kernels_of(row, place) if row.kind in _KNOWN else []
        shares = np.array([A100.ms(kernel.flops, kernel.traffic) for kernel in kernels])
        for kernel, share in zip(kernels, shares / shares.sum(), strict=True):
            samples[kernel].append(max(ms, _RESOLUTION_MS) * share)
    if not samples:
        raise PerfkitError(f"{path}: no row of a layer that perfkit knows. Give a .prof file of DeepPool's.")
    times = {kernel: statistics.fmean(own) for kernel, own in samples.items()}
    passed_over = sorted({row.kind for row in parsed} - _KNOWN - {"flatten"})  # That one is a view.
    return ProfileFile(hashlib.sha256(content).hexdigest()[:16], times, passed_over)


def _parse(line: str, place: str) -> _Row:
    match = _ROW.fullmatch(line) if len(line) <= _LONGEST_ROW else None
    if not match:
        raise PerfkitError(
            f"{place}: {line!r:.60} is not a row of a DeepPool profile. "
            "Give KIND{PARAMETERS}[BATCH][SHAPE], total ms, forward µs and backward µs."
        )
    kind, parameters, batch, shape, features, *times = match.groups()
    fields = parse_json(parameters.encode(), place)
    fields |= {"kind": kind.lower(), "batch": batch, "shape": (features or shape).split(",")}
    fields |= zip(
        ("total_ms", "forward_us", "backward_us"), (time.strip("\"'") for time in times), strict=True
    )
    return validate(_Row, fields, place)


def _rebooked(rows: list[_Row]) -> list[float]:
    """Returns each row's time, with backward under its own layer.

    DeepPool books a layer's backward under the in-place ReLU after it, and loses the last layer's.
    """
    times = [row.total_ms for row in rows]
    for index, (row, following) in enumerate(zip(rows, [*rows[1:], None], strict=False)):
        if row.lacks_backward and following and _SIMPLE.get(following.kind) == "relu":
            misplaced = max(0.0, following.backward_us - _RELU_BACKWARD * following.forward_us) / 1000
            times[index] += misplaced
            times[index + 1] -= misplaced
        elif row.lacks_backward:
            times[index] += _PRODUCT_BACKWARD * row.forward_us / 1000
    return times


def _kernels_of(row: _Row, place: str) -> list[Kernel]:
    def given(field: str) -> int:
        if (value := getattr(row, field)) is None:
            raise PerfkitError(f'{place}: this {row.kind} has no "{field}". Add it.')
        return value

    shape = (row.batch, *row.shape)
    if len(row.shape) != (dimensions := 1 if row.kind in ("linear", "relu1d") else 3):
        raise PerfkitError(
            f"{place}: a {row.kind}'s shape has {dimensions} sizes, not {row.shape}. Correct it."
        )
    if row.kind in _SIMPLE:
        return [Kernel(_SIMPLE[row.kind], shape)]
    if row.kind == "linear":
        return [Kernel("linear", shape, filters=given("out_features"))]
    if row.kind == "adavgpool2d":
        return [Kernel("adaptive_pool", shape, window=(row.output_height, row.output_width))]
    if row.kind == "resnetbottleneck":
        return _bottleneck(row, shape, given("planes"))
    filters = given("out_channels") if row.kind == "conv2d" else 0
    geometry = row.kernel_size, row.stride, row.padding, row.dilation, row.groups
    kernel = Kernel(_WINDOWED[row.kind], shape, "float32", filters, *geometry)
    if min(kernel.output_shape) < 1:
        raise PerfkitError(f"{place}: the kernel is larger than its input {row.shape}. Correct the row.")
    return [kernel]


def _bottleneck(row: _Row, shape: tuple[int, ...], planes: int) -> list[Kernel]:
    """Returns the kernels of torchvision's bottleneck block, which DeepPool times as a whole."""
    width = max(1, planes * row.base_width // 64) * row.groups
    narrow = Kernel("conv", shape, filters=width)
    geometry = (3, 3), row.stride, row.dilation, row.dilation, row.groups
    middle = Kernel("conv", narrow.output_shape, "float32", width, *geometry)
    wide = Kernel("conv", middle.output_shape, filters=4 * planes)
    shortcut = [Kernel("conv", shape, filters=4 * planes, stride=row.stride)] if row.downsample else []
    convolutions = [narrow, middle, wide, *shortcut]
    return [
        *convolutions,
        *(Kernel("batch_norm", each.output_shape) for each in convolutions),
        *(Kernel("relu", each.output_shape) for each in (narrow, middle, wide)),
        Kernel("add", wide.output_shape),
        Kernel("add", shape),  # of its input's two gradients
    ]
