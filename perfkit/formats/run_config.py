"""The options of the simulator and the placement search, under the names that Exprimo gives them."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from perfkit.formats.device_graph import Rate
from perfkit.formats.files import Record

Period = Annotated[int, Field(ge=-1)] | None  # 0, -1 and null all mean never


class SimulatorOptions(Record):
    """What the simulator runs, and how efficiently it assumes that the hardware works."""

    batches: PositiveInt = 1
    pipeline_batches: PositiveInt = 1  # how many may be in flight
    batch_size: PositiveInt = 128  # for a net; a traced step has its own
    simulator_comp_penalty: Rate = 1.0  # efficiencies, which divide times
    simulator_comm_penalty: Rate = 1.0
    device_memory_utilization: PositiveFloat = 1.0
    checkpoint_budget: Annotated[float, Field(gt=0, le=1)] = 1.0  # the budget= that training will use


class Colocation(Record):
    """A rule that keeps layers together if their names match in a prefix, or up to a delimiter."""

    prefix_length: PositiveInt | None = None
    delimiter: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.prefix_length is None) == (self.delimiter is None):
            raise ValueError("give either prefix_length or delimiter")
        return self

    def key(self, name: str) -> str:
        return name.partition(self.delimiter)[0] if self.delimiter else name[: self.prefix_length]


class BenchmarkOptions(Record):
    """How a search times real training steps."""

    model_type: str | None = None  # Exprimo picks a hand-written model by it; perfkit builds the net itself.
    batches: PositiveInt = 50
    drop_batches: NonNegativeInt = 1
    lr: PositiveFloat = 0.01
    device_map: dict[NonNegativeInt, str] | list[str] | None = None
    gpu_memory_limit: PositiveFloat | None = None  # 10**9 bytes
    verbose: bool = False


class SharedOptions(Record):
    """The search options that apply to every optimizer."""

    allow_cpu: bool = True
    colocation_groups: list[list[str]] = Field(default_factory=list)
    colocation_heuristic: Colocation | None = None
    n_threads: Annotated[int, Field(ge=-1)] = -1
    score_save_period: Period = None
    benchmarking_function: BenchmarkOptions | None = None
