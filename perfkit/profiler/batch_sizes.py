"""The size of each training batch: its shapes, its samples and its tokens."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from perfkit.profiler.flops import BatchShape
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import collated_shapes, evident_batch_size

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

CountFn = Callable[[Any], int]


class BatchSizes:
    """Holds the size of the latest batch.

    The number of samples comes from `batch_size_fn`, else from `self.log(batch_size=)`, else from the
    batch's first dimension.
    """

    def __init__(
        self,
        trainer: Trainer,
        batch_size_fn: CountFn | None,
        length_fn: CountFn | None,
        warn_once: Callable[[str, str], None],
    ) -> None:
        self._trainer, self._warn_once = trainer, warn_once
        self._batch_size_fn, self._length_fn = batch_size_fn, length_fn
        self.shape, self.elements = BatchShape((), None), 0
        self.tokens: int | None = None
        self._shapes: list[tuple[int, ...]] | None = None
        self._logged: set[int] = set()  # what this step gave to `self.log`

    def forget_shapes(self) -> None:
        """Has the next batch counted anew, even if it is shaped like the last: its loader may be another."""
        self._shapes = None

    def count(self, batch: Any) -> None:
        if (shapes := collated_shapes(batch)) != self._shapes:  # Most are shaped like the one before.
            self._shapes, self.elements = shapes, sum(map(math.prod, shapes))
            self.shape = BatchShape(tuple(shapes), evident_batch_size(batch, self._trainer, shapes))
        if self._batch_size_fn:
            self.shape = BatchShape(self.shape.shapes, self._ask(self._batch_size_fn, "batch_size_fn", batch))
        if self._length_fn:
            self.tokens = self._ask(self._length_fn, "length_fn", batch)

    def on_log(self, proceed: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Notes the `batch_size` of a call of `self.log`. It subscribes to `Point.LOG`."""
        size = kwargs.get("batch_size")
        # Reading a tensor that is not on the CPU would stall its device.
        if size is not None and (not isinstance(size, torch.Tensor) or size.is_cpu):
            with contextlib.suppress(Exception):
                self._logged.add(operator.index(size))
        proceed(*args, **kwargs)

    def samples(self) -> int | None:
        """Returns the number of samples, as far as the step has told by now."""
        # Different values weight different metrics, and leave open which is the batch's size.
        if len(self._logged) == 1 and not self._batch_size_fn:
            return next(iter(self._logged))
        return self.shape.samples

    def end_step(self) -> None:
        self._logged.clear()

    def warn_of_unknown_size(self) -> None:
        if self._batch_size_fn is None:  # Otherwise its failure has had a warning.
            self._warn_once(
                "StepProfiler cannot tell the size of a batch, so it leaves out the throughput. "
                "Give it batch_size_fn=, or pass batch_size= to self.log.",
                "batch size",
            )

    def _ask(self, function: CountFn, name: str, batch: Any) -> int | None:
        try:
            answer = function(batch)
            if (count := int(answer)) != answer or count < 0:
                raise ValueError(f"it returned {answer!r:.40}, which is no count")
        except Exception as error:
            self._warn_once(
                f"{name} failed ({short_error(error)}), so StepProfiler leaves out its throughput.", name
            )
            return None
        return count
