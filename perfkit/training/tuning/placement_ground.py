"""Tuning under `PlacementStrategy`."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from perfkit.formats.names import lineage
from perfkit.formats.placement_plan import ROOT, PlacementPlan
from perfkit.formats.tuning_state import Trial
from perfkit.measure.memory import state_tensors
from perfkit.planning.placement.candidates import Candidates
from perfkit.planning.placement.correction import Corrected, with_measured_times, with_proven_room
from perfkit.planning.placement.fitting import under_budget
from perfkit.planning.placement.problem import Problem
from perfkit.runtime.placement.assignment import assign
from perfkit.runtime.placement.devices import CPU
from perfkit.training.callbacks.activation_checkpointing import ActivationCheckpointing
from perfkit.training.checkpointing.verification import is_out_of_memory
from perfkit.training.strategies.auto_placement import measured_problem
from perfkit.training.strategies.placement import PlacementMixin
from perfkit.training.strategies.step_tracing import trace_training_step
from perfkit.training.tuning.ground import Ground

_HOPELESS = 3.0  # times the fastest step so far. The simulator is rough, but not as rough as that.
_RUNS_SHOWN = 6


class PlacementGround(Ground):
    can_run_again = True

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._model = trainer, trainer.lightning_module
        self._strategy: PlacementMixin = trainer.strategy
        strategy = self._strategy
        offered = strategy._candidate_devices()
        if strategy._request.mapping is not None:
            # The trainer falls back on the CPU unasked, and a mapping that wants it names it.
            offered = [device for device in offered if strategy._request.devices or device != CPU]
            offered += strategy._devices
        self.devices = [device for device in dict.fromkeys(offered) if strategy._has_precision(device)]

    def obstacle(self) -> str | None:
        if len(self.devices) > 1:
            return None
        return f"{self.devices[0]} is the only device. List more in PlacementStrategy(devices=[...])"

    def in_force(self) -> PlacementPlan | None:
        strategy = self._strategy
        if strategy._must_search or strategy._assignment is None or strategy.plan is None:
            return None
        layers = {ROOT: strategy.root_device} | strategy._assignment.layers()
        return PlacementPlan(
            model=type(self._model).__name__,
            input_shapes=strategy.plan.input_shapes,
            devices=[str(device) for device in self.devices],
            placement={name: self.devices.index(device) for name, device in layers.items()},
        )

    def can_run(self, plan: PlacementPlan) -> bool:
        names = {name for name, _ in self._model.named_modules(remove_duplicate=False)}
        same_devices = plan.devices == [str(device) for device in self.devices]
        return same_devices and ROOT in plan.placement and plan.placement.keys() <= names

    def study(self, batch: Any, batch_idx: int) -> PlacementAdviser | None:
        trainer, strategy, model = self._trainer, self._strategy, self._model
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            return None
        assignment = strategy._assignment
        assert assignment is not None
        with strategy._autocast():
            step = trace_training_step(trainer, strategy._at_root(batch), batch_idx)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        held: Counter[torch.device] = Counter()
        for tensor in (*state_tensors(model, trainer.optimizers), *gradients):
            held[tensor.device] += tensor.numel() * tensor.element_size()
        problem = measured_problem(trainer, step, assignment, self.devices, strategy._compute_dtype(), held)
        return PlacementAdviser(problem, trainer)

    def move(self, plan: PlacementPlan) -> None:
        strategy = self._strategy
        assert strategy._placed is not None
        strategy._placed.other_devices = self.devices
        try:
            strategy._place_as_planned(plan)
            arrived = True
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            arrived = False
        if not arrived:  # Full devices cannot trade layers directly.
            strategy._place(assign(self._model, {}, CPU))
            gc.collect()
            strategy._place_as_planned(plan)
        strategy._plan_is_logged = True  # The tuner logs the winner.

    def keep(self, plan: PlacementPlan) -> None:
        self._strategy.plan, self._strategy._searched = plan, (self._model, plan)

    def describe(self, plan: PlacementPlan) -> str:
        runs = plan.runs()
        if len(runs) == 1:
            return f"all on {plan.devices[runs[0][0]]}"
        shown = [f"{plan.devices[at]} from {names[0] or '(root)'}" for at, names in runs[:_RUNS_SHOWN]]
        return ", ".join(shown) + (f" and {len(runs) - _RUNS_SHOWN} more" if runs[_RUNS_SHOWN:] else "")


class PlacementAdviser:
    def __init__(self, problem: Problem, trainer: Any) -> None:
        self._problem, self._trainer = problem, trainer
        self._corrected = Corrected(problem)
        self._candidates = Candidates()

    def learn(self, trials: Sequence[Trial]) -> None:
        problem = self._problem
        for callback in self._trainer.callbacks:
            if isinstance(callback, ActivationCheckpointing) and callback.plan is not None:
                problem = under_budget(problem, min(1.0, max(callback.plan.share, 0.01)))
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
