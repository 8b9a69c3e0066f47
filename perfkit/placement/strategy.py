"""`PlacementStrategy`, as a mixin that serves both Lightning packages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from perfkit._torch.features import require
from perfkit.core.devices import CPU
from perfkit.core.trees import shapes_in
from perfkit.core.weights import move_optimizer_state, on_host
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.memory.growth import growth
from perfkit.patches import Patches
from perfkit.placement import saved_placement
from perfkit.placement.assignment import assign, assign_plan
from perfkit.placement.live_placement import LivePlacement
from perfkit.placement.request import DeviceName, PlacementSource, read_request
from perfkit.trainer.clipping import LocalNorm, use_total_norm
from perfkit.trainer.plan_log import log_placement
from perfkit.trainer.protocols import HasPlan, HasSettings, SupportsTuning, TunableStrategy
from perfkit.trainer.pruning import keep_rewinds_plain
from perfkit.trainer.run_log import RunLog
from perfkit.trainer.signals import DeferredSignals

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.strategies import SingleDeviceStrategy as _Strategy
else:
    _Strategy = object

_OUTGROWN = 1.5  # A resumed fit searches again if its first batch is this much larger than the plan's.


class PlacementMixin(HasPlan, HasSettings, SupportsTuning, _Strategy):
    """Trains one model over several devices, in one process, with no change to the model.

    Args:
        placement: "auto" to search for the fastest placement that fits; a mapping from module name
            to device, where children inherit and "" is the whole model; or a plan, its path or its
            `runs:/` URI.
        devices: The devices that a search may use, or that replace a plan's own. By default,
            the trainer's.
    """

    strategy_name = "placement"

    def __init__(
        self, placement: PlacementSource = "auto", *, devices: Sequence[DeviceName] | int | None = None
    ) -> None:
        require("PlacementStrategy")
        self._request = read_request(placement, devices)
        super().__init__(device=CPU)
        self.parallel_devices: list[torch.device] | None = None  # The trainer fills it in.
        self._plan = self._request.plan
        self._live: LivePlacement | None = None
        self._searched: tuple[LightningModule, PlacementPlan] | None = None
        self._resumed: PlacementPlan | None = None  # until the first batch
        self._log: RunLog | None = None
        self._until_teardown: ExitStack | None = None

    @property
    def plan(self) -> PlacementPlan | None:
        """The current placement, or the last one."""
        return (self._live and self._live.plan) or self._plan

    @plan.setter
    def plan(self, plan: PlacementPlan | None) -> None:
        self._plan = plan

    @property
    def root_device(self) -> torch.device:
        if self._live is not None and self._live.assignment is not None:
            return self._live.assignment.root_device
        return (self._request.mapping or {}).get(ROOT) or self._candidate_devices()[0]

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _active(self) -> LivePlacement:
        if self._live is None:
            precision = self.precision_plugin.precision
            self._live = LivePlacement(self._module, precision, self._request.devices or ())
        return self._live

    def _run_settings(self) -> Mapping[str, object]:
        return {"request": self._request}

    def _trainer_devices(self) -> list[torch.device]:
        """Returns what `Trainer(accelerator=..., devices=...)` chose."""
        return [device if device.type != "cpu" else CPU for device in self.parallel_devices or [CPU]]

    def _candidate_devices(self) -> list[torch.device]:
        return list(dict.fromkeys(self._request.devices or self._trainer_devices()))

    # Setting up.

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
        """Sets up as Lightning does, but puts optimizer state beside its parameter, not on the root."""
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        self.model = self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        move_optimizer_state(self.optimizers)
        self._log = RunLog(trainer)
        if self._until_teardown is None:
            self._until_teardown, patches = ExitStack(), Patches()
            self._until_teardown.callback(DeferredSignals(trainer).close)
            self._until_teardown.callback(patches.undo)
            keep_rewinds_plain(trainer, self._trainer_devices()[0], patches)
            use_total_norm(patches, _norm_across_devices)

    def model_to_device(self) -> None:
        request, live, module = self._request, self._active, self._module
        devices, is_fit = self._candidate_devices(), module.trainer.state.fn == "fit"
        live.awaits_search = request.mapping is None and is_fit
        if self._searched and self._searched[0] is module and not is_fit:
            live.place_as_planned(self._searched[1])
        elif live.awaits_search and self._resumed is not None:
            live.place_as_planned(self._resumed)
            self._keep(self._resumed)
        elif request.mapping is not None and request.plan is None:
            live.place(assign(module, request.mapping, devices[0]))
        elif request.mapping is not None:
            live.place(assign_plan(module, request.mapping), None if request.devices else request.plan)
        else:
            from perfkit.placement.auto import first_assignment  # numba is slow to import

            live.check_precision(devices)
            live.place(first_assignment(module, devices, is_fit))

    def _keep(self, plan: PlacementPlan) -> None:
        """Remembers a search's or the tuner's placement, for checkpoints and for later stages."""
        live = self._active
        live.plan, live.awaits_search, self._searched = plan, False, (self._module, plan)

    def tunable(self) -> TunableStrategy:
        from perfkit.placement.tuning import TunablePlacement  # numba is slow to import

        live, offered = self._active, self._candidate_devices()
        if self._request.mapping is not None:
            # The trainer falls back on the CPU unasked, and a mapping that wants it names it.
            offered = [device for device in offered if self._request.devices or device != CPU] + live.devices
        devices = [device for device in dict.fromkeys(offered) if live.has_precision(device)]
        return TunablePlacement(self._module.trainer, live, devices, self._keep)

    # Batches.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        live, resumed, self._resumed = self._active, self._resumed, None
        assert self._log is not None
        if live.awaits_search or (
            resumed and growth(shapes_in(batch), resumed.input_shapes).linear > _OUTGROWN
        ):
            from perfkit.placement import auto

            trainer = self._module.trainer
            self._keep(auto.search(trainer, live, self._candidate_devices(), batch, batch_idx, self._log))
        if not live.is_logged and live.plan is not None:
            shapes = live.plan.input_shapes or shapes_in(batch)
            live.plan, live.is_logged = live.plan.model_copy(update={"input_shapes": shapes}), True
            log_placement(self._log, live.plan)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._live is not None:
            self._live.batch_lags = False
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.autocast():
            return super().training_step(*self._active.at_root(args), **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.autocast():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.autocast():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._active.autocast():
            return super().predict_step(*args, **kwargs)

    # Checkpoints.

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        trainer = self._module.trainer
        if self._request.mapping is None and trainer.state.fn == "fit" and self._live is None:
            self._resumed = saved_placement.plan_in(checkpoint, trainer, self._candidate_devices())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
        move_optimizer_state(self.optimizers)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return on_host(super().lightning_module_state_dict())

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Saves the checkpoint with all its tensors on the CPU, so that it loads on any machine."""
        if self._request.mapping is None and self._searched and self._searched[0] is self._module:
            checkpoint = checkpoint | saved_placement.entry_for(self._searched[1], self._module.trainer)
        super().save_checkpoint(on_host(checkpoint), filepath, storage_options)

    def teardown(self) -> None:
        """Moves the model back to the CPU, and removes perfkit's hooks.

        Lightning's own teardown would also move a model that was refused, and would replace its parameters.
        """
        self._plan, live, self._live, self._resumed = self.plan, self._live, None, None
        stack, self._until_teardown = self._until_teardown, None
        if stack is not None:
            stack.close()
        if live is not None:
            live.release()
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


def _norm_across_devices(gradients: list[Tensor], order: float, local_norm: LocalNorm) -> Tensor:
    """Returns the total norm, bit for bit as on one device. torch would sum device by device."""
    if len({gradient.device for gradient in gradients}) < 2:
        return local_norm(gradients)
    norms = [torch.linalg.vector_norm(gradient, order).to(gradients[0].device) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms), order)
