"""Logs the tuner's metrics, its table of trials and its reason."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_utilities.core.rank_zero import rank_zero_info

from perfkit.formats.tuning_state import TrialRow
from perfkit.report.tables import as_csv, printable
from perfkit.trainer.run_log import RunLog


def log_trial(log: RunLog, row: TrialRow) -> None:
    figures = {
        "tuner/predicted_ms": row.predicted_ms,
        "tuner/measured_ms": row.measured_ms,
        "tuner/failed": float(row.measured_ms is None),
    }
    log.log_metrics({key: value for key, value in figures.items() if value is not None}, row.batch)


def log_table(log: RunLog, rows: Sequence[TrialRow]) -> None:
    cells = [[round(c, 3) if isinstance(c, float) else c for c in row.model_dump().values()] for row in rows]
    log.log_artifact("tuner/trials.csv", as_csv([list(TrialRow.model_fields), *cells]))


def log_reason(log: RunLog, reason: str) -> None:
    rank_zero_info(printable(f"PlacementTuner: {reason}"))
    log.log_artifact("tuner/reason.txt", f"{reason}\n")
