"""A comparison's page among a run's artifacts, where `perfkit ui` finds it again."""

from __future__ import annotations

from perfkit.tracking.finding import StoredRun
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.spool import now_ms
from perfkit.tracking.store import Store

LOGGED_PAGE = "comparison/report.html"
_TAG = "perfkit.compared_at_ms"


def log_page(page: str, to: StoredRun) -> None:
    run = TrackedRun("", store=to.store, run_id=to.run.info.run_id, tags={_TAG: now_ms()})
    run.log_artifact(LOGGED_PAGE, page)
    run.close()


def run_with_newest_page(store: Store, experiment_id: str) -> str | None:
    with store.reading() as client:
        found = client.search_runs(
            [experiment_id], f"tags.`{_TAG}` != ''", max_results=1, order_by=[f"tags.`{_TAG}` DESC"]
        )
    return found[0].info.run_id if found else None
