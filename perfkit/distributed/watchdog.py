"""Ends a rank whose job has failed, even while that rank is stuck, so that no orphan is left."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable

import torch.distributed as dist

from perfkit._torch.distributed import default_store

_LOOK_EVERY_S = 0.5
_GRACE_S = 15.0  # for the rank to fail by itself, with a traceback and its logs written
_STORE_WAIT_S = 3.0


class Watchdog:
    """A thread that ends this process soon after another rank reports a failure.

    It talks through the job's store, which works whatever state the process groups are in.
    """

    def __init__(self, name: str, rank: int, end_children: Callable[[], None]) -> None:
        self._store = dist.PrefixStore(name, default_store().clone())
        self._rank, self._end_children = rank, end_children
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="perfkit-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_STORE_WAIT_S)

    def _watch(self) -> None:
        cause = None
        while cause is None and not self._stopped.wait(_LOOK_EVERY_S):
            try:
                cause = self._store.get("failure").decode() if self._store.check(["failure"]) else None
            except RuntimeError:
                cause = "the process that began the job is gone"
        if not self._stopped.wait(_GRACE_S):
            print(
                f"perfkit ends rank {self._rank} of the pipeline, because {cause}",
                file=sys.stderr,
                flush=True,
            )
            self._end_children()
            os._exit(1)

    def tell(self, error: BaseException) -> None:
        """Tells the other ranks to end, without waiting for them."""
        self.stop()

        def post() -> None:
            with contextlib.suppress(RuntimeError):
                cause = f"rank {self._rank} failed with {type(error).__name__}: {error}"
                self._store.compare_set("failure", "", cause[:2000])

        posting = threading.Thread(target=post, daemon=True)  # The store's own process may be the hung one.
        posting.start()
        posting.join(_STORE_WAIT_S)
