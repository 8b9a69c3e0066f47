"""The size of each batch: its shapes, its samples and its tokens."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from perfkit.profiler.flops import BatchShape
from perfkit.tracking.trouble import short_error
from perfkit.trainer.batches import collated_shapes

CountFn = Callable[[Any], int]


@dataclass(frozen=True)
class ProfilerOptions:
    """The arguments of `StepProfiler`."""

    log_every: int | None
    batch_size_fn: CountFn | None
    length_fn: CountFn | None
    peak_tflops: float | None
    output_length_fn: Callable[[Any, Any], int] | None = None


class BatchSizes:
    """Holds the size of the latest batch.

    The number of samples comes from `batch_size_fn`, else from `self.log(batch_size=)`, else from the
    batch's first dimension.

    Attributes:
        trusts_the_loader: The first dimension comes first. Predict's batches often lack the labels that
            `batch_size_fn` was written for.
    """

    def __init__(
        self,
        options: ProfilerOptions,
        evident_size: Callable[[Any, list[tuple[int, ...]]], int | None],
        warn_once: Callable[[str, str], None],
    ) -> None:
        self._options, self._evident_size, self._warn_once = options, evident_size, warn_once
        self._batch_size_fn, self._length_fn = options.batch_size_fn, options.length_fn
        self.trusts_the_loader = False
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
            self.shape = BatchShape(tuple(shapes), self._evident_size(batch, shapes))
        if self._batch_size_fn and not (self.trusts_the_loader and self.shape.samples):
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

    def output_tokens(self, batch: Any, output: Any) -> int | None:
        function = self._options.output_length_fn
        return self._ask(function, "output_length_fn", batch, output) if function else None

    def end_step(self) -> None:
        self._logged.clear()

    def warn_of_unknown_size(self) -> None:
        if self._batch_size_fn is None:  # Otherwise its failure has had a warning.
            self._warn_once(
                "StepProfiler cannot tell the size of a batch, so it leaves out the throughput. "
                "Give it batch_size_fn=, or pass batch_size= to self.log.",
                "batch size",
            )

    def _ask(self, function: Callable[..., int], name: str, *arguments: Any) -> int | None:
        try:
            answer = function(*arguments)
            if (count := int(answer)) != answer or count < 0:
                raise ValueError(f"it returned {answer!r:.40}, which is no count")
        except Exception as error:
            self._warn_once(
                f"{name} failed ({short_error(error)}), so StepProfiler leaves out its throughput.", name
            )
            return None
        return count
