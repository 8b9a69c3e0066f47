"""Trains a command's MODEL under a saved placement, and times its batches."""

from __future__ import annotations

import gc
import os
from importlib import import_module
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from perfkit.core.devices import CPU, parse_device, synchronize
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.formats.run_config import BenchmarkOptions, SimulatorOptions
from perfkit.measure.memory import MemoryMeter
from perfkit.measure.step_clock import StepClock
from perfkit.placement.assignment import assign
from perfkit.placement.commands.placement_files import SavedPlacement, read_placement
from perfkit.placement.exprimo.net import Net
from perfkit.placement.exprimo.net_graph import placed_net
from perfkit.placement.exprimo.net_model import NetModel
from perfkit.trainer.model_argument import Classifier, load_model, without_lightnings_advice
from perfkit.trainer.packages import PACKAGES, Callback

DeviceMap = dict[int, torch.device]
_ANY_COUNT = 2**31
_NET_HINT = " For the placements of a net, give its file as MODEL."


def read_device_map(text: str) -> DeviceMap:
    devices: DeviceMap = {}
    for position, entry in enumerate(text.strip().rstrip(",").split(",")):
        index, _, name = (part.strip() for part in entry.rpartition("="))
        if (index and not (index.isdecimal() and len(index) < 10)) or int(index or position) in devices:
            raise PerfkitError(
                f"--device-map: {entry.strip()!r} needs an index of its own, as in 0=cpu,1=cuda:0."
            )
        devices[int(index or position)] = parse_device(name, "--device-map")
    return devices


class _NetTask(LightningModule):
    def __init__(self, net: NetModel) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.net(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=BenchmarkOptions().lr)


class ReplayModel:
    """The MODEL argument of `perfkit replay`.

    It builds a fresh model for each placement, so that all train the same weights on the same batch.
    """

    def __init__(self, name: str, batch_size: int | None) -> None:
        if batch_size is not None and batch_size < 1:
            raise PerfkitError(f"--batch-size is {batch_size}. Give 1 or more.")
        self._name, self._batch_size = name, batch_size
        is_file = name.lower().endswith(".json") or os.path.isfile(name)
        self._net = Net.load(name) if is_file else None
        self._unused = None if is_file else self._load()

    def _load(self) -> tuple[LightningModule, Any]:
        torch.manual_seed(0)
        return load_model(self._name, self._batch_size)

    def build(self, saved: SavedPlacement) -> tuple[LightningModule, Any]:
        if self._net is None:
            made, self._unused = self._unused or self._load(), None
            return made
        torch.manual_seed(0)
        model = NetModel(self._placed_net(saved), self._batch_size or SimulatorOptions().batch_size)
        return _NetTask(model), model.random_batch()

    def _placed_net(self, saved: SavedPlacement) -> Net:
        assert self._net is not None
        return placed_net(
            self._net, read_placement(saved.path, list(self._net.layers), _ANY_COUNT, of_net=True)
        )

    def plan_of(self, saved: SavedPlacement, device_map: DeviceMap | None) -> PlacementPlan:
        """Returns the saved placement as a plan, with the model's names and this machine's devices."""
        if self._net is None:
            indices = self._by_module(saved)
        else:
            layers: Any = self._placed_net(saved).in_order()
            indices = {f"net.layers.{at}": layer.device for at, layer in enumerate(layers)}
        devices = {index: _device(index, saved, device_map) for index in indices.values()}
        if self._unused is not None:
            try:
                assign(self._unused[0], {name: devices[index] for name, index in indices.items()}, CPU)
            except PerfkitError as error:
                hint = "" if ROOT in indices else _NET_HINT
                raise PerfkitError(f"{saved.path}: {error}{hint}") from None
        names = list(dict.fromkeys(map(str, devices.values())))
        placement = {name: names.index(str(devices[index])) for name, index in indices.items()}
        return PlacementPlan(model=self._name, devices=names, placement=placement)

    def _by_module(self, saved: SavedPlacement) -> dict[str, int]:
        self._unused = self._unused or self._load()
        module, indices = self._unused[0], {}
        for name, index in saved.placement.items():
            if isinstance(index, list):
                raise PerfkitError(f"{saved.path}: {name!r} has a list of devices. Give one.{_NET_HINT}")
            is_torchvisions = isinstance(module, Classifier) and name.partition(".")[0] not in (ROOT, "model")
            indices[f"model.{name}" if is_torchvisions else name] = index
        return indices


def _device(index: int, saved: SavedPlacement, device_map: DeviceMap | None) -> torch.device:
    if device_map is None:
        name = saved.device_names[index] if saved.device_names else f"cuda:{index - 1}" if index else "cpu"
        return parse_device(name, f"{saved.path}: device {index} (choose another with --device-map)")
    if index not in device_map:
        raise PerfkitError(
            f"{saved.path}: it uses device {index}, which --device-map lacks. Add {index}=DEVICE."
        )
    return device_map[index]


class _Stopwatch(Callback):
    """Times each batch. With a limit, it also checks the peak memory of the batch at `metered_at`."""

    def __init__(self, devices: list[torch.device], metered_at: int | None, limit: int | None) -> None:
        self._devices, self._metered_at, self._limit = devices, metered_at, limit
        self._clock: StepClock[None] = StepClock(devices)
        self._meter: MemoryMeter | None = None
        self.times: list[float] = []

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == self._metered_at:
            self._meter = MemoryMeter(pl_module, trainer.optimizers, batch)
            if not self._meter.start():
                self._meter = None
                raise PerfkitError(
                    "--memory-limit cannot be checked while another torch profiler runs. Stop it."
                )
        self._clock.begin()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        synchronize(self._devices)
        self._clock.end(None)
        self.times += [sum(parts) for _, parts in self._clock.finished(wait=True)]
        meter, self._meter = self._meter, None
        if meter is not None and self._limit is not None:
            peaks = meter.stop().peak_bytes
            own = [peaks[str(device)] for device in self._devices if str(device) in peaks]
            # A device may keep its tensors in another's allocator.
            if max(own or peaks.values()) > self._limit:
                raise torch.OutOfMemoryError("out of memory under --memory-limit")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._meter is not None:
            self._meter.stop_for_trace()


def time_batches(
    replayed: ReplayModel,
    saved: SavedPlacement,
    device_map: DeviceMap | None,
    dropped: int,
    timed: int,
    limit: int | None,
) -> list[float] | None:
    """Returns each timed batch's milliseconds under one placement, or None if it ran out of memory."""
    gc.collect()  # The last trainer holds cycles, and through them device memory.
    plan = replayed.plan_of(saved, device_map)
    module, batch = replayed.build(saved)
    package = next(name for name in PACKAGES if isinstance(module, import_module(name).LightningModule))
    strategies = import_module("perfkit" if package == "pytorch_lightning" else "perfkit.lightning")
    # Only from the second batch on does the peak hold the optimizer's state.
    metered_at = None if limit is None else max(dropped, 1)
    first_timed = dropped if metered_at is None else metered_at + 1
    stopwatch = _Stopwatch([torch.device(name) for name in plan.devices], metered_at, limit)
    batches: Any = [batch] * (first_timed + timed)
    with without_lightnings_advice():
        trainer = import_module(package).Trainer(
            strategy=strategies.PlacementStrategy(plan),
            max_epochs=1,
            limit_val_batches=0,
            callbacks=[stopwatch],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda same: same)
            trainer.fit(module.train(), loader)
        except OOM_TYPES as error:
            if not is_out_of_memory(error):
                raise
            return None
    if len(stopwatch.times) < len(batches):
        raise PerfkitError(
            f"MODEL stopped after {len(stopwatch.times)} of {len(batches)} batches. Return a batch that is "
            "not None, from a module that does not end training early."
        )
    return stopwatch.times[first_timed:]
