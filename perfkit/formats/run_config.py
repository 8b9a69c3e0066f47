"""Exprimo's run configs: what to place, on what, and how to search."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from perfkit.errors import PerfkitError
from perfkit.formats.device_graph import Rate
from perfkit.formats.files import Model, Record, read_json, validate
from perfkit.formats.names import nearest_names

# Nothing is lost by passing these over: they only choose what Exprimo prints or shows.
DISPLAY_OPTIONS = frozenset(
    {"verbose", "print_diversity", "print_event_trace", "print_memory_usage", "plot_save_path"}
    | {"plot_event_trace", "plot_fitness_history", "show_score_plot"}
)
Period = Annotated[int, Field(ge=-1)] | None  # 0, -1 and null all mean never


class SimulatorOptions(Record):
    batches: PositiveInt = 1
    pipeline_batches: PositiveInt = 1  # how many may be in flight
    batch_size: PositiveInt = 128  # for a net; a traced step has its own
    simulator_comp_penalty: Rate = 1.0  # efficiencies, which divide times
    simulator_comm_penalty: Rate = 1.0
    device_memory_utilization: PositiveFloat = 1.0
    checkpoint_budget: Annotated[float, Field(gt=0, le=1)] = 1.0  # the budget= that training will use


class Colocation(Record):
    """Layers stay together whose names agree in their first letters, or up to a delimiter."""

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
    model_type: str | None = None  # Exprimo picks a hand-written model by it; perfkit builds the net itself.
    batches: PositiveInt = 50
    drop_batches: NonNegativeInt = 1
    lr: PositiveFloat = 0.01
    device_map: dict[NonNegativeInt, str] | list[str] | None = None
    gpu_memory_limit: PositiveFloat | None = None  # 10**9 bytes
    verbose: bool = False


class SharedOptions(Record):
    """What holds whichever optimizer runs."""

    allow_cpu: bool = True
    colocation_groups: list[list[str]] = Field(default_factory=list)
    colocation_heuristic: Colocation | None = None
    n_threads: Annotated[int, Field(ge=-1)] = -1
    score_save_period: Period = None
    benchmarking_function: BenchmarkOptions | None = None


class _ConfigFile(Record):
    net_path: str
    device_graph_path: str
    optimizer: str = "auto"
    optimizer_args: dict[str, Any] = Field(default_factory=dict)
    log_dir: str | None = None
    benchmark_solution: bool = False
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class RunConfig:
    source: str
    net_path: Path | None = None
    device_graph_path: Path | None = None
    optimizer: str = "auto"
    search_options: dict[str, Any] | None = None  # the optimizer's own, which only it can check
    simulator: SimulatorOptions = SimulatorOptions()  # noqa: RUF009
    shared: SharedOptions = SharedOptions()  # noqa: RUF009
    log_dir: Path | None = None
    benchmark_solution: bool = False
    seed: int = 0
    display_options: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> RunConfig:
        return cls.from_data(read_json(path), str(path))

    @classmethod
    def from_data(cls, data: Any, source: str) -> RunConfig:
        if not isinstance(data, dict):
            raise PerfkitError(
                f"{source}: not a run config. Give an object with net_path and device_graph_path."
            )
        file = read_options(_ConfigFile, {k: v for k, v in data.items() if k not in DISPLAY_OPTIONS}, source)
        rest = {key: value for key, value in file.optimizer_args.items() if key not in DISPLAY_OPTIONS}

        def take(kind: type[Model]) -> Model:
            own = {key: rest.pop(key) for key in kind.model_fields if key in rest}
            return validate(kind, own, f"{source}: optimizer_args")

        simulator, shared = take(SimulatorOptions), take(SharedOptions)
        return cls(
            source=source,
            net_path=_find(file.net_path, "net_path", source),
            device_graph_path=_find(file.device_graph_path, "device_graph_path", source),
            optimizer=file.optimizer,
            search_options=rest,
            simulator=simulator,
            shared=shared,
            log_dir=Path(os.path.expanduser(file.log_dir)) if file.log_dir else None,
            benchmark_solution=file.benchmark_solution,
            seed=file.seed,
            display_options=tuple(key for key in (*data, *file.optimizer_args) if key in DISPLAY_OPTIONS),
        )


def read_options(kind: type[Model], options: dict[str, Any], source: str, *others: type[Record]) -> Model:
    """An unknown option is refused with the nearest names, which may also be those of `others`."""
    for key in options:
        if key not in kind.model_fields:
            known = [*kind.model_fields, *(name for other in others for name in other.model_fields)]
            raise PerfkitError(
                f"{source}: unknown option {key!r}. The nearest are {nearest_names(key, known)}."
            )
    return validate(kind, options, source)


def _find(written: str, field: str, config: str) -> Path:
    path, folder = Path(os.path.expanduser(written.strip())), Path(config).expanduser().resolve().parent
    for base in (Path(), folder, *folder.parents):
        if os.path.isfile(base / path):
            return base / path
    raise PerfkitError(
        f"{config}: {field}: {written!r} is not in the working folder, nor in {folder} or its parents. "
        "Correct the path."
    )
