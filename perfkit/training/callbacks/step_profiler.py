"""The time and memory of each training step."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit.errors import PerfkitError
from perfkit.report.comparison import summary_line
from perfkit.training.profiling.recording import Recording
from perfkit.training.run_keeper import LightCallback
from perfkit.training.run_log import RunLog

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class StepProfiler(LightCallback):
    """Logs each training batch's time and its parts, throughput and peak memory, and a summary at the end.

    Args:
        log_every: Log one point for this many batches: their median batch, and their maxima. By default
            each of the first 1,000 batches is logged, and then windows of up to 100.
        batch_size_fn: Gives the number of samples in a batch. Without it, that is taken from
            `self.log(batch_size=)`, else from a batch that leaves no doubt.
        length_fn: Gives the number of tokens in a whole batch, for tokens a second.

    Attributes:
        summary: The `summary/*` metrics of the last fit, on rank 0, whatever the logger.
    """

    def __init__(
        self,
        log_every: int | None = None,
        *,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int] | None = None,
    ) -> None:
        if log_every is not None and (
            not isinstance(log_every, Integral) or isinstance(log_every, bool) or log_every < 1
        ):
            raise PerfkitError(
                f"log_every={log_every!r} is not a number of batches. Give 1 or more, or None."
            )
        for name, function in (("batch_size_fn", batch_size_fn), ("length_fn", length_fn)):
            if function is not None and not callable(function):
                raise PerfkitError(
                    f"{name}={function!r} is not a function. Give one such as `lambda batch: len(batch[0])`."
                )
        self._options = log_every, batch_size_fn, length_fn
        self._recording: Recording | None = None
        self.summary: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recording": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(callback, StepProfiler) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise PerfkitError("The trainer has two StepProfilers, which would log the same keys. Keep one.")
        RunLog(trainer)  # Now, so that a checkpoint about to be loaded can name the run to continue.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(together=False)
        self._recording = Recording(trainer, *self._options)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.batch_started(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.batch_ended(batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:  # Validation may be long, and a kill during it should cost no training steps.
            self._recording.flush()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(together=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(together=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(together=False)
        if stage == "fit" and self.summary:  # Not sooner, or it would land inside the progress bar.
            rank_zero_info(f"StepProfiler: {summary_line(self.summary)}")

    def _finish(self, *, together: bool) -> None:
        recording, self._recording = self._recording, None
        if recording:
            self.summary = recording.finish(together=together)
