"""`PlacementStrategy`, apart from the Lightning package that it serves."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from perfkit._torch.features import require
from perfkit.errors import PerfkitError
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.patches import Patches
from perfkit.runtime.placement.assignment import Assignment, assign, assign_plan
from perfkit.runtime.placement.clipping import clip_by_norm
from perfkit.runtime.placement.devices import CPU, can_autocast
from perfkit.runtime.placement.placed_model import PlacedModel
from perfkit.runtime.placement.weights import move_optimizer_state
from perfkit.runtime.tensors import shapes_in, storages_of
from perfkit.training.checkpointing.growth import growth
from perfkit.training.run_log import RunLog
from perfkit.training.strategies.placement_log import log_plan, log_search
from perfkit.training.strategies.placement_request import DeviceName, PlacementSource, read_request
from perfkit.training.strategies.pruning import keep_rewinds_plain
from perfkit.training.strategies.signals import DeferredSignals

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.strategies import SingleDeviceStrategy as _Strategy
else:
    _Strategy = object

_AUTOCAST_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_OUTGROWN = 1.5  # A first batch this much larger than a resumed plan's was not meant by it.


class PlacementMixin(_Strategy):
    """Trains one model over several devices, in one process, with no change to the model.

    Args:
        placement: "auto" to search for the fastest placement that fits; a mapping from module name
            to device, where children inherit and "" is the whole model; or a plan, its path or its
            `runs:/` URI.
        devices: The devices that a search may use, or that stand in for a plan's own. By default,
            the trainer's.
    """

    strategy_name = "placement"

    def __init__(
        self, placement: PlacementSource = "auto", *, devices: Sequence[DeviceName] | int | None = None
    ) -> None:
        require("PlacementStrategy")
        self._request = read_request(placement, devices)
        super().__init__(device=CPU)
        self.plan: PlacementPlan | None = self._request.plan
        self.parallel_devices: list[torch.device] | None = None  # The trainer fills it in.
        self._assignment: Assignment | None = None
        self._devices: list[torch.device] = []
        self._placed: PlacedModel | None = None
        self._searched: tuple[LightningModule, PlacementPlan] | None = None
        self._resumed: PlacementPlan | None = None  # until the first batch
        self._must_search = self._batch_lags = False
        self._log: RunLog | None = None
        self._plan_is_logged = False
        self._patches = Patches()
        self._signals: DeferredSignals | None = None

    @property
    def root_device(self) -> torch.device:
        if self._assignment is not None:
            return self._assignment.root_device
        return (self._request.mapping or {}).get(ROOT) or self._candidate_devices()[0]

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _trainer_devices(self) -> list[torch.device]:
        """What `Trainer(accelerator=..., devices=...)` chose."""
        return [device if device.type != "cpu" else CPU for device in self.parallel_devices or [CPU]]

    def _candidate_devices(self) -> list[torch.device]:
        return list(dict.fromkeys(self._request.devices or self._trainer_devices()))

    def setup_environment(self) -> None:
        # An accelerator refuses a device of any kind but its own.
        kind = self._trainer_devices()[0].type
        mapping = self._request.mapping
        used = self._candidate_devices() if mapping is None else [self.root_device, *mapping.values()]
        if self.accelerator and (own := [device for device in used if device.type == kind]):
            self.accelerator.setup_device(own[0])

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Lightning would build the whole model on the root device, which may not hold it.
        with super().tensor_init_context(empty_init), CPU:
            yield

    def setup(self, trainer: Trainer) -> None:
        """Lightning's own, except that optimizer state goes beside its parameter and not to the root."""
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        self.model = self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        move_optimizer_state(self.optimizers)
        self._log, self._signals = RunLog(trainer), self._signals or DeferredSignals(trainer)
        keep_rewinds_plain(trainer, self._trainer_devices()[0], self._patches)
        plugin = self.precision_plugin
        if type(plugin).clip_grad_by_norm.__qualname__ == "Precision.clip_grad_by_norm":  # not the user's own
            self._patches.wrap(plugin, "clip_grad_by_norm", self._clip_by_norm)

    def _clip_by_norm(self, _replaced: object, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
        clip_by_norm(self.precision_plugin.main_params(optimizer), clip_val)

    def model_to_device(self) -> None:
        request, devices = self._request, self._candidate_devices()
        self._must_search = request.mapping is None and self._module.trainer.state.fn == "fit"
        if self._searched and self._searched[0] is self._module and self._module.trainer.state.fn != "fit":
            self._place_as_planned(self._searched[1])
        elif self._must_search and self._resumed is not None:
            self._place_as_planned(self._resumed)
            self._searched, self._must_search = (self._module, self._resumed), False
        elif request.mapping is not None and request.plan is None:
            self._place(assign(self._module, request.mapping, devices[0]))
        elif request.mapping is not None:
            self._place(assign_plan(self._module, request.mapping), None if request.devices else request.plan)
        else:
            from perfkit.training.strategies.auto_placement import first_assignment  # numba is slow to import

            self._check_precision(devices)
            self._place(first_assignment(self._module, devices, self._must_search))

    def _place_as_planned(self, plan: PlacementPlan) -> None:
        mapping = {name: torch.device(plan.devices[index]) for name, index in plan.placement.items()}
        self._place(assign_plan(self._module, mapping), plan)

    def _search(self, batch: Any, batch_idx: int) -> None:
        from perfkit.training.strategies import auto_placement

        trainer, devices = self._module.trainer, self._candidate_devices()

        def move_to_host() -> Any:
            self._place(assign(self._module, {}, CPU))
            return _on(CPU, batch)

        with self._autocast([*devices, CPU]):
            step = auto_placement.trace_where_it_fits(trainer, batch, batch_idx, move_to_host)
        traced_under = self._assignment
        assert traced_under is not None
        move_to_host()
        found = auto_placement.find_placement(trainer, step, traced_under, devices, self._compute_dtype())
        self._place_as_planned(found.plan)
        self._searched, self._must_search = (self._module, found.plan), False
        logging.getLogger("perfkit").info("%s", found.plan)
        if self._log is not None:
            log_search(self._log, found)

    def _place(self, assignment: Assignment, plan: PlacementPlan | None = None) -> None:
        """Moves the live model and its optimizer state. Call it between steps."""
        self._check_precision(assignment.devices)
        self._placed = self._placed or PlacedModel(self._module)
        self._batch_lags |= self._assignment is not None and assignment.root_device != self.root_device
        self._placed.apply(assignment, self.optimizers)
        self._assignment, self._devices = assignment, assignment.devices
        _tell_modules(assignment.modules())
        self.plan = plan or self._describe(assignment)
        self._plan_is_logged = False

    def _describe(self, assignment: Assignment) -> PlacementPlan:
        devices = list(dict.fromkeys([*(self._request.devices or ()), *assignment.devices]))
        layers = {ROOT: assignment.root_device} | assignment.layers()
        return PlacementPlan(
            model=type(self._module).__name__,
            devices=[str(device) for device in devices],
            placement={name: devices.index(device) for name, device in layers.items()},
        )

    def _compute_dtype(self) -> torch.dtype:
        weight = next(self._module.parameters(), torch.zeros(()))
        return _AUTOCAST_DTYPES.get(self.precision_plugin.precision, weight.dtype)

    def _has_precision(self, device: torch.device) -> bool:
        dtype = _AUTOCAST_DTYPES.get(self.precision_plugin.precision)
        return dtype is None or can_autocast(device, dtype)

    def _check_precision(self, devices: list[torch.device]) -> None:
        precision = self.precision_plugin.precision
        for device in devices:
            if not self._has_precision(device):
                raise PerfkitError(
                    f"precision={precision!r} needs autocast, which {device} does not have. "
                    'Use precision="32-true" or "bf16-true", or leave that device out.'
                )

    def _autocast(self, devices: Iterable[torch.device] | None = None) -> ExitStack:
        """Lightning switches autocast on for one kind of device only."""
        stack = ExitStack()
        if dtype := _AUTOCAST_DTYPES.get(self.precision_plugin.precision):
            for kind in {device.type for device in devices or self._devices}:
                stack.enter_context(torch.autocast(kind, dtype=dtype, cache_enabled=False))
        return stack

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        resumed, self._resumed = self._resumed, None
        if self._must_search or (
            resumed and growth(shapes_in(batch), resumed.input_shapes).linear > _OUTGROWN
        ):
            self._search(batch, batch_idx)
        if not self._plan_is_logged and self.plan is not None and self._log is not None:
            self.plan = self.plan.model_copy(
                update={"input_shapes": self.plan.input_shapes or shapes_in(batch)}
            )
            self._plan_is_logged = True
            log_plan(self._log, self.plan)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        self._batch_lags = False
        return super().batch_to_device(batch, device, dataloader_idx)

    def _at_root(self, batch: Any) -> Any:
        """The root may have moved since the batch arrived."""
        return _on(self.root_device, batch) if self._batch_lags else batch

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            return super().training_step(*self._at_root(args), **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            return super().predict_step(*args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        trainer = self._module.trainer
        if self._request.mapping is None and trainer.state.fn == "fit" and self._placed is None:
            from perfkit.training.strategies.placement_state import plan_in  # numba is slow to import

            self._resumed = plan_in(checkpoint, trainer, self._candidate_devices())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
        move_optimizer_state(self.optimizers)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _on_cpu(super().lightning_module_state_dict())

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """No tensor of a checkpoint is on a device, so it loads on any machine."""
        if self._request.mapping is None and self._searched and self._searched[0] is self._module:
            from perfkit.training.strategies.placement_state import note_of

            checkpoint = checkpoint | note_of(self._searched[1], self._module.trainer)
        super().save_checkpoint(_on_cpu(checkpoint), filepath, storage_options)

    def teardown(self) -> None:
        """Lightning's own would move a model that was refused, and replace parameters as it moves them."""
        placed, self._placed, self._assignment, self._resumed = self._placed, None, None, None
        self._patches.undo()
        signals, self._signals = self._signals, None
        if signals is not None:
            signals.close()
        if placed is not None:
            placed.release(self.optimizers)
        if self.lightning_module is not None:
            _tell_modules((module, CPU) for module in self.lightning_module.modules())
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


def _tell_modules(homes: Iterable[tuple[nn.Module, torch.device]]) -> None:
    """Sets `LightningModule.device`, which only a move of the whole module would."""
    for module, device in homes:
        if "_device" in vars(module) and hasattr(module, "training_step"):
            vars(module)["_device"] = device


def _on(device: torch.device, data: Any) -> Any:
    """Tensors, and whatever else has a `to`, such as a graph batch."""
    return apply_to_collection(data, _Movable, lambda item: item.to(device), allow_frozen=True)


def _on_cpu(data: Any) -> Any:
    """A tied weight is stored once, also in a callback's copy of the model."""
    copies: dict[tuple[Any, ...], Tensor] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor.cpu()
        storages = tuple(storages_of(tensor))
        key = storages or id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.cpu()
        return copies[key]

    return apply_to_collection(data, Tensor, copy_of, allow_frozen=True)


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...
