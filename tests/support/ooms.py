"""Injects out-of-memory errors into real steps, and never into a dry run."""

import traceback

import torch

from perfkit.trainer.dry_run import DryRun


class Failing:
    """A mixin for a module, which calls `may_fail` on an activation."""

    failures, min_rows = None, 0

    def fail_if_due(self, where, rows=None):
        is_dry = any(frame.f_code is DryRun.run.__code__ for frame, _ in traceback.walk_stack(None))
        index = self.trainer.fit_loop.batch_idx
        due = (self.failures or {}).get(index)
        if due and due[0] == where and not is_dry and (rows is None or rows >= self.min_rows):
            del due[0]
            if not due:
                del self.failures[index]
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def may_fail(self, hidden):
        if type(hidden) is torch.Tensor and hidden.requires_grad:
            self.fail_if_due("forward", len(hidden))
            hidden.register_hook(lambda _: self.fail_if_due("backward"))
        return hidden


def failing(kind, failures, min_rows=0):
    """Returns a subclass that fails at these batches, once for each place listed. No undo reaches a class."""
    return type(
        kind.__name__,
        (kind,),
        {"failures": {at: list(places) for at, places in failures.items()}, "min_rows": min_rows},
    )
