"""What `PlacementTuner` needs from `PlacementStrategy`: moving layers, and proposing placements."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from perfkit.core.modules import has_lazy_layers
from perfkit.core.oom import OOM_TYPES, is_out_of_memory
from perfkit.formats.names import lineage
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.formats.tuning_state import Trial
from perfkit.measure.memory import state_tensors
from perfkit.placement.auto import measured_problem
from perfkit.placement.live_placement import LivePlacement
from perfkit.placement.planning.correction import CorrectedProblem, with_measured_times, with_proven_room
from perfkit.placement.planning.fitting import under_budget
from perfkit.placement.planning.problem import PlacementProblem
from perfkit.placement.planning.trial_candidates import TrialCandidates
from perfkit.recompute.step_tracing import trace_training_step
from perfkit.trainer.protocols import MemoryPolicy, TunableStrategy, memory_policy

_HOPELESS = 3.0  # times the fastest step so far. The simulator is rough, but not as rough as that.
_RUNS_SHOWN = 6


class TunablePlacement(TunableStrategy):
    """Lets the tuner move a model's layers among `devices`. `keep` tells the strategy of the winner."""

    can_run_again = True

    def __init__(
        self,
        trainer: Any,
        live: LivePlacement,
        devices: list[torch.device],
        keep: Callable[[PlacementPlan], None],
    ) -> None:
        self._trainer, self._model, self._live = trainer, trainer.lightning_module, live
        self.devices, self._keep = devices, keep

    def unsupported_reason(self) -> str | None:
        if len(self.devices) > 1:
            return None
        return f"{self.devices[0]} is the only device. List more in PlacementStrategy(devices=[...])"

    def current_plan(self) -> PlacementPlan | None:
        live = self._live
        if live.awaits_search or live.plan is None:
            return None
        return live.as_plan(self.devices).model_copy(update={"input_shapes": live.plan.input_shapes})

    def can_run(self, plan: PlacementPlan) -> bool:
        names = {name for name, _ in self._model.named_modules(remove_duplicate=False)}
        same_devices = plan.devices == [str(device) for device in self.devices]
        return same_devices and ROOT in plan.placement and plan.placement.keys() <= names

    def build_proposer(self, batch: Any, batch_idx: int) -> PlacementProposer | None:
        trainer, live, model = self._trainer, self._live, self._model
        if has_lazy_layers(model):
            return None
        assert live.assignment is not None
        with live.autocast():
            step = trace_training_step(trainer, live.at_root(batch), batch_idx)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        held: Counter[torch.device] = Counter()
        for tensor in (*state_tensors(model, trainer.optimizers), *gradients):
            held[tensor.device] += tensor.numel() * tensor.element_size()
        problem = measured_problem(trainer, step, live.assignment, self.devices, live.compute_dtype, held)
        return PlacementProposer(problem, memory_policy(trainer))

    def move(self, plan: PlacementPlan) -> None:
        try:
            self._live.place_as_planned(plan, self.devices)
            arrived = True
        except OOM_TYPES as error:
            if not is_out_of_memory(error):
                raise
            arrived = False
        if not arrived:  # Full devices cannot trade layers directly.
            self._live.move_to_host()
            gc.collect()
            self._live.place_as_planned(plan)
        self._live.is_logged = True  # The tuner logs the winner.

    def keep(self, plan: PlacementPlan) -> None:
        self._keep(plan)

    def describe(self, plan: PlacementPlan) -> str:
        runs = plan.runs()
        if len(runs) == 1:
            return f"all on {plan.devices[runs[0][0]]}"
        shown = [f"{plan.devices[at]} from {names[0] or '(root)'}" for at, names in runs[:_RUNS_SHOWN]]
        return ", ".join(shown) + (f" and {len(runs) - _RUNS_SHOWN} more" if runs[_RUNS_SHOWN:] else "")


class PlacementProposer:
    """Suggests varied placements from the simulator, which it corrects with each trial."""

    def __init__(self, problem: PlacementProblem, memory: MemoryPolicy | None) -> None:
        self._problem, self._memory = problem, memory
        self._corrected = CorrectedProblem(problem)
        self._candidates = TrialCandidates()

    def learn(self, trials: Sequence[Trial]) -> None:
        problem = self._problem
        if self._memory is not None and self._memory.plan is not None:
            problem = under_budget(problem, min(1.0, max(self._memory.plan.share, 0.01)))
        timed = [(self._owners(trial.plan), trial.ms) for trial in trials if not trial.failure]
        too_large = [self._owners(trial.plan) for trial in trials if trial.failure == "out of memory"]
        problem = with_proven_room(problem, [placement for placement, _ in timed], too_large)
        self._corrected = with_measured_times(problem, timed)

    def predicted(self, plan: PlacementPlan) -> PlacementPlan:
        outcome = self._corrected.problem.simulate(self._owners(plan))
        return plan.model_copy(
            update={
                "input_shapes": self._problem.graph.input_shapes,
                "predicted_ms": outcome.makespan_ms + self._corrected.overhead_ms,
                "predicted_peak_bytes": outcome.peak_bytes,
            }
        )

    def propose(self, trials: Sequence[Trial]) -> PlacementPlan | None:
        problem = self._corrected.problem
        tried = [self._owners(trial.plan) for trial in trials]
        genes = self._candidates.best_untried(problem, tried)
        if genes is None:
            return None
        placement = problem.placement_of(genes)
        outcome = problem.simulate(placement)
        step_ms = outcome.makespan_ms + self._corrected.overhead_ms
        if placement in tried or (trials[1:] and step_ms > _HOPELESS * min(trial.ms for trial in trials)):
            return None
        return problem.plan_of(placement, outcome)

    def _owners(self, plan: PlacementPlan) -> dict[str, int]:
        return {
            owner: next(plan.placement[name] for name in lineage(owner) if name in plan.placement)
            for owner in self._problem.genes
        }
