"""The last points of runs' metrics. MLflow's client can only fetch whole histories, which takes minutes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

Points = list[tuple[int, float]]  # step, value
_Wanted = list[tuple[str, str, int]]  # run id, key, last step
_Found = Iterator[tuple[str, str, Points]]
_WIDENING = 16
_RUNS_A_CALL, _POINTS_A_RUN = 100, 2500  # The server's limits.


def recent_points(
    client: MlflowClient, runs: Sequence[Run], keys: Iterable[str], count: int
) -> dict[str, dict[str, Points]]:
    """Returns the last `count` points in order, by run id and key. An unknown run id has no keys."""
    chosen = set(keys)
    wanted = [
        (run.info.run_id, metric.key, metric.step)
        for run in runs
        for metric in run.data.to_proto().metrics
        if metric.key in chosen
    ]
    store = client._tracking_client.store
    if hasattr(store, "engine"):
        found = list(_from_database(store.engine, wanted, count))
    elif hasattr(store, "get_host_creds"):
        try:
            found = list(_from_server(store, wanted, count))
        except Exception:  # Not every server, client or plugin has that call.
            found = list(_from_whole_histories(client, wanted))
    else:
        found = list(_from_whole_histories(client, wanted))
    recent: dict[str, dict[str, Points]] = defaultdict(dict)
    for run_id, key, points in found:
        recent[run_id][key] = points[-count:]
    return recent


def _from_database(engine: Any, wanted: _Wanted, count: int) -> _Found:
    from mlflow.store.tracking.dbmodels.models import SqlMetric
    from sqlalchemy import bindparam, select

    metrics = SqlMetric.__table__.c
    query = (
        select(metrics.step, metrics.value, metrics.is_nan)
        .where(metrics.run_uuid == bindparam("run"), metrics.key == bindparam("key"))
        .order_by(metrics.step.desc(), metrics.timestamp.desc())
        .limit(count)
    )
    with engine.connect() as connection:
        for run_id, key, _ in wanted:
            rows = connection.execute(query, {"run": run_id, "key": key}).all()
            yield run_id, key, [(step, math.nan if is_nan else value) for step, value, is_nan in rows[::-1]]


def _from_server(store: Any, wanted: _Wanted, count: int) -> _Found:
    """Asks for a range of steps, as MLflow's UI does, and widens it where a metric is logged rarely."""
    from mlflow.protos.service_pb2 import GetMetricHistoryBulkInterval as Request
    from mlflow.utils.proto_json_utils import message_to_json

    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for run_id, key, last in wanted:
        groups[key, last].append(run_id)
    for (key, last), run_ids in groups.items():
        for start in range(0, len(run_ids), _RUNS_A_CALL):
            pending, span = run_ids[start : start + _RUNS_A_CALL], count
            while pending:
                first = last - span if span < last else min(last, 0)
                request = Request(
                    run_ids=pending,
                    metric_key=key,
                    start_step=first,
                    end_step=last,
                    max_results=_POINTS_A_RUN,
                )
                answer = store._call_endpoint(Request, message_to_json(request)).metrics
                points: dict[str, Points] = {run_id: [] for run_id in pending}
                for metric in sorted(answer, key=lambda metric: (metric.step, metric.timestamp)):
                    points[metric.run_id].append((metric.step, metric.value))
                yield from ((run_id, key, own) for run_id, own in points.items())
                pending = [run_id for run_id in pending if first > 0 and len(points[run_id]) < count]
                span *= _WIDENING


def _from_whole_histories(client: MlflowClient, wanted: _Wanted) -> _Found:
    for run_id, key, _ in wanted:
        history = sorted(
            client.get_metric_history(run_id, key), key=lambda point: (point.step, point.timestamp)
        )
        yield run_id, key, [(point.step, point.value) for point in history]
