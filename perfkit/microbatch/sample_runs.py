"""The dry runs on a few rows of a batch, from which one device learns the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from perfkit.microbatch.analysis import Trace, tolerance_of
from perfkit.microbatch.attempt import Attempt
from perfkit.microbatch.events import ModelView
from perfkit.microbatch.exact_batch import Division, Step
from perfkit.microbatch.forward import DetachedForward, WrittenWeights
from perfkit.microbatch.learning import compare_runs, eager_dry_run
from perfkit.microbatch.obstacles import DryRunGuard, refusing_collectives
from perfkit.microbatch.rules import NotExact, Rules
from perfkit.microbatch.state import ModuleState
from perfkit.microbatch.units import Units


class SampleRuns:
    """Between runs it puts back only what a real batch can, so that other state shows as a mismatch."""

    def __init__(self, trainer: Any, view: Callable[[], ModelView], step: Step) -> None:
        self._trainer, self._view, self._step = trainer, view, step
        self._written = WrittenWeights(view().weights.values())

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Surrounds all the runs."""
        with eager_dry_run(self._trainer), refusing_collectives():
            yield

    @contextmanager
    def _one_run(self, model: ModelView) -> Iterator[None]:
        with ExitStack() as stack:
            state = ModuleState(model.modules, None, restorable=True)
            stack.callback(state.close)
            stack.callback(state.rewind)
            stack.callback(self._written.rewind)
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(model.randomness.forked())
            stack.enter_context(self._trainer.precision_plugin.train_step_context())
            stack.enter_context(DryRunGuard(self._written))
            yield

    def compare(self, rules: Rules, units: Units, division: Division) -> NotExact | None:
        """Adds to the rules, or returns why micro-batches cannot be exact."""
        model, tolerance = self._view(), tolerance_of(self._trainer.lightning_module, self._trainer.precision)

        def run(trace: Trace, step: Callable[[], Any]) -> None:
            DetachedForward(model, trace, self._written).run(step)

        one_run = partial(self._one_run, model)
        learnt, failure = compare_runs(model, units.glue, division, self._step, one_run, run, tolerance)
        rules.update(learnt)
        return failure

    def attempt(self, units: Units, division: Division) -> Attempt:
        """Tries the rules as a real batch would, but without backward."""
        model = self._view()
        with (
            self._one_run(model),
            Attempt(self._trainer, model, units.glue, division, self._step, None, self._written) as attempt,
        ):
            attempt.run(1.0, None)
        return attempt
