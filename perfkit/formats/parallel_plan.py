"""How each layer is split over the devices."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from perfkit.formats.files import Document, Record
from perfkit.formats.limits import MAX_DEVICES, MAX_LAYERS

By = Literal["single", "sample", "height", "width", "filter", "channel"]
LayerOp = Literal["conv", "linear", "pool", "add", "cat", "other"]
LayerKey = tuple[str, str, int]  # module, op, call
SPLITS: tuple[By, ...] = get_args(By)


def _tidy(word: Any) -> Any:
    return word.strip().lower() if isinstance(word, str) else word


def shard_range(size: int, count: int, index: int) -> tuple[int, int]:
    """Returns the start and stop of a shard, as DTensor cuts them: the last may be short, or empty."""
    longest = -(-size // count)
    return min(size, index * longest), min(size, (index + 1) * longest)


def layer_name(module: str, op: str, call: int) -> str:
    if op in ("conv", "linear") and module and not call:
        return module
    return f"{module}:{op}" + (f"#{call + 1}" if call else "")


class Split(Record):
    """How one layer is divided: along which dimension, over `devices` consecutive ranks from `first`."""

    by: Annotated[By, BeforeValidator(_tidy)]
    devices: PositiveInt = 1
    first: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if (self.by == "single") != (self.devices == 1):
            raise ValueError(
                f'"{self.by}" on {self.devices}: "single" is for one device, the others for more'
            )
        return self

    @classmethod
    def data_parallel(cls, devices: int) -> Split:
        return cls(by="sample" if devices > 1 else "single", devices=devices)

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.devices)

    def __str__(self) -> str:
        if self.devices == 1:
            return f"single on {self.first}"
        return f"{self.by} over {self.first}-{self.ranks[-1]}"


class PlannedLayer(Record):
    """The `call`-th `op` that `module` itself runs in a step, with the ops that follow its output."""

    module: str
    op: Annotated[LayerOp, BeforeValidator(_tidy)]
    call: NonNegativeInt = 0
    split: Split
    inputs: list[NonNegativeInt] = Field(default_factory=list)  # earlier layers of the plan
    # What the planner expects, forward and backward together.
    start_ms: NonNegativeFloat = 0.0
    transfer_ms: NonNegativeFloat = 0.0
    compute_ms: NonNegativeFloat = 0.0
    sync_ms: NonNegativeFloat = 0.0
    estimated: list[str] = Field(default_factory=list)  # its kernels that the profile lacks
    scaled: list[str] = Field(default_factory=list)  # those that it has, but not at this shard's shape

    @property
    def key(self) -> LayerKey:
        return self.module, self.op, self.call

    @property
    def name(self) -> str:
        return layer_name(*self.key)

    @property
    def total_ms(self) -> float:
        return self.transfer_ms + self.compute_ms + self.sync_ms


class ParallelPlan(Document):
    """A split for each layer, in running order. An op that is not listed keeps its input's split."""

    format: str = "perfkit.parallel-plan"
    version: int = 1
    model: str
    input_shapes: list[list[NonNegativeInt]] = Field(default_factory=list)  # of the batch over all devices
    devices: int = Field(ge=1, le=MAX_DEVICES)
    layers: list[PlannedLayer] = Field(max_length=MAX_LAYERS)
    predicted_ms: NonNegativeFloat | None = None
    searches_ms: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # each search's best step time

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        seen: set[LayerKey] = set()
        for index, layer in enumerate(self.layers):
            if layer.split.ranks.stop > self.devices:
                raise ValueError(
                    f"{layer.name!r} is {layer.split}, but the devices are 0 to {self.devices - 1}"
                )
            if any(source >= index for source in layer.inputs):
                raise ValueError(f"{layer.name!r} has an input that does not come before it")
            if layer.key in seen:
                raise ValueError(f"{layer.name!r} is given twice")
            seen.add(layer.key)
        return self

    def splits(self) -> dict[LayerKey, Split]:
        return {layer.key: layer.split for layer in self.layers}

    @property
    def devices_used(self) -> int:
        """How many devices the splittable layers use. All devices load samples and compute the loss."""
        chosen = [layer for layer in self.layers if layer.op != "other"] or self.layers
        return len({rank for layer in chosen for rank in layer.split.ranks})

    @property
    def device_ms(self) -> float:
        return sum(layer.total_ms * layer.split.devices for layer in self.layers)

    def __str__(self) -> str:
        shapes = ", ".join("×".join(map(str, shape)) or "scalar" for shape in self.input_shapes)
        heading = f"Splits of {self.model} over {self.devices} device{'s' * (self.devices > 1)}"
        heading += f" for inputs {shapes}" if shapes else ""
        lines = [heading if self.predicted_ms is None else f"{heading}: {self.predicted_ms:.2f} ms predicted"]
        runs: list[list[PlannedLayer]] = []
        for layer in self.layers:
            if layer.op == "other":
                continue
            if not runs or runs[-1][0].split != layer.split:
                runs.append([])
            runs[-1].append(layer)
        for run in runs:
            span = run[0].name if len(run) == 1 else f"{run[0].name} to {run[-1].name} ({len(run)} layers)"
            lines.append(f"  {run[0].split}: {span}")
        return "\n".join(lines)
