"""One try at a batch on one device, which ends with the whole batch's result or is undone.

    linear loss   forward 0, estimate, backward 0 │ forward 1, backward 1 │ … │ whole batch
    joined loss   forward 0 │ forward 1 │ … │ whole batch │ forward 0, backward 0 │ … │ whole batch

The estimate is a run on the whole batch from the first record alone, which gives every backward its seed.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.core.devices import CPU
from perfkit.core.oom import is_out_of_memory
from perfkit.core.optimizers import weights_of
from perfkit.distributed.skeleton import fresh_copy
from perfkit.microbatch.events import MissingResult, ModelView, real_value
from perfkit.microbatch.exact_batch import Division, ExactBatch, Step
from perfkit.microbatch.forward import Forward, WrittenWeights, saving_nothing
from perfkit.microbatch.hand_over import BatchGradients
from perfkit.microbatch.learning import check_same_writes, is_fatal, reason_of
from perfkit.microbatch.logs import Logged, logged
from perfkit.microbatch.obstacles import refusing_collectives
from perfkit.microbatch.recording import Recorder
from perfkit.microbatch.rules import NotExact, NotLinear
from perfkit.microbatch.state import Change, ModuleState, Path
from perfkit.recompute.recording import pause_recording
from perfkit.trainer.batches import loss_of
from perfkit.trainer.step_hooks import Order, Point, StepHooks

Around = Callable[..., AbstractContextManager[Any]]  # `around(piece_batch, with_backward=True)`
Roots = dict[Hashable, Tensor]


class Attempt:
    """A context that undoes the batch if it is left by an exception, and else keeps the state."""

    def __init__(
        self,
        trainer: Any,
        model: ModelView,
        glue: Mapping[str, nn.Module],
        division: Division,
        step: Step,
        filled: Collection[Path] | None,
        written: WrittenWeights,
    ) -> None:
        """`filled` has the tensors that the step may write unseen, as `written` of `ModuleState`."""
        self._trainer, self._model, self._division, self._written = trainer, model, division, written
        self._user_step, self._start = step, model.randomness.of_all()
        self._seed = zlib.crc32(b"".join(self._start[0]))
        in_units = {name: module for name, module in model.modules.items() if name not in glue}
        self._glue, self._units = ModuleState(glue, filled, True), ModuleState(in_units, filled, True)
        self._first_writes: list[Change] | None = None
        self._exact: ExactBatch | None = None
        self.logs: list[Logged] = []
        self.filled: set[Path] = set()  # the tensors that the step has written in place
        self.draws = self.saw_new_events = False
        self.tail_bytes = 0
        optimized = weights_of(*trainer.optimizers)
        parameters = (weight for weight in model.weights.values() if isinstance(weight, nn.Parameter))
        self.gradients = BatchGradients(list({id(w): w for w in (*parameters, *optimized)}.values()))

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.gradients.take()
        if kind is not None:
            self._rewind_layers()
            self._glue.rewind()
            self._model.randomness.set_all(self._start)
        self._glue.close()
        self._units.close()
        self._exact = None  # It refers back to this, and a cycle would keep the records.

    def run(self, scale: float | Tensor, around: Around | None) -> Any:
        """Returns the whole batch's output. Without `around`, no backward runs and nothing is saved."""
        with self._logs_held():
            if self._division.rules is None:
                return self._run_undivided(scale, around)
            exact = self._exact = ExactBatch(self._model, self._division, self._step, self._glue, scale)
            indices = range(len(self._division.pieces))
            if around is None or self._division.is_joined:
                for index in indices:
                    self._run_piece(exact, index, around, with_backward=False)
                with _blaming_the_parts():
                    exact.gradients_for(0)
            for index in indices if around is not None else ():
                self._run_piece(exact, index, around, with_backward=True)
            with _blaming_the_parts():
                exact.finish()
        for device in {CPU, self._model.device} if self.draws else ():
            torch.rand((), device=device)  # The next batch's seeds follow from the state.
        return exact.output

    def _step(self, batch: Any) -> Any:
        try:
            with refusing_collectives():
                return self._user_step(batch)
        finally:
            torch.clear_autocast_cache()  # Its casts are part of this run's autograd graph.

    @contextmanager
    def _logs_held(self) -> Iterator[None]:
        signature = inspect.signature(self._trainer.lightning_module.log)

        def log(_: Any, *args: Any, **kwargs: Any) -> None:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            arguments["value"] = real_value(arguments["value"])
            if self._division.rules is None or (self._exact is not None and self._exact.is_final):
                self.logs.append(logged(self._model, arguments, on_host=False))

        with StepHooks(self._trainer, Order.MEMORY) as hooks:
            hooks.on(Point.MODULE_LOG, log)
            yield

    def _rewind_layers(self) -> None:
        self._units.rewind()
        self._written.rewind()

    def _run_undivided(self, scale: float | Tensor, around: Around | None) -> Any:
        batch = fresh_copy(self._division.batch)
        with nullcontext() if around is None else around(batch):
            output = self._forward(None, batch)
            if around is not None and (loss := loss_of(output)) is not None and loss.requires_grad:
                self.gradients.backward([loss], [torch.ones_like(loss) * scale])
        return output

    def _run_piece(self, exact: ExactBatch, index: int, around: Around | None, with_backward: bool) -> None:
        is_again = with_backward and self._division.is_joined
        exact.rewind()
        self._rewind_layers()
        batch = fresh_copy(self._division.pieces[index].batch)  # The step may write to it.
        if not with_backward:
            with nullcontext() if around is None else around(batch, with_backward=False), saving_nothing():
                self._record(exact, index, batch, is_again)
            return
        assert around is not None
        with around(batch):
            roots = self._record(exact, index, batch, is_again)
            with pause_recording():  # The estimate is no part of this micro-batch's step.
                seeds = exact.gradients_for(index)
            if not seeds.keys() <= roots.keys():
                raise NotExact("a micro-batch takes another path in its second forward pass")
            try:
                if seeds:
                    self.gradients.backward([roots[key] for key in seeds], list(seeds.values()))
            except RuntimeError as error:
                # The estimate has written the step's state again, which backward may have saved.
                if self.filled and not (index or is_again or is_out_of_memory(error)):
                    raise NotLinear from error
                raise
            finally:
                torch.clear_autocast_cache()  # A checkpoint has run forward again.

    def _record(self, exact: ExactBatch, index: int, batch: Any, is_again: bool) -> Roots:
        """Runs a micro-batch forward, and returns the tensors at which its backward may start."""
        recorder, randomness = exact.recorder(self._model, index, batch), self._model.randomness
        randomness.seed_torch(self._seed + index)  # for the layers, whose masks must differ among the pieces
        try:
            with _blaming_the_parts():
                output = self._forward(recorder, batch)
        finally:
            self.saw_new_events |= recorder.has_unknown_events
        if is_again:
            self.logs.clear()
            return exact.add_again(recorder, output)
        roots = exact.add(recorder, output)
        with pause_recording():
            writes = self._units.changes()
            if self._first_writes is None:
                self._first_writes, self.tail_bytes = writes, recorder.record.whole_batch_bytes()
                self.filled = self._glue.filled() | self._units.filled()
            else:
                check_same_writes(self._first_writes, writes)
        return roots

    def _forward(self, recorder: Recorder | None, batch: Any) -> Any:
        sees_functions = self._division.rules is not None and self._division.rules.sees_functions
        forward = Forward(self._model, recorder, sees_functions, self._written)
        with self.gradients.refusing_new_hooks():
            output = forward.run(partial(self._step, batch))
        self.draws |= forward.draws
        return output


@contextmanager
def _blaming_the_parts() -> Iterator[None]:
    """Turns an error of the step's into `NotExact`, since plain training may well not have it."""
    try:
        yield
    except MissingResult:
        raise NotExact("an extension reads a layer's result between the model's blocks") from None
    except Exception as error:
        if isinstance(error, NotExact | NotLinear) or is_fatal(error):
            raise
        raise NotExact(reason_of(error)) from error
