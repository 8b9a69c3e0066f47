"""Which device each layer lives on."""

from __future__ import annotations

from itertools import groupby
from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from perfkit.formats.files import Document
from perfkit.formats.limits import MAX_DEVICES, MAX_LAYERS
from perfkit.formats.sizes import format_size

ROOT = ""
_RUNS_SHOWN = 8


class PlacementPlan(Document):
    """A device for each layer, in the order that the layers run. A module left out follows its parent."""

    format: str = "perfkit.placement-plan"
    version: int = 1
    model: str
    input_shapes: list[list[NonNegativeInt]] = Field(default_factory=list)
    devices: list[str] = Field(min_length=1, max_length=MAX_DEVICES)
    placement: dict[str, NonNegativeInt] = Field(max_length=MAX_LAYERS)  # layer name to index into `devices`
    # Layers of a net whose output channels are divided. `placement` has the first of their devices.
    shards: dict[str, list[NonNegativeInt]] = Field(default_factory=dict)
    # Of a pipeline, whose devices are ranks: the modules that begin stages 1, 2, …, and what it was made for.
    split: list[str] | None = None
    schedule: str | None = None
    microbatches: PositiveInt | None = None
    replicas: PositiveInt = 1  # copies of the pipeline, each on as many ranks as there are `devices`
    # What the simulator expects, where a search made the plan.
    predicted_ms: NonNegativeFloat | None = None
    predicted_peak_bytes: list[NonNegativeInt] | None = None

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        sharded = [(layer, index) for layer, indices in self.shards.items() for index in indices]
        for layer, index in (*self.placement.items(), *sharded):
            if index >= len(self.devices):
                raise ValueError(
                    f"{layer!r} is on device {index}, but the devices are 0 to {len(self.devices) - 1}"
                )
        if self.predicted_peak_bytes is not None and len(self.predicted_peak_bytes) != len(self.devices):
            raise ValueError("predicted_peak_bytes needs one figure for each device")
        return self

    def runs(self) -> list[tuple[int, list[str]]]:
        """Returns `(device_index, layers)` for each run of neighbouring layers on one device."""
        return [(index, list(run)) for index, run in groupby(self.placement, self.placement.__getitem__)]

    def __str__(self) -> str:
        shapes = ", ".join("×".join(map(str, shape)) or "scalar" for shape in self.input_shapes)
        heading = f"Placement of {self.model}" + (f" for inputs {shapes}" if shapes else "")
        lines = [heading if self.predicted_ms is None else f"{heading}: {self.predicted_ms:.2f} ms predicted"]
        runs = self.runs()
        for index, device in enumerate(self.devices):
            own = [[layer or "(root)" for layer in run] for at, run in runs if at == index]
            count = sum(map(len, own))
            line = f"  {device}: {count} layer{'' if count == 1 else 's'}"
            if self.predicted_peak_bytes is not None:
                line += f", peak {format_size(self.predicted_peak_bytes[index])}"
            spans = [run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in own[:_RUNS_SHOWN]]
            if len(own) > _RUNS_SHOWN:
                spans.append(f"and {len(own) - _RUNS_SHOWN} more runs")
            lines.append(f"{line} ({', '.join(spans)})" if spans else line)
        if self.split is not None:
            lines.append(
                f"  split={self.split}, microbatches={self.microbatches}, schedule={self.schedule!r}"
                + (f", replicas={self.replicas}" if self.replicas > 1 else "")
            )
        if self.shards:
            lines.append(f"  sharded layers: {len(self.shards)}")
        return "\n".join(lines)
