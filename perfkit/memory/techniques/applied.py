"""Applies a mix of techniques to the real steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from perfkit.core.optimizers import weights_of
from perfkit.errors import PerfkitError
from perfkit.formats.memory_plan import Mix, Technique
from perfkit.memory.controller import Controller
from perfkit.memory.techniques.gradient_watch import GradientWatch
from perfkit.memory.techniques.obstacles import clipping_of
from perfkit.memory.techniques.offload import Offload
from perfkit.memory.techniques.step_in_backward import StepInBackward
from perfkit.memory.techniques.tiled_loss.contents import Tiling
from perfkit.memory.techniques.tiled_loss.projections import deferring
from perfkit.microbatch.one_device import MicrobatchRunner
from perfkit.recompute.step import RecordedStep
from perfkit.recompute.tape import Tape
from perfkit.trainer.batches import collated_shapes
from perfkit.trainer.step_hooks import Order, Point, StepHooks


class AppliedMix:
    """One mix, from the step that first uses it until `close`. An empty one does nothing.

    With `listens`, it notes whether code between the steps reads gradients, which are still there. With
    `may_release_later`, it does so wherever a mix that releases them would have freed them.
    """

    def __init__(
        self,
        trainer: Any,
        mix: Mix,
        updates: StepInBackward | None = None,
        runner: MicrobatchRunner | None = None,
        listens: bool = False,
        may_release_later: bool = False,
    ) -> None:
        self.mix, self.steps = mix, 0
        self.runner = runner if mix.microbatch_rows else None
        self._trainer, self._listens = trainer, listens
        self._updates = updates if mix.step_in_backward else None
        self._offload = Offload(trainer, updates) if mix.offload and updates else None
        self._tiling: Tiling | None = None
        self._readers: dict[Technique, str] = {}
        self._reading: Technique = "release_gradients"  # what a read would rule out now
        self.has_released = False  # whether a watched gradient would be there in plain training
        self._open = ExitStack()
        self._watch = GradientWatch(self._on_read)
        self._weights: list[Tensor] = []
        self._watches_forward = mix.release_gradients or may_release_later
        if self._watches_forward or self._updates:
            self._weights = weights_of(*trainer.optimizers)
            self._ids = frozenset(map(id, self._weights))
            self._open.enter_context(self._watch)
            hooks = self._open.enter_context(StepHooks(trainer, Order.MEMORY))
            hooks.on(Point.ZERO_GRAD, self._zero_grad)
            hooks.on(Point.VALIDATION, self._validation)
        if self._updates is not None:
            self._open.enter_context(self._updates.installed())
            hooks.on(Point.CLIP_BY_VALUE, self._clip_the_rest)

    def close(self, before: Mix | None = None) -> None:
        """`before` is the mix that takes over."""
        self._open.close()
        if self._offload is not None:
            self._offload.close(brings_back=before is not None and not before.offload)

    @property
    def has_moved_weights(self) -> bool:
        """Whether some weights have been updated in this step, and the others have not."""
        updates = self._updates if self._offload is None else self._offload.updates
        return updates is not None and bool(updates.updated)

    @property
    def updates_in_backward(self) -> bool:
        return self._updates is not None

    # Gradients.

    def release(self) -> None:
        """Frees the last step's gradients, which Lightning would keep until after forward."""
        if self.mix.release_gradients:
            self.has_released = self.has_released or any(weight.grad is not None for weight in self._weights)
            for weight in self._weights:
                weight.grad = None
        if self._watches_forward:
            self._watch.watched, self._reading = set(self._ids), "release_gradients"

    def forget_released(self) -> None:
        """Notes that plain training would have no gradients now either."""
        self._watch.watched, self.has_released = set(), False

    def _zero_grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.forget_released()
        return original(*args, **kwargs)

    def _validation(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.release()
        return original(*args, **kwargs)

    def _on_read(self, place: str) -> None:
        if self.has_released:
            raise PerfkitError(
                f"The code at {place} reads a weight's gradient, which MemoryBudget has freed, since no hook "
                "named `grad` or read one in the first steps. Read it in on_before_optimizer_step, or write "
                "`.grad` in the hook itself, and perfkit keeps the gradients."
            )
        self._readers[self._reading] = f"the code at {place} reads a weight's gradient"

    def take_readers(self) -> dict[Technique, str]:
        """Returns the techniques that a read of a gradient has ruled out since the last call, and why."""
        found, self._readers = self._readers, {}
        return found | (
            {"step_in_backward": found["release_gradients"]} if "release_gradients" in found else {}
        )

    # The step.

    def forward(self) -> AbstractContextManager[Any]:
        """Surrounds one forward pass."""
        projections = deferring(self.mix.tiled_loss)
        self._tiling = None if projections is None else projections.tiling
        return projections or nullcontext()

    def in_microbatches(
        self, training_step: Callable[..., Any], args: tuple[Any, ...], controller: Controller
    ) -> Any:
        """Runs forward and backward on each, and returns the whole batch's output."""

        @contextmanager
        def around(piece: Any, with_backward: bool = True) -> Iterator[None]:
            step = controller.begin(piece) if with_backward else RecordedStep()
            with step, self.forward():
                yield
            self.before_update()
            if with_backward:
                controller.finish(step)

        assert self.runner is not None and self.mix.microbatch_rows
        rows = max((shape[0] for shape in collated_shapes(args[0]) if shape), default=1)
        count = math.ceil(rows / self.mix.microbatch_rows)
        return self.runner.run(lambda piece: training_step(piece, *args[1:]), args[0], count, around)

    @contextmanager
    def backward(self, tape: Tape | None) -> Iterator[None]:
        """Surrounds Lightning's backward pass. No weight moves while the tape still checks its replays."""

        def before_update(weights: list[Tensor]) -> None:
            if tape is not None:
                tape.before_optimizer(weights)
            self.before_update(weights)
            self._watch.watch(weights)
            self.has_released = True

        if self._updates is None or (tape is not None and tape.is_checked):
            yield
            return
        value = self._trainer.gradient_clip_val if clipping_of(self._trainer) == "value" else None
        with self._updates.during(before_update, value):
            yield

    def before_update(self, weights: list[Tensor] | None = None) -> None:
        """Computes the logits that the user still holds, while their weights are as in forward."""
        if self._tiling is not None:
            self._tiling.before_update(weights)
        if weights is None:
            self._tiling = None

    def _clip_the_rest(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """torch refuses to clip where no gradient is left. The others were clipped before their update."""
        watched, self._watch.watched = self._watch.watched, set()
        try:
            if any(weight.grad is not None for weight in self._weights):
                original(*args, **kwargs)
        finally:
            self._watch.watched = watched

    def after_update(self) -> None:
        """Call it once the optimizer has stepped."""
        self.steps += 1
        if self._updates is not None:
            self._updates.end_step()
        if self._offload is not None:
            self._offload.after_update()
        if self._listens:
            self._watch.watched, self._reading = set(self._ids), "step_in_backward"
