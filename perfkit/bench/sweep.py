"""A sweep measures each layer at each batch size, in each variant."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from perfkit.bench.layers import LAYERS, Builder, builder_of
from perfkit.bench.turns import take_turns
from perfkit.bench.variants import Variant, quick_variants, variant_named
from perfkit.bench.worker_pool import ProcessPool, WorkerPool
from perfkit.bench.workload import Workload, rank_shares
from perfkit.core.devices import parse_device
from perfkit.formats.bench_config import Settings, SweepConfig
from perfkit.formats.bench_results import BenchmarkResult, Case
from perfkit.formats.files import validate


class Sweep:
    """Builds and measures the cases of one config."""

    def __init__(self, config: SweepConfig, source: str) -> None:
        """Checks the config before anything runs, and fills in its defaults as `self.config`."""
        usual_device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = parse_device(config.device or usual_device, f"{source}: device")
        self._threads = config.threads or max(1, torch.get_num_threads() // config.ranks)
        filled = {
            "layers": config.layers or list(LAYERS),
            "variants": config.variants or quick_variants(),
            "device": str(self.device),
            "threads": self._threads,
        }
        self.config = config = validate(SweepConfig, config.model_dump() | filled, source)
        self._builders = {
            name: builder_of(name, options, f"{source}: layers.{name!r}")
            for name, options in (config.layers or {}).items()
        }
        self._variants = {
            name: [variant_named(step, f"{source}: variants.{name!r}") for step in steps]
            for name, steps in (config.variants or {}).items()
        }

    def groups(self) -> list[tuple[str, int]]:
        """Returns each layer at each batch size. A group's variants are measured together."""
        return [(layer, size) for layer in self._builders for size in self.config.batch_sizes]

    def workers(self) -> ProcessPool:
        return ProcessPool(self.config.ranks, self.device, self._threads)

    def measure(self, pool: WorkerPool, layer: str, batch_size: int) -> list[Case]:
        config = self.config
        make = partial(_make, self._builders[layer], rank_shares(batch_size, config.ranks), config.input_grad)
        makers = {name: partial(make, steps) for name, steps in self._variants.items()}
        settings = Settings(**config.model_dump(include=set(Settings.model_fields)))
        case = partial(Case, layer=layer, batch_size=batch_size)
        return [
            case(variant=name, result=outcome)
            if isinstance(outcome, BenchmarkResult)
            else case(variant=name, status=outcome.status, reason=str(outcome))
            for name, outcome in take_turns(pool, makers, settings).items()
        ]


def _make(
    build: Builder,
    shares: Sequence[int],
    input_grad: bool,
    steps: Sequence[Variant],
    rank: int,
    device: torch.device | None,
) -> Workload:
    workload = build(shares[rank]).to(device)
    if input_grad:
        for tensor in workload.input_tensors():
            tensor.requires_grad_(tensor.is_floating_point())
    for step in steps:
        workload = step(workload)
    return workload
