"""`ActivationCheckpointing`'s plans: recompute, and nothing else."""

from __future__ import annotations

from typing import Any

from perfkit._torch.compiler import forget_compiled_code
from perfkit._torch.features import COMPILED_CHECKPOINTING, require
from perfkit.core.modules import is_compiled
from perfkit.core.trees import shapes_in
from perfkit.formats.checkpoint_plan import CheckpointPlan
from perfkit.formats.sizes import MIB
from perfkit.memory import plan_log
from perfkit.memory.compiled import fit_compiled_code
from perfkit.memory.dry_runs import LeanDryRun, settle, survey_of
from perfkit.memory.fit_plans import FitPlans, FitSetting, is_dry_runs_fault
from perfkit.memory.plans import check_made_for, differences
from perfkit.memory.replanning import NewPlan
from perfkit.trainer.batches import evident_batch_size


class RecomputePlans(FitPlans):
    """Learns from the real steps. Under `max_memory` it learns from dry runs, which stay below the limit."""

    def __init__(self, setting: FitSetting, dry_run: LeanDryRun) -> None:
        super().__init__(setting, dry_run)
        trainer, request, model = setting.trainer, setting.request, setting.trainer.lightning_module
        if is_compiled(model):
            require(COMPILED_CHECKPOINTING)
        self._callbacks_hold_more()
        listeners = () if setting.in_trial else (self._on_plan, self._on_measured)
        self.controller = controller = self._new_controller(self._limits(), *listeners)
        if (stored := self._stored_plan(dry_run.batch)) is not None:
            controller.adopt(stored, fixed=stored is request.given)
            if stored.compiler_budget is not None:
                forget_compiled_code()
            if not setting.in_trial:
                self._results.plan = stored
                plan_log.log_plan(self._log, stored, trainer.global_step)
        elif is_compiled(model) and not dry_run.ordinary().unsupported_reason():
            fit_compiled_code(controller, dry_run.ordinary())
        self._verify(dry_run)
        self._wants_dry_runs = request.budget.max_bytes is not None and not dry_run.unsupported_reason()
        has_sparse = any(getattr(module, "sparse", None) is True for module in model.modules())
        if self._wants_dry_runs and (trainer.world_size > 1 or has_sparse):
            survey, share = survey_of(dry_run, self._batch_size)
            self.communicates &= survey.communicates
            self.sparse_gradients.learn(survey.sparse_gradients, share, dry_run.batch)

    def prepare(self, dry_run: LeanDryRun) -> None:
        controller, self.made_dry_runs = self.controller, False
        if self._callbacks_hold_more():
            controller.cache.retraces.ask_for_one()
        controller.learns_in_dry_runs = self._wants_dry_runs
        if self._wants_dry_runs:
            try:
                self.made_dry_runs = settle(controller, dry_run, in_lockstep=self.communicates)
            except Exception as error:
                if not is_dry_runs_fault(error):
                    raise
                self._wants_dry_runs = controller.learns_in_dry_runs = False
            # Later, a rank could not know when the others need one.
            self._wants_dry_runs &= not self.communicates
        if not self._setting.in_trial and controller.plan is not None:
            self._results.plan = controller.plan
        if controller.is_planning:
            self._batch_size = evident_batch_size(dry_run.batch, self._trainer)

    def _stored_plan(self, batch: Any) -> CheckpointPlan | None:
        request, resumed, model = self._setting.request, self._results.resumed, self._trainer.lightning_module
        if request.given is not None:
            check_made_for(request.given, model, shapes_in(batch))
            return request.given
        if resumed is None or self._setting.in_trial or differences(resumed, model):
            return None
        if request.budget.fits_available_memory:  # That may be more or less now.
            room = self.controller.headroom_for(batch).tightest()
            is_needless = resumed.activation_bytes < resumed.plain_activation_bytes <= room
            if is_needless or resumed.activation_bytes > room:
                return None
        return resumed

    def _on_plan(self, new: NewPlan) -> None:
        trainer, self._results.plan = self._trainer, new.plan
        plan_log.log_plan(self._log, new.plan, trainer.global_step, new)
        if self._batch_size and trainer.loggers and trainer.is_global_zero:
            plan_log.log_largest_batches(self._log, new, self._batch_size, trainer.global_step)

    def _on_measured(self, nbytes: int) -> None:
        self._log.log_metrics({"checkpoint/measured_activation_mib": nbytes / MIB}, self._trainer.global_step)
