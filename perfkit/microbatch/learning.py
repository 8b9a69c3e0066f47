"""Learns a step's rules from dry runs, and changes them when a batch shows that they were wrong."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perfkit._torch import compiler
from perfkit.core.collector import without_frames
from perfkit.core.oom import is_out_of_memory
from perfkit.distributed.process_groups import is_lost_contact
from perfkit.distributed.skeleton import fresh_copy
from perfkit.errors import PerfkitError
from perfkit.microbatch.analysis import RunComparison, SamplesMeetInUnit, Trace
from perfkit.microbatch.events import ModelView, real_value
from perfkit.microbatch.exact_batch import Division, Step, shares_of
from perfkit.microbatch.inputs import Share
from perfkit.microbatch.rules import NotExact, NotKept, NotLinear, Rules, is_close
from perfkit.microbatch.state import Change, ModuleState
from perfkit.microbatch.whole_batch import HeadRun
from perfkit.trainer.dry_run import undone
from perfkit.trainer.step_hooks import Point

MOST_RETRIES = 16  # of one batch
_MOST_ANALYSES = 16  # in one fit, besides those for a new model state
_LAST_UNITS = 2  # A loss with weights of its own is a unit among the last few.


class Learner:
    """Knows where a step's samples meet, and what to try when a batch shows otherwise."""

    def __init__(self, module: nn.Module) -> None:
        self.rules, self.is_joined = Rules(), False
        self._module, self._modes = module, _modes_of(module)
        self._analyses = self._retries = 0
        self._is_analysed = False  # on the batch under way

    def learn(
        self,
        compare: Callable[[Rules], NotExact | None],
        open_unit: Callable[[str], bool] | None,
        close_units: Callable[[], None],
    ) -> str | None:
        """Returns why micro-batches cannot be exact, or None. `compare` adds to the rules that it gets."""
        reason, opened = None, 0
        while failure := compare(self.rules):
            reason = reason or failure.reason
            is_last = isinstance(failure, SamplesMeetInUnit) and failure.units_after < _LAST_UNITS
            may_open = is_last and opened < _LAST_UNITS
            if not (may_open and open_unit and open_unit(failure.key[0][0].removesuffix("()"))):  # type: ignore[index]
                if opened:
                    close_units()
                return reason
            opened, self.rules = opened + 1, Rules()
        return None

    def begin_batch(self) -> bool:
        """True if the step must be analysed first: a layer's training mode may switch on its statistics."""
        modes, self._modes = self._modes, _modes_of(self._module)
        self._retries, self._is_analysed = 0, modes != self._modes
        return self._is_analysed

    def retry(self, failure: BaseException, saw_new_events: bool, analyse: Callable[[], Any]) -> bool:
        """Analyses the step again, or adapts. False if another try of this batch would fail as well."""
        self._retries += 1
        is_news = isinstance(failure, NotExact) or (isinstance(failure, NotLinear) and saw_new_events)
        if is_news and not self._is_analysed and self._analyses < _MOST_ANALYSES:
            self._analyses, self._is_analysed = self._analyses + 1, True
            analyse()
            return True
        return self._retries < MOST_RETRIES and self.adapt(failure)

    def adapt(self, failure: BaseException | None) -> bool:
        """Moves the event to blame into the tail, or joins the tail. False if neither can help."""
        if isinstance(failure, NotKept) and failure.value not in self.rules.always_kept:
            self.rules.always_kept.add(failure.value)
            return True
        if isinstance(failure, NotExact) and failure.key is not None:
            if not self.rules.needs_head:
                self.rules.needs_head = True
                return True
            if not failure.key[0][0].endswith("()"):
                return self.rules.bar(failure.key)
        was_joined = self.is_joined
        self.is_joined |= isinstance(failure, NotLinear)
        return self.is_joined and not was_joined


def _modes_of(module: nn.Module) -> tuple[bool, ...]:
    return tuple(inner.training for inner in module.modules())


def is_fatal(failure: BaseException) -> bool:
    """Whether no other way to divide the batch could help."""
    return isinstance(failure, PerfkitError) or is_out_of_memory(failure) or is_lost_contact(failure)


def reason_of(failure: BaseException | None) -> str:
    if isinstance(failure, NotExact):
        return failure.reason
    return f"the step fails on a part of the batch ({type(failure).__name__}: {str(failure)[:200]})"


@contextmanager
def eager_dry_run(trainer: Any) -> Iterator[None]:
    """Surrounds runs of the step, and undoes all but their writes to weights, which it does not copy."""

    def log(_: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        real_value(value)  # What is logged belongs to the tail.

    with ExitStack() as stack:
        stack.enter_context(undone(trainer, None, writes_weights=False)).on(Point.MODULE_LOG, log)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if compiler.is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        yield


def compare_runs(
    model: ModelView,
    glue: Mapping[str, nn.Module],
    division: Division,
    step: Step,
    dry_run: Callable[[], AbstractContextManager[Any]],
    run: Callable[[Trace, Callable[[], Any]], Any],
    tolerance: float,
) -> tuple[Rules, NotExact | None]:
    """Returns what runs on a batch and on its pieces show, and why micro-batches cannot be exact.

    `run(observer, step)` calls the step under the observer, with an autograd graph for each event.
    """
    rules, shares = Rules(), shares_of(division.pieces)
    in_units = {name: module for name, module in model.modules.items() if name not in glue}
    parts = division.batch, *(piece.batch for piece in division.pieces)
    traces, written = list[Trace](), []
    try:
        for _ in range(2):  # The first run takes the items of the step's own iterators.
            with dry_run():
                batch = fresh_copy(division.batch)
                head = HeadRun(model, sees_functions=True).run(partial(step, batch), batch)
        for part, share in zip(parts, (Share(0, shares[-1].total, shares[-1].total), *shares), strict=True):
            with dry_run():
                state, units = ModuleState(glue, (), False), ModuleState(in_units, None, False)
                batch, start = fresh_copy(part), model.randomness.of_torch()
                trace = Trace(
                    model, batch, share, start, head, traces[0] if traces else None, state.tensor_ids
                )
                run(trace, partial(step, batch))
                traces.append(trace)
                written.append(units.changes())
        RunComparison(traces[0], traces[1:], tolerance).teach(rules)
        for changes in written[1:]:
            check_same_writes(written[0], changes)
    except NotExact as error:
        return rules, without_frames(error)
    except Exception as error:
        if is_out_of_memory(error) or is_lost_contact(error):
            raise
        return rules, NotExact(reason_of(error))
    return rules, None


def check_same_writes(first: list[Change], second: list[Change]) -> None:
    """Raises `NotExact` unless the units wrote in the second run what they wrote in the first."""
    values = {change.name: change.value for change in second}
    for change in first:
        if not _is_same(change.value, values.get(change.name)):
            raise NotExact(f"a layer writes {change.name} from the samples that it sees")


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return is_close(first, second)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return type(first) is type(second) and repr(first) == repr(second)
