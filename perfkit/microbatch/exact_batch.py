"""One batch in micro-batches: what each run starts from, and where each backward starts.

If the loss is linear in sums over the samples, as a mean over tokens is, its gradients are known after the
first micro-batch, and each backward may follow its forward. Any other loss is *joined*: every forward comes
first. The last run on the whole batch shows whether that was judged rightly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from perfkit.core.host_rng import host_state
from perfkit.core.oom import is_out_of_memory
from perfkit.distributed.skeleton import fresh_copy
from perfkit.microbatch.draws import Head
from perfkit.microbatch.events import ModelView
from perfkit.microbatch.inputs import Share
from perfkit.microbatch.recording import RecordedRun, Recorder
from perfkit.microbatch.rules import NotExact, NotLinear, Rules
from perfkit.microbatch.slicing import Microbatch
from perfkit.microbatch.state import ModuleState
from perfkit.microbatch.whole_batch import Gradients, HeadRun, WholeBatchRun, check_estimate, share_of
from perfkit.trainer.batches import loss_of

Step = Callable[[Any], Any]  # `training_step`, as a function of the batch


class Division(NamedTuple):
    """How a batch runs. Without `rules`, the micro-batches' losses are averaged, which is exact for one."""

    batch: Any
    pieces: list[Microbatch]
    rules: Rules | None = None
    is_joined: bool = False


def shares_of(pieces: list[Microbatch]) -> list[Share]:
    ends = list(accumulate(piece.samples for piece in pieces))
    return [Share(end - piece.samples, end, ends[-1]) for piece, end in zip(pieces, ends, strict=True)]


class ExactBatch:
    """Every run starts from the state and the random numbers that the batch began with."""

    def __init__(
        self, model: ModelView, division: Division, step: Step, state: ModuleState, scale: float | Tensor
    ) -> None:
        """`scale` multiplies the loss in backward."""
        assert division.rules is not None
        self._model, self._division, self._rules = model, division, division.rules
        self._step, self._state, self._scale = step, state, scale
        self._shares, self._start = shares_of(division.pieces), model.randomness.of_all()
        self._records: list[RecordedRun] = []
        self._head: Head | None = None
        self._gradients: Gradients | None = None
        self._is_finished = False
        self.output: Any = None
        self.is_final = False  # whether the run under way is the one that counts
        # An iterator's first item is taken in a run of its own, so that all later runs make the same calls.
        for _ in range(2 if state.has_iterators else int(self._rules.needs_head)):
            self.rewind()
            batch = fresh_copy(division.batch)
            self._head = HeadRun(model, self._rules.sees_functions).run(partial(step, batch), batch)

    def rewind(self) -> None:
        self._state.rewind()
        self._model.randomness.set_all(self._start)

    def recorder(self, model: ModelView, index: int, batch: Any, reaches_the_end: bool = True) -> Recorder:
        """Returns the observer for a run on `batch`, which is a copy of that micro-batch."""
        share, state = self._shares[index], self._state.tensor_ids
        return Recorder(model, self._rules, batch, share, self._start[0], self._head, state, reaches_the_end)

    def add(
        self,
        recorder: Recorder,
        output: Any,
        needs_gradient: Callable[[Tensor], bool] = lambda t: t.requires_grad,
    ) -> dict[Hashable, Tensor]:
        """Takes the next micro-batch's finished run, and returns the tensors at which its backward starts."""
        recorder.keep_escaped((output, self._state.written_values()))
        self._records.append(recorder.record)
        self._host_state = host_state()
        return recorder.record.detach(needs_gradient)

    def add_again(self, recorder: Recorder, output: Any) -> dict[Hashable, Tensor]:
        """As `add`, for a joined loss's second forward pass, after which `finish` writes the state anew."""
        recorder.keep_escaped((output, self._state.written_values()))
        self.output, self._is_finished = None, False
        return recorder.record.detach(lambda tensor: tensor.requires_grad)

    def gradients_for(self, index: int) -> Gradients:
        """Returns the loss's gradients for those tensors. A joined loss needs every micro-batch added."""
        if self._gradients is None:
            self._gradients = self._run_whole(self._records) if self._division.is_joined else self.estimate()
        return share_of(self._gradients, self._records[: index + 1])

    def estimate(self) -> Gradients:
        """Returns the loss's gradients from the first micro-batch alone, or raises `NotLinear`."""
        try:
            return self._run_whole(self._records[:1])
        except (NotExact, NotLinear):
            raise
        except Exception as error:  # The tail ran on made-up rows, which it may reject.
            if is_out_of_memory(error):
                raise
            raise NotLinear from error

    def finish(self) -> None:
        """Leaves the whole batch's output, state and random state."""
        if not self._is_finished:
            true = self._run_whole(self._records)
            if self._gradients is not None and not self._division.is_joined:
                check_estimate(self._gradients, true)
        self._model.randomness.set_all(self._end)

    def _run_whole(self, records: list[RecordedRun]) -> Gradients:
        self.rewind()
        run, batch = WholeBatchRun(self._model, self._rules, records), fresh_copy(self._division.batch)
        self.is_final = len(records) == len(self._shares)
        try:
            output = run.run(lambda: self._step(batch))
        finally:
            is_final, self.is_final = self.is_final, False
        gradients = run.gradients(loss_of(output), self._scale)
        if is_final:
            run.check_nothing_escaped()
            torchs, hosts = self._model.randomness.of_all()
            # If only the layers draw on the host, the next batch must still get other numbers.
            self._end = torchs, self._host_state if hosts == self._start[1] else hosts
            self.output, self._is_finished = output, True
        return gradients
