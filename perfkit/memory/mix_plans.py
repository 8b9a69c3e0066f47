"""`MemoryBudget`'s plans: a mix of techniques for each state of the model, with its controller."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from perfkit._torch.compiler import forget_compiled_code
from perfkit._torch.features import COMPILED_CHECKPOINTING, require
from perfkit.core.collector import without_frames
from perfkit.core.modules import has_lazy_layers, is_compiled
from perfkit.core.trees import shapes_in
from perfkit.core.warn import WarnOnce
from perfkit.errors import BudgetError, PerfkitError
from perfkit.formats.memory_plan import MemoryPlan, Mix, Technique
from perfkit.formats.sizes import format_size
from perfkit.measure.memory import trainable_bytes
from perfkit.memory import plan_log
from perfkit.memory.budget import Budget
from perfkit.memory.compiled import fit_compiled_code
from perfkit.memory.controller import Controller
from perfkit.memory.dry_runs import LeanDryRun, settle
from perfkit.memory.explaining import memory_plan, refusal
from perfkit.memory.fit_plans import FitPlans, FitSetting, is_dry_runs_fault
from perfkit.memory.fit_sharding import FitSharding
from perfkit.memory.mix_estimates import UNTILED, MixEstimates
from perfkit.memory.mix_growth import SLACKS, MixGrowth
from perfkit.memory.mix_search import MixChoice, MixSearch, NoBackward
from perfkit.memory.plans import check_made_for, differences
from perfkit.memory.replanning import NewPlan
from perfkit.memory.request import BudgetRequest
from perfkit.memory.techniques import obstacles
from perfkit.memory.techniques.applied import AppliedMix
from perfkit.trainer.batches import evident_batch_size

_WATCHED_STEPS = 2
_STATES_KEPT = 8


@dataclass
class _Planned:
    """A mix in use."""

    mix: Mix
    controller: Controller
    estimates: MixEstimates
    obstacles: dict[Technique, str]
    search: MixSearch | None = None  # None where the real steps teach
    after_watching: Mix | None = None  # It takes over once the first steps have shown no reader of gradients.
    fits: bool = True
    new: NewPlan | None = None  # that has not been logged
    plan: MemoryPlan | None = None


def _costs_nothing(planned: _Planned, budget: Budget) -> bool:
    if (recomputed := planned.controller.plan) is None:  # Only the real steps will tell.
        return budget.fits_available_memory
    return not budget.least and not recomputed.drops and set(planned.mix.techniques) <= {"release_gradients"}


class MixPlans(FitPlans):
    """Searches at the first batch, and again when the model's state changes or the step outgrows its mix."""

    def __init__(self, setting: FitSetting, dry_run: LeanDryRun) -> None:
        super().__init__(setting, dry_run)
        assert isinstance(setting.request, BudgetRequest)
        self._request, self._module = setting.request, setting.trainer.lightning_module
        self._barred: dict[Technique, str] = {}
        self._by_state: dict[Hashable, _Planned] = {}
        self._planned: _Planned | None = None
        self._before_oom: dict[Hashable, _Planned] | None = None
        self._after_oom: Budget | None = None
        self._growth, self._has_trained, self._warn = MixGrowth(), False, WarnOnce()
        self._no_dry_runs, self._was_lazy = dry_run.unsupported_reason(), has_lazy_layers(self._module)
        self._sharding = FitSharding(setting.trainer)
        self._last_search: MixSearch | None = None
        self._keeps_gradients = False
        self._is_stale = False  # whether the next batch needs a new search
        self.controller = self._new_controller(self._limits())
        if is_compiled(self._module):
            require(COMPILED_CHECKPOINTING)

    def bar(self, technique: Technique, why: str) -> None:
        self._barred[technique] = why
        self._by_state.clear()

    def _state(self) -> Hashable:
        trainer = self._trainer
        optimizers = [(id(each), len(each.param_groups)) for each in trainer.optimizers]
        settings = trainer.accumulate_grad_batches, obstacles.clipping_of(trainer), *optimizers
        return self.controller.model_state_key(), settings

    def prepare(self, dry_run: LeanDryRun) -> None:
        started, self.made_dry_runs = time.perf_counter(), False
        for technique, why in self.applied.take_readers().items():
            self.bar(technique, why)
        if self._was_lazy:
            self._was_lazy, self._no_dry_runs = has_lazy_layers(self._module), dry_run.unsupported_reason()
            self._is_stale = not self._was_lazy
        self._is_stale |= self._sharding.follow_the_optimizer()
        if self._callbacks_hold_more() or self._is_stale:
            self._is_stale = False
            self._by_state.clear()
        state = self._state()
        planned = self._by_state.get(state)
        if planned is not None and planned.after_watching and self.applied.steps >= _WATCHED_STEPS:
            planned = self._search(dry_run, planned.search, planned.after_watching)
        planned = self._settled(planned or self._first_for_this_state(dry_run), dry_run)
        self._by_state[state] = planned
        if len(self._by_state) > _STATES_KEPT:
            del self._by_state[next(iter(self._by_state))]
        self._use(planned)
        if self._results.waiting_state is not None:
            self._results.waiting_state.deliver(self._sharding.owns, planned.mix.offload)
            self._results.waiting_state = None
            self._sharding.deal_out()
        if planned.new is not None:
            self._log_plan(planned, time.perf_counter() - started)
        if not self._setting.in_trial and planned.plan is not None:
            self._results.plan = planned.plan
        if not self._has_trained:
            self._verify(dry_run)
        self._has_trained = True

    def _use(self, planned: _Planned) -> None:
        if planned is not self._planned:
            self._planned, self.controller = planned, planned.controller
            runner = planned.search.runner if planned.search else None
            listens = planned.after_watching is not None
            (old := self.applied).close(before=planned.mix)
            may_release = "release_gradients" not in planned.obstacles
            may_release = may_release and obstacles.has_hooks_before_zero_grad(self._trainer)
            updates = planned.estimates.updates
            self.applied = AppliedMix(self._trainer, planned.mix, updates, runner, listens, may_release)
            self.applied.has_released = old.has_released

    def after_update(self) -> None:
        super().after_update()
        self._sharding.after_update()

    def end_fit(self) -> None:
        self._sharding.end_fit()

    def close(self) -> None:
        self._sharding.close()
        super().close()

    # Searching.

    def _first_for_this_state(self, dry_run: LeanDryRun) -> _Planned:
        given, resumed = self._request.given_plan, None if self._has_trained else self._results.resumed
        may_shard = not self._has_trained and not self._sharding.is_on and self._trainer.world_size > 1
        if may_shard and (why := obstacles.why_not_sharded(self._trainer)):
            self._barred["shard_optimizer"], may_shard = why, False
        if may_shard and any(plan is not None and plan.mix.shard_optimizer for plan in (given, resumed)):
            self._sharding.start()
            may_shard = False
        if given is not None:
            return self._adopt(given, dry_run)
        is_of_use = resumed is not None and not differences(resumed.checkpointing, self._module)
        # With no limit of the user's, the memory there is may have changed.
        only = (
            resumed.mix if resumed and is_of_use and not self._request.budget.fits_available_memory else None
        )
        return self._search_with_the_others(dry_run, only) if may_shard else self._search(dry_run, None, only)

    def _search_with_the_others(self, dry_run: LeanDryRun, only: Mix | None) -> _Planned:
        """Shards the optimizer's state if any rank would otherwise pay for its plan, or have none."""
        try:
            planned = self._search(dry_run, None, only)
        except BudgetError as error:
            without_frames(error)
            planned = None
        is_free = planned is not None and _costs_nothing(planned, self._request.budget)
        if not dry_run.max_over_ranks(float(not is_free)) and planned is not None:
            return planned
        self._sharding.start()
        return self._search(dry_run, self._last_search)

    def _can_search(self) -> bool:
        return not self._no_dry_runs and not (self._has_trained and self.communicates)

    def _search(
        self,
        dry_run: LeanDryRun,
        search: MixSearch | None,
        only: Mix | None = None,
        outgrown: MixSearch | None = None,
    ) -> _Planned:
        if not self._can_search() or is_compiled(self._module):
            return self._without_search(dry_run)
        self.made_dry_runs, slack = True, self._growth.slack_for_search_on(dry_run)
        self._batch_size = evident_batch_size(dry_run.batch, self._trainer)
        self._release()
        expects_new_layers = self.controller.cache.retraces.due_for_new_layers > 0
        try:
            is_new = search is None
            search = search or MixSearch(
                self._trainer, dry_run, self._make_controller, self._request.exact, self._barred
            )
            self.communicates, self._last_search = search.survey.communicates, search
            if self._sharding.is_on:
                search.shard(self._sharding.own_share)
            if outgrown is not None:
                search.take_analysis_from(outgrown)
            if self._has_trained and "release_gradients" not in search.obstacles:
                self._release(from_now_on=not search.surely_fits())
                search.must_release = self.applied.has_released
            choice = search.choose(dry_run, slack, only)
        except NoBackward:
            self._is_stale = True
            return self._without_search(dry_run)
        except Exception as error:
            if not is_dry_runs_fault(error):
                raise
            self._no_dry_runs = f"a dry run of the step failed ({type(error).__name__}: {str(error)[:200]})"
            return self._without_search(dry_run)
        if not choice.fits and (
            refused := refusal(choice.estimate, search.obstacles, search.survey.saved_by_functions)
        ):
            self._refuse_or_warn(refused)
        mix, watched = choice.estimate.mix, None
        if (
            is_new
            and mix.step_in_backward
            and not self._has_trained
            and obstacles.has_hooks_between_steps(self._trainer)
        ):
            watched = search.without_step_in_backward(choice, slack)
        planned = self._started(search, watched or choice, slack)
        planned.after_watching = mix if watched else None
        if expects_new_layers:
            planned.controller.cache.retraces.ask_for_new_layers()
        return planned

    def _refuse_or_warn(self, error: BudgetError) -> None:
        if not self._has_trained and self._after_oom is None:
            raise error
        if self._after_oom is None:
            self._warn(f"Training goes on under the plan that needs the least memory. {error}", "unmet")

    def _make_controller(self) -> Controller:
        limits = self._limits()
        if self._after_oom is not None:
            limits = dataclasses.replace(limits, budget=self._after_oom)
        controller = self._new_controller(limits, self._on_plan)
        controller.learns_in_dry_runs, controller.follows_model_state = True, False
        return controller

    def _started(self, search: MixSearch, choice: MixChoice, slack: float) -> _Planned:
        estimate, controller = choice.estimate, choice.controller
        planned = _Planned(
            estimate.mix, controller, search.estimates, search.obstacles, search, fits=choice.fits
        )
        controller.holdings = estimate.holdings
        controller.replanner.first_slack, controller.replanner.may_refuse = slack, False
        controller.replanner.negligible_bytes = estimate.whole_peak(estimate.plain_peaks) // 100
        controller.replanner.stays_silent = not choice.fits
        self._receiver = planned
        controller.start_from(estimate.trace, estimate.planner)
        return planned

    def _without_search(self, dry_run: LeanDryRun) -> _Planned:
        """Returns recompute, with the gradients released where no code mentions them."""
        trainer, found = self._trainer, {**obstacles.obstacles_in(self._trainer), **self._barred}
        why = self._no_dry_runs or ("the step communicates" if self._has_trained else "the model is compiled")
        for technique in ("tiled_loss", "step_in_backward", "microbatches"):
            found.setdefault(technique, why)
        mix = Mix(release_gradients="release_gradients" not in found, shard_optimizer=self._sharding.is_on)
        trainable = trainable_bytes(self._module)
        estimates = MixEstimates(1, trainable, obstacles.why_gradients_stay(trainer) is not None)
        controller = self._make_controller()
        estimates.own_share = self._sharding.own_share
        controller.holdings, controller.learns_in_dry_runs = estimates.holdings(mix, Counter()), False
        controller.replanner.may_refuse = not self._has_trained
        self._receiver = planned = _Planned(mix, controller, estimates, found)
        if is_compiled(self._module) and not self._has_trained and not self._no_dry_runs:
            fit_compiled_code(controller, dry_run.ordinary())
        return planned

    def _adopt(self, given: MemoryPlan, dry_run: LeanDryRun) -> _Planned:
        """Uses a plan as it is, or refuses it if one of its techniques cannot serve this fit."""
        run = dry_run.under(given.mix)
        check_made_for(given.checkpointing, self._module, shapes_in(run.batch))
        planned = (
            self._without_search(dry_run) if not self._can_search() or is_compiled(self._module) else None
        )
        if planned is None:
            search = MixSearch(
                self._trainer, dry_run, self._make_controller, self._request.exact, self._barred
            )
            self.communicates, self.made_dry_runs = search.survey.communicates, True
            search.try_out(dry_run, given.mix)
            planned = _Planned(given.mix, self._make_controller(), search.estimates, search.obstacles, search)
        if unfit := [
            f"{name}, but {why}" for name, why in planned.obstacles.items() if name in given.mix.techniques
        ]:
            raise PerfkitError(
                f"The memory plan uses {unfit[0]}. Give max_memory= in place of plan=, to plan anew."
            )
        # On one rank, there is nothing to shard.
        planned.mix, planned.plan = (
            given.mix.model_copy(update={"shard_optimizer": self._sharding.is_on}),
            given,
        )
        planned.controller.adopt(given.checkpointing, fixed=True)
        if given.checkpointing.compiler_budget is not None:
            forget_compiled_code()
        if not self._setting.in_trial:
            plan_log.log_memory_plan(self._log, given, self._trainer.global_step)
        return planned

    # Keeping to the limit.

    def _settled(self, planned: _Planned, dry_run: LeanDryRun) -> _Planned:
        """Traces and checks the batch in dry runs, and searches again if it has outgrown the mix."""
        for _ in SLACKS:
            controller, self._receiver = planned.controller, planned
            controller.learns_in_dry_runs = planned.search is not None and self._can_search()
            if not controller.learns_in_dry_runs:
                return planned
            run = dry_run.under(planned.mix)
            controller.expect_new_batch()
            if self.communicates:
                self._release()
                self.made_dry_runs |= settle(controller, run, in_lockstep=True)
                return planned
            if not controller.needs_dry_run(run.batch):
                return planned
            self._release(from_now_on=planned.mix.release_gradients)
            self.made_dry_runs = True
            could_release = not planned.mix.release_gradients and "release_gradients" not in planned.obstacles
            if self._growth.settles(controller, dry_run, run, planned.fits, could_release):
                return planned
            planned = self._search(dry_run, None, outgrown=planned.search)
        return planned

    def learn_from(self, dry_run: LeanDryRun) -> None:
        """The optimizer has yet to read the gradients, so the new mix waits for the next batch."""
        if (
            (planned := self._planned) is not None
            and planned.controller.learns_in_dry_runs
            and not self.communicates
        ):
            self._keeps_gradients = True
            try:
                self._by_state[self._state()] = self._settled(planned, dry_run)
            finally:
                self._keeps_gradients = False

    def _release(self, from_now_on: bool = False) -> None:
        """Frees the last step's gradients for the dry runs, if the mix in use does or the next one will."""
        if self._keeps_gradients:
            return
        if from_now_on and (planned := self._planned) and not planned.mix.release_gradients:
            planned.mix, self._planned = planned.mix.model_copy(update={"release_gradients": True}), None
            self._use(planned)
        self.applied.release()

    def go_leaner(self, dry_run: LeanDryRun | None) -> bool:
        """Where recompute can give no more, it searches for a leaner mix, which takes dry runs."""
        if self.controller.go_leaner():
            return True
        planned, budget = self._planned, self._after_oom or self._request.budget
        is_final = budget.least or self._request.given_plan or (planned and not planned.fits)
        if dry_run is None or is_final or not self._can_search() or is_compiled(self._module):
            return False
        plan, self._after_oom = planned and planned.plan, Budget(least=True)
        if plan and self._before_oom is None:  # At first, the step itself gets half of what it had.
            static = sum(plan.plain_parts.get(part, 0) for part in ("weights", "optimizer state", "batch"))
            self._after_oom = Budget(max_bytes=(plan.peak_bytes + static) // 2)
        self._before_oom, self._by_state = (
            self._by_state if self._before_oom is None else self._before_oom,
            {},
        )
        return True

    def go_back(self, batch: Any) -> bool:
        planned = (self._before_oom or self._by_state).get(self._state())
        if planned is not None and not planned.controller.has_room_for_its_plan(batch):
            return False
        self._by_state = self._by_state if self._before_oom is None else self._before_oom
        self._before_oom = self._after_oom = None
        for each in self._by_state.values():
            each.controller.go_back()
        return True

    # Logging.

    def _on_plan(self, new: NewPlan) -> None:
        planned = self._receiver
        planned.new = new
        if planned.search is None:
            planned.estimates.traces[None, UNTILED] = new.trace
        if (
            planned is self._planned and not planned.controller.learns_in_dry_runs
        ):  # A real step has taught it.
            self._log_plan(planned, new.seconds)

    def _log_plan(self, planned: _Planned, seconds: float) -> None:
        new, planned.new = planned.new, None
        assert new is not None
        others = planned.search.for_the_curve() if planned.search else []
        planned.plan = memory_plan(new, planned.mix, planned.estimates, planned.obstacles, others)
        budget, needed = self._request.budget, planned.plan.peak_bytes
        if self._after_oom and budget.max_bytes and needed > budget.max_bytes:  # It was made for a lower one.
            self._warn(
                f"Training goes on under the plan that needs the least memory. It needs "
                f"{format_size(needed)}, which is over {budget}. Raise the limit, or use smaller batches.",
                "unmet",
            )
        if not self._setting.in_trial:
            self._results.plan = planned.plan
            plan_log.log_memory_plan(self._log, planned.plan, self._trainer.global_step, new, seconds)
