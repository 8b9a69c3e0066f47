"""A gloo group over which the ranks tell each other, between steps, of signals and failures.

It is not registered with `torch.distributed`, so it still works when the job's groups are broken.
"""

from __future__ import annotations

import enum
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from perfkit._torch.distributed import default_store, registered_groups
from perfkit._torch.tensors import no_dispatch, no_torch_function
from perfkit.distributed.process_groups import disconnect, end_groups
from perfkit.errors import PerfkitError

FAILURE_WAIT_S = 30.0  # for the other ranks to reach their next collective
_TOGETHER_S = 2.0  # Ranks that raise the same error do so within this time, and need not be interrupted.
_POLL_S = 0.0005


class Status(enum.IntFlag):
    """The flags that a rank reports between steps. Each rank learns the union of all."""

    NONE = 0
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()
    EVALUATING = enum.auto()  # It has more batches to evaluate.
    READS_WEIGHTS = enum.auto()
    BUSY = enum.auto()  # It cannot send its weights just now.
    FAILED = enum.auto()
    INTERRUPTED = enum.auto()  # A failure stopped it mid-way, so its groups may hold unmatched messages.


class OtherRankFailed(PerfkitError):
    """The error with which a rank stops after another has raised."""


class ControlGroup:
    """A barrier over all of the job's ranks that also carries signals and failures.

    Every rank makes one, with the same `name`, which no earlier one had. `backend` is the world's.
    """

    def __init__(self, name: str, backend: str, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._backend, self._device, self._timeout = backend, device, timeout
        self._store = dist.PrefixStore(name, default_store())
        self._group: Any = dist.ProcessGroupGloo(self._store, self.rank, self.size, timeout)
        self._unanswered: tuple[Any, torch.Tensor] | None = None
        self._knows_of_failure = False
        self._matched: Any = None  # a CUDA event, before which all ranks have launched all their collectives

    def close(self) -> None:
        if self._unanswered is not None:
            disconnect(self._group)
        self._group = self._unanswered = None

    def exchange(self, status: Status, seconds: float | None = None) -> Status:
        """Returns the union of all statuses. Raises if a rank has failed, or after `seconds`."""
        event = None
        if self._device.type == "cuda":
            event = torch.cuda.current_stream(self._device).record_event()
        union = Status.NONE if self._unanswered is None else self._answer(None)
        if Status.FAILED not in union:
            self._tell(status)
            union = self._answer(seconds)
        if Status.FAILED in union:
            self._knows_of_failure = True
            raise self.others_failure() or OtherRankFailed("Another rank has failed. See its output.")
        self._matched = event
        return union

    def barrier(self, status: Status = Status.NONE) -> Status:
        """Like `exchange`, but refuses a rank's request for weights, and waits until it arrives."""
        while Status.READS_WEIGHTS in (union := self.exchange(status | Status.BUSY)):
            pass
        return union

    def _tell(self, status: Status) -> None:
        with no_torch_function(), no_dispatch():
            union, options = torch.tensor([int(status)], device="cpu"), dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.BOR
            self._unanswered = self._group.allreduce([union], options), union

    def _answer(self, seconds: float | None) -> Status:
        assert self._unanswered is not None
        (work, union), deadline = self._unanswered, time.monotonic() + (seconds or 0)
        while seconds is not None and not work.is_completed():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_S)
        work.wait()
        self._unanswered = None
        with no_torch_function(), no_dispatch():
            return Status(int(union))

    # After a failure.

    def first_failure(self) -> tuple[int, str]:
        """Returns the rank that failed first, and the text of its error."""
        rank, _, error = self._store.get("failure").decode().partition(" ")
        return int(rank), error

    def others_failure(self) -> OtherRankFailed | None:
        """Returns the error for this rank to raise, or None if it failed first itself."""
        rank, error = self.first_failure()
        message = f"Rank {rank} failed, so rank {self.rank} stops too. The error was {error}"
        return None if rank == self.rank else OtherRankFailed(message)

    def recover(self, error: BaseException, end_own_groups: Callable[[], None], waits: bool = True) -> bool:
        """Tells the others of an error. True if they all come here too, and then collectives work again.

        A rank that waits for this one in a gloo collective is freed by closing the connections. Whether
        or not they come, `end_own_groups` is called, for the groups that may hold unmatched messages.
        """
        try:
            status = self._wait_for_all(error) if waits else None
        except (RuntimeError, TimeoutError):  # A rank is dead or hung.
            status = None
        if self._matched is not None:  # Aborting NCCL must not spoil the last update.
            self._matched.synchronize()
        if status is not None:
            with suppress(RuntimeError):
                self._tell(status)
                status = self._answer(None)
        if status is None or self._unanswered is not None:
            disconnect(self._group)
            end_own_groups()
            return False
        end_own_groups()
        if Status.INTERRUPTED in status:
            self._renew_world()
        return True

    def _wait_for_all(self, error: BaseException) -> Status:
        if self._knows_of_failure:
            self._knows_of_failure = False
            return Status.INTERRUPTED
        cause = f"{self.rank} {type(error).__name__}: {error}"[:2000]
        self._store.compare_set("failure", "", cause.encode(errors="replace").decode())
        with suppress(TimeoutError):
            self._tell_of_failure(_TOGETHER_S)
            return Status.NONE
        for group in registered_groups():
            if dist.get_backend(group) == "gloo":
                disconnect(group)
        self._tell_of_failure(FAILURE_WAIT_S)
        return Status.INTERRUPTED

    def _tell_of_failure(self, seconds: float) -> None:
        while True:
            if self._unanswered is None:
                self._tell(Status.FAILED)
            if Status.FAILED in self._answer(seconds):
                return

    def _renew_world(self) -> None:
        end_groups([dist.group.WORLD], after_failure=True)
        store, hook = dist.PrefixStore("world", self._store), sys.excepthook
        dist.init_process_group(self._backend, None, self._timeout, self.size, self.rank, store)
        sys.excepthook = hook  # It would put the rank before each line twice.
