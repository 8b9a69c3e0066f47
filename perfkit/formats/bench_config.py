"""What to benchmark, and how often: the arguments of `benchmark`, and the config of `perfkit bench`."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from perfkit.formats.files import Document, Record, format_of

CONTROL = "control"
MAX_CASES = 10_000
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Settings(Record):
    """How each case is timed. `perfkit.benchmark` and a sweep share these."""

    runs: int = Field(20, ge=1, le=10_000)
    repeats: int | None = Field(None, ge=1, le=100_000)  # None: as many as fill a short run
    warmup: int = Field(5, ge=0, le=100_000)
    seed: int = Field(0, ge=0, le=2**31)
    forward_only: bool = False
    ranks: int = Field(1, ge=1, le=1024)


class SweepConfig(Settings, Document):
    """The config of `perfkit bench`: its layers, batch sizes and variants."""

    format: str = "perfkit.bench-config"
    version: int = 1
    # By name: its options, where "layer" says what it is if the name does not. None: the built-in ones.
    layers: dict[Name, dict[str, Any]] | None = Field(None, min_length=1)
    batch_sizes: list[Annotated[int, Field(ge=1, le=2**31)]] = Field([8, 32], min_length=1)
    # By name: what is done to the layer, in order. None: the quick built-in ones.
    variants: dict[Name, Annotated[list[Name], Field(min_length=1)]] | None = None
    input_grad: bool = False
    device: str | None = None
    threads: int | None = Field(None, ge=1, le=1024)

    @classmethod
    def from_data(cls, data: Any, source: str) -> Self:
        """Reads a config. One that was written by hand needs neither `format` nor `version`."""
        if isinstance(data, dict) and format_of(data) in (None, cls.format_name()):
            data = {"format": cls.format_name(), "version": 1} | _from_opacus(data)
        return super().from_data(data, source)

    @field_validator("layers", mode="before")
    @classmethod
    def _layers_by_name(cls, given: Any) -> Any:
        if named := _by_name(given):
            return {name: {"layer": it} if isinstance(it, str) else it for name, it in named.items()}
        return given

    @field_validator("variants", mode="before")
    @classmethod
    def _variants_by_name(cls, given: Any) -> Any:
        if (named := _by_name(given)) is None:
            return given
        steps = {name: [it] if isinstance(it, str) else it for name, it in named.items()}
        return {CONTROL: [CONTROL]} | {CONTROL if k.lower() == CONTROL else k: v for k, v in steps.items()}

    @field_validator("batch_sizes")
    @classmethod
    def _each_once(cls, sizes: list[int]) -> list[int]:
        return list(dict.fromkeys(sizes))

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if min(self.batch_sizes) < self.ranks:
            raise ValueError(f"batch_sizes has {min(self.batch_sizes)}, too few for {self.ranks} ranks")
        if len(self.layers or "1") * len(self.batch_sizes) * len(self.variants or "1") > MAX_CASES:
            raise ValueError(f"layers × batch_sizes × variants is over the limit of {MAX_CASES:,} cases")
        return self


def _by_name(given: Any) -> dict[str, Any] | None:
    """Returns the entries by name. In a list, each entry is its own name."""
    if isinstance(given, list):
        if not all(isinstance(item, str) for item in given):
            raise ValueError("a list holds only names; to give more, map each name to its settings")
        given = {item: item for item in given}
    if not isinstance(given, dict):
        return None
    named = {name.strip(): item for name, item in given.items()}
    if len(named) < len(given):
        raise ValueError("two names differ only by spaces")
    return named


def _from_opacus(data: dict[str, Any]) -> dict[str, Any]:
    """Converts a config of Opacus's benchmarks: only layers, with one entry for the recurrent ones."""
    only_layers = all(isinstance(item, dict) for item in data.values())
    if not data or not only_layers or {key.strip().lower() for key in data} & set(SweepConfig.model_fields):
        return data
    layers = dict(data)
    if (recurrent := layers.pop("rnn_base", None)) is not None:
        layers = layers | {name: {"bias": False} | recurrent for name in ("rnn", "gru", "lstm")}
    return {"layers": layers}
