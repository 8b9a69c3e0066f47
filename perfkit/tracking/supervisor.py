"""Sees that what one process logs reaches the store: it runs the writer, and warns when delivery fails."""

from __future__ import annotations

import math
import time
from typing import Any

from perfkit.core.warn import WarnOnce, warn
from perfkit.formats.sizes import MIB
from perfkit.tracking.identity import Identity
from perfkit.tracking.outbox import Outbox
from perfkit.tracking.sync import undelivered_warning
from perfkit.tracking.trouble import Trouble, short_error
from perfkit.tracking.writer_process import WriterProcess

RunIds = tuple[str, str]  # the run's and its experiment's
_POLL_EVERY_S = 1.0
_MAX_RESTARTS = 3
_MOST_IN_MEMORY_BYTES = 256 * MIB
_HOLD_S, _HOLD_AFTER_FAILURE_S = 30.0, 300.0  # between deliveries from memory, for which training waits
_STILL_FAILING_S = 30.0  # For so long, a store that was given up on is taken to be failing unless it answers.


class Supervisor:
    """Delivers a run's outbox: through a writer process, or from memory while no disk has room.

    It restarts a writer that ends, and turns the writer's reports into warnings.
    """

    def __init__(self, identity: Identity, warn_once: WarnOnce, ids: RunIds | None) -> None:
        self._identity, self._warn_once = identity, warn_once
        self.ids = ids  # None until the store has the run
        self.outbox = Outbox(identity.roots, lambda: identity.given, warn_once, self.stop_writer)
        self.writer: WriterProcess | None = None
        self._restarts, self._polled_at = 0, 0.0
        self._gave_up_at = -math.inf
        self._has_warned_of_outage = False  # of the present one
        self._hold_until: float | None = None  # when to send what is only in memory

    @property
    def trouble(self) -> Trouble | None:
        """Why the store is not being written to, if it is not."""
        return self.writer.trouble if self.writer else Trouble("nothing can be spooled")

    def flush(self, *, deliver: bool, insist: bool = False) -> None:
        """Writes the outbox to its spool. With `deliver`, it also sees that the spool is being sent."""
        outbox, now = self.outbox, time.monotonic()
        outbox.flush(insist)
        if deliver and outbox.spool:
            self._start_writer()
        self._hold_until = (self._hold_until or now + _HOLD_S) if outbox.is_holding else None
        if deliver and self._hold_until and now > self._hold_until:
            self._send_from_memory()
        if self.writer and now > self._polled_at + _POLL_EVERY_S:
            self.poll()

    def hurry(self) -> None:
        """Has the store contacted now, even if the writer is waiting to try again."""
        self.writer.hurry() if self.writer else self._send_from_memory()

    def poll(self) -> None:
        """Reads the writer's reports, and restarts it if it has ended."""
        self._polled_at = time.monotonic()
        if (writer := self.writer) is None:
            return
        running = writer.listen()
        if not running and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self.writer = None
            writer.finish()
            self._start_writer()
            return
        if not running:
            writer.trouble = writer.trouble or Trouble("its writer keeps ending")
        self._take_reports(writer)
        self.outbox.check(store_works=not writer.trouble)
        if writer.trouble:
            self._warn_of(writer.trouble)

    def finish(self) -> None:
        """Waits until the store holds everything or is given up on, and lets go of the spool."""
        delivered = False
        try:
            if self.outbox.is_holding:
                self._send_from_memory()
            delivered = self.outbox.spool is not None and self._finish_writer()
        finally:
            self.outbox.release(delivered)
            self._forget_writer()

    def stop_writer(self) -> None:
        """Ends the writer at once. What it has not sent stays in the spool."""
        if self.writer:
            self.writer.abandon()
        self.ids = None
        self._forget_writer()

    def _start_writer(self) -> WriterProcess:
        if self.writer is None:
            assert self.outbox.spool
            self.writer = WriterProcess(self.outbox.spool, self._identity.store, live=True)
        return self.writer

    def _forget_writer(self) -> None:
        self.writer, self._restarts, self._polled_at = None, 0, 0.0

    def _finish_writer(self) -> bool:
        """Returns whether the store has the whole spool."""
        # `fit`, then `test`, then the exit each close the run, and a dead store may delay only the first.
        if self._is_still_failing():
            if self.writer:
                self.writer.abandon()
            return False
        writer = self._start_writer()
        delivered, trouble = writer.finish(), writer.trouble
        self._take_reports(writer)
        self._gave_up_at = -math.inf
        if trouble and not delivered:
            if not trouble.remedy:  # A permanent error delays nothing, so each stage may try again.
                self._gave_up_at = time.monotonic()
            self._warn_of(trouble, again=not (self._has_warned_of_outage or trouble.remedy))
        return delivered

    def _is_still_failing(self) -> bool:
        if writer := self.writer:
            writer.listen()
            self._take_reports(writer)
            if writer.uploading:
                return False
            if writer.trouble:
                return self._gave_up_at > -math.inf
        return time.monotonic() < self._gave_up_at + _STILL_FAILING_S

    def _send_from_memory(self) -> None:
        from perfkit.tracking.from_memory import send_from_memory  # It imports MLflow.

        def take_report(kind: str, value: Any) -> None:
            if kind == "run":
                self.ids = value[0], value[1]
            elif kind == "notice":
                self._warn_once(value)

        self.stop_writer()
        try:
            send_from_memory(self.outbox, self._identity.header, take_report)
            self._hold_until = None
        except Exception as error:
            self._hold_until, store = time.monotonic() + _HOLD_AFTER_FAILURE_S, self._identity.store
            self._warn_once(
                f"The MLflow store {store} is failing ({short_error(error, store.uri)}), and no disk has "
                "room. What is logged waits in memory, and is lost when this process ends. Free some disk "
                "space before then.",
                "nowhere",
            )
            if len(self.outbox.lines) > _MOST_IN_MEMORY_BYTES:
                self.outbox.drop_older_points()
                self._warn_once(
                    "Too many metrics waited in memory for MLflow, so the older half was dropped. "
                    "Free some disk space."
                )

    def _take_reports(self, writer: WriterProcess) -> None:
        if writer.run_id and writer.experiment_id:
            self.ids = writer.run_id, writer.experiment_id
        if writer.run_id and not writer.trouble:  # So that a later outage is warned of, and waited for.
            self._has_warned_of_outage, self._gave_up_at = False, -math.inf
        while writer.notices:
            self._warn_once(writer.notices.pop(0))

    def _warn_of(self, trouble: Trouble, again: bool = False) -> None:
        """Warns once of each permanent error and once of outages, or `again`."""
        assert self.outbox.spool
        topic = trouble.remedy or "outage"
        if again or topic not in self._warn_once:
            self._has_warned_of_outage |= not trouble.remedy
            message = undelivered_warning(self.outbox.spool, self._identity.store, trouble)
            warn(message) if topic in self._warn_once else self._warn_once(message, topic)
