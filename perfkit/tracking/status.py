"""Sets a run's status, unless a later fit has set it. Machines' clocks differ, so times alone cannot tell."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag

from perfkit.tracking import spool as records
from perfkit.tracking.spool import Spool, SpoolHeader, parse_record

# When the logger that last set the status was made, and when it set it.
STATUS_TAG = "perfkit.status_from"
# When the logger that began the run was made. A run that a resumed fit had to create lacks it.
OPENER_TAG = "perfkit.opened_by"


@dataclass
class _History:
    """What a spool's records say of its part of the run."""

    last_ms: int
    opened: bool = False  # It began a new run.
    running: bool = False
    closed: bool = False
    last_points: dict[str, tuple[int, int]] = field(default_factory=dict)  # step and time, by key


class RunStatus:
    """Sends one spool's statuses to its run, except those that a later fit has overtaken."""

    def __init__(self, spool: Spool, header: SpoolHeader, live: bool) -> None:
        """`live`: the process that logs is still there, so what it says is news."""
        self._spool, self._created_ms, self._live = spool, header.created_ms, live
        self._continues = header.must_exist

    def opening_tags(self) -> dict[str, str]:
        """Returns the tags for a run that is being created from this spool."""
        return {OPENER_TAG: str(self._created_ms)} if self._history().opened else {}

    def update(self, client: MlflowClient, run_id: str, status: str, ms: int) -> None:
        """Sets the status that the spool recorded at time `ms`, unless the run has a later one."""
        if self._is_opening(status, ms):  # A run is created as running.
            return
        run = client.get_run(run_id)
        if self._live or self._is_news(run, ms, self._history()):
            self._set(client, run, status, ms)

    def end_abandoned(self, client: MlflowClient, run_id: str) -> None:
        """Ends a run that the spool began and that nothing ended."""
        history = self._history()
        if history.running:
            run = client.get_run(run_id)
            if run.info.status == "RUNNING" and self._is_news(run, history.last_ms, history):
                self._set(client, run, "FINISHED" if history.closed else "KILLED", history.last_ms)

    def _is_opening(self, status: str, ms: int) -> bool:
        return status == "RUNNING" and ms == self._created_ms and not self._continues

    def _is_news(self, run: Run, ms: int, history: _History) -> bool:
        """Whether this spool's status is later than the one in the store."""
        setter, set_ms = None, 0
        with contextlib.suppress(ValueError):
            setter, set_ms = map(int, run.data.tags.get(STATUS_TAG, "").split())
        is_latest = ms >= max(set_ms, 0 if run.info.status == "RUNNING" else run.info.end_time or 0)
        if setter == self._created_ms:
            return is_latest
        if history.opened or run.info.start_time == self._created_ms:  # Any other logger came later.
            return is_latest and setter is None
        if self._continues and (setter, set_ms) == (run.info.start_time, run.info.end_time):
            return True  # The fit that began the run ended it, and this one was given its id.
        if run.data.tags.get(OPENER_TAG) == str(setter):
            return True  # This fit resumed that one, so it came later, whatever its clock says.
        stored = {point.key: (point.step, point.timestamp) for point in run.data.to_proto().metrics}
        shared = stored.keys() & history.last_points.keys()
        # Where the spool's points lead the run, it trained on from the others, whatever its clock says.
        got_furthest = bool(shared) and all(stored[key] == history.last_points[key] for key in shared)
        return is_latest or got_furthest

    def _set(self, client: MlflowClient, run: Run, status: str, ms: int) -> None:
        run_id = run.info.run_id
        client.log_batch(run_id, tags=[RunTag(STATUS_TAG, f"{self._created_ms} {ms}")], synchronous=True)
        if status != "RUNNING":
            client.set_terminated(run_id, status, ms)
        elif run.info.status != "RUNNING":
            client.update_run(run_id, status)

    def _history(self) -> _History:
        history, offset = _History(self._created_ms), 0
        while (chunk := self._spool.read(offset))[0]:
            lines, offset = chunk
            for line in [line for line in lines[:-20] if not records.holds_metrics(line)] + lines[-20:]:
                with contextlib.suppress(ValueError, TypeError, LookupError):
                    kind, ms, *rest = parse_record(line)
                    history.last_ms = max(history.last_ms, ms)
                    history.closed |= kind == records.CLOSED
                    if kind == records.METRICS:
                        for key in rest[1]:
                            point = rest[0], ms
                            history.last_points[key] = max(point, history.last_points.get(key, point))
                    elif kind == records.STATUS:
                        history.opened |= self._is_opening(rest[0], ms)
                        history.running, history.closed = rest == ["RUNNING"], False
        return history
