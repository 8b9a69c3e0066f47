"""The raw measurements of one benchmark, and of a sweep."""

from __future__ import annotations

import statistics
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from perfkit.formats.bench_config import SweepConfig
from perfkit.formats.files import Document, Record
from perfkit.formats.sizes import format_size

Status = Literal["ok", "failed", "out of memory", "not applicable"]
FIGURES = ("median_ms", "mean_ms", "min_ms", "std_ms", "iqr_ms")
PARTS = ("wall", "forward", "backward")


class Times(Record):
    """A step's milliseconds in each run."""

    runs_ms: list[NonNegativeFloat] = Field(min_length=1)

    @property
    def min_ms(self) -> float:
        return min(self.runs_ms)

    @property
    def mean_ms(self) -> float:
        return statistics.fmean(self.runs_ms)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.runs_ms)

    @property
    def std_ms(self) -> float:
        return statistics.stdev(self.runs_ms) if len(self.runs_ms) > 1 else 0.0

    @property
    def iqr_ms(self) -> float:
        if len(self.runs_ms) == 1:
            return 0.0
        low, _, high = statistics.quantiles(self.runs_ms, method="inclusive")
        return high - low


class BenchmarkResult(Document):
    """The time and memory of one module on one batch."""

    format: str = "perfkit.benchmark"
    version: int = 1
    module: str
    input_shapes: list[list[list[int]]]  # by rank
    device: str
    threads: int  # of each rank
    seed: int
    warmup: int
    repeats: int
    wall: Times
    forward: Times
    backward: Times | None
    # Each step whose memory was measured; none while a profiler of the user's runs.
    peaks_bytes: list[NonNegativeInt]
    activation_bytes: NonNegativeInt | None

    @property
    def runs(self) -> int:
        return len(self.wall.runs_ms)

    @property
    def ranks(self) -> int:
        return len(self.input_shapes)

    @property
    def peak_bytes(self) -> int | None:
        return max(self.peaks_bytes, default=None)

    def __str__(self) -> str:
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        lines = [
            f"{self.module} on {self.device}{ranks}: {self.runs} runs of {self.repeats}",
            "ms".ljust(8) + "".join(figure.removesuffix("_ms").rjust(11) for figure in FIGURES),
        ]
        for part in PARTS:
            if times := getattr(self, part):
                lines.append(f"{part:8}" + "".join(f"{getattr(times, figure):11.4f}" for figure in FIGURES))
        if self.peak_bytes is None or self.activation_bytes is None:
            return "\n".join([*lines, "Memory is unknown, because another torch profiler was running."])
        memory = (
            f"Peak memory {format_size(self.peak_bytes)}, activations {format_size(self.activation_bytes)}"
        )
        return "\n".join([*lines, memory])


class Case(Record):
    """The result of one variant of one layer at one batch size, or why there is none."""

    layer: str
    batch_size: int = Field(ge=1)
    variant: str
    status: Status = "ok"
    reason: str = ""
    result: BenchmarkResult | None = None

    @model_validator(mode="after")
    def _has_a_result_if_ok(self) -> Self:
        if (self.status == "ok") != (self.result is not None):
            raise ValueError('a case has a result if its status is "ok", and only then')
        return self


class SweepResults(Document):
    """Everything that a sweep has measured so far, with its config and machine."""

    format: str = "perfkit.bench-results"
    version: int = 1
    started_ms: int
    key: str = Field(pattern=r"^[0-9a-f]{32}$")  # finds its MLflow runs again
    finished: bool = False
    config: SweepConfig
    machine: dict[str, str]
    cases: list[Case] = []  # noqa: RUF012 (pydantic copies it)
