"""Reads Exprimo's run configs: what to place, on which devices, and how to search."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from perfkit.errors import PerfkitError
from perfkit.formats.files import Model, Record, read_json, validate
from perfkit.formats.names import nearest_names
from perfkit.formats.run_config import SharedOptions, SimulatorOptions

# These are safe to ignore: they only choose what Exprimo prints or shows.
DISPLAY_OPTIONS = frozenset(
    {"verbose", "print_diversity", "print_event_trace", "print_memory_usage", "plot_save_path"}
    | {"plot_event_trace", "plot_fitness_history", "show_score_plot"}
)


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
    """A run config: the net, the devices, the optimizer and their options."""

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
    """Validates options. For an unknown one it suggests the nearest names, including those of `others`."""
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
