"""What the hooks ask before each batch: under which plan it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from perfkit._torch.compiler import forget_compiled_code
from perfkit.core.oom import is_out_of_memory
from perfkit.core.snapshot import reachable
from perfkit.core.storages import distinct_storages
from perfkit.errors import PerfkitError
from perfkit.formats.memory_plan import Mix, Technique
from perfkit.measure.memory import bytes_by_device, state_tensors
from perfkit.memory import plan_log
from perfkit.memory.buffer_copies import bytes_of_copies
from perfkit.memory.controller import Controller, TrainingContext
from perfkit.memory.dry_runs import LeanDryRun
from perfkit.memory.limits import StepLimits
from perfkit.memory.path_variety import PathVariety
from perfkit.memory.request import CheckpointingRequest, CheckpointingResults
from perfkit.memory.sparse_gradients import SparseGradients
from perfkit.memory.techniques.applied import AppliedMix
from perfkit.memory.verification import MixDryRun, verify
from perfkit.trainer.batches import evident_batch_size
from perfkit.trainer.packages import has_torch_profiler
from perfkit.trainer.remedies import memory_remedies
from perfkit.trainer.run_log import RunLog


@dataclass(frozen=True)
class FitSetting:
    """One fit, or one trial of Lightning's Tuner."""

    trainer: Any
    request: CheckpointingRequest
    results: CheckpointingResults
    log: RunLog
    in_trial: bool
    in_search: bool  # for a batch size


class FitPlans(ABC):
    """The plans of one fit. `controller` and `applied` are those of the batch that was prepared last."""

    controller: Controller

    def __init__(self, setting: FitSetting, dry_run: LeanDryRun) -> None:
        self._setting, self._trainer, self._results = setting, setting.trainer, setting.results
        self._log = setting.log
        self._batch_size = evident_batch_size(dry_run.batch, setting.trainer)
        self.applied = AppliedMix(setting.trainer, Mix())
        self.communicates = setting.trainer.world_size > 1  # until a dry run shows otherwise
        self.made_dry_runs = False  # for this batch
        self._must_verify = setting.request.verify and not setting.in_trial
        self.sparse_gradients, self._variety = SparseGradients(setting.trainer), PathVariety()
        self._epoch, self._held_bytes = -1, Counter[str]()
        if not setting.in_trial:
            self._log.log_params(setting.request.params())

    @abstractmethod
    def prepare(self, dry_run: LeanDryRun) -> None:
        """Plans for this batch, if need be. It may be called again for one batch."""

    def after_update(self) -> None:
        self.applied.after_update()

    def end_fit(self) -> None:  # noqa: B027
        """All ranks call it, before `close`, unless the fit has failed."""

    def learn_from(self, dry_run: LeanDryRun) -> None:
        """Traces the batch that has just run, if dry runs are in use."""
        if self.controller.learns_in_dry_runs and not self.communicates:
            self.prepare(dry_run)

    def bar(self, technique: Technique, why: str) -> None:
        """Does without a technique from the next `prepare` on."""
        raise NotImplementedError

    def go_leaner(self, dry_run: LeanDryRun | None) -> bool:
        """Takes a plan that needs less memory than the last step's. False if there is none."""
        return self.controller.go_leaner()

    def go_back(self, batch: Any) -> bool:
        """Returns to the plan from before an OOM, if there is room for it now."""
        if has_room := self.controller.has_room_for_its_plan(batch):
            self.controller.go_back()
        return has_room

    def close(self) -> None:
        self.applied.close()
        if hasattr(self, "controller") and self.controller.replanner.compiler_budget is not None:
            forget_compiled_code()

    def _new_controller(self, limits: StepLimits, *listeners: Callable[..., None]) -> Controller:
        trainer, wrapper = self._trainer, self._trainer.strategy.model
        context = TrainingContext(
            trainer.lightning_module,
            lambda: trainer.optimizers,
            has_buckets=isinstance(wrapper, DistributedDataParallel) and not wrapper.gradient_as_bucket_view,
            processes=max(1, trainer.world_size // trainer.num_nodes),
            can_measure=not has_torch_profiler(trainer),
            held_bytes=lambda: self._held_bytes,
            sparse_gradients=self.sparse_gradients,
            variety=self._variety,
            remedies=lambda nbytes: memory_remedies(trainer, self._batch_size, nbytes),
        )
        return Controller(limits, context, *listeners)

    def _limits(self) -> StepLimits:
        setting = self._setting
        return StepLimits(setting.request.budget, not setting.in_trial, setting.in_search)

    def _callbacks_hold_more(self) -> bool:
        """Counts what callbacks hold, once an epoch, and returns whether that calls for a new plan."""
        trainer, limit = self._trainer, self._setting.request.budget.max_bytes
        if self._epoch == trainer.current_epoch:
            return False
        self._epoch = trainer.current_epoch
        held = held_by_callbacks(trainer) + bytes_of_copies(trainer.lightning_module)
        has_grown = limit is not None and any(
            size > limit / 200 for size in (held - self._held_bytes).values()
        )
        if has_grown or not self._held_bytes:
            self._held_bytes = held
        return has_grown

    def _verify(self, dry_run: LeanDryRun) -> None:
        if self._must_verify:
            self._must_verify, mix = False, self.applied.mix
            is_changed = mix.tiled_loss or mix.microbatch_rows
            under_mix = (
                MixDryRun(self._trainer, dry_run.args, self.applied, self.controller) if is_changed else None
            )
            with dry_run.outer_state_restored():
                found = self._results.verification = verify(self.controller, dry_run.ordinary(), under_mix)
            plan_log.report_verification(self._trainer, self._log, found, mix.exactness == "bit-identical")


def held_by_callbacks(trainer: Any) -> Counter[str]:
    """Returns the bytes that callbacks hold on the model's devices, such as averaged weights."""
    module = trainer.lightning_module
    others = [vars(each) for each in trainer.callbacks if not type(each).__module__.startswith("perfkit.")]
    found = reachable(others)
    tensors = [item for item in found if isinstance(item, Tensor)]
    tensors += [tensor for item in found if isinstance(item, nn.Module) for tensor in state_tensors(item, ())]
    gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
    counted = distinct_storages([*state_tensors(module, trainer.optimizers), *gradients])
    known, devices = set(map(id, counted)), {storage.device for storage in counted}
    return bytes_by_device(
        s for s in distinct_storages(tensors) if id(s) not in known and s.device in devices
    )


def is_dry_runs_fault(error: Exception) -> bool:
    """Whether the real step may not fail as a lean dry run did. If it does, it raises the error itself."""
    return not isinstance(error, PerfkitError) and not is_out_of_memory(error)
