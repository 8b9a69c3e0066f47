"""A sweep of layer benchmarks as MLflow runs.

Each variant is a run, and a metric's step is the batch size. So MLflow's own charts lay the variants
over one another.
"""

from __future__ import annotations

import hashlib
import json
from contextlib import ExitStack

from perfkit.bench.report import BenchmarkReport
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store

EXPERIMENT = "perfkit-bench"
SWEEP_TAG = "perfkit.sweep"
_WRITERS_AT_ONCE = 6
_METRICS = {
    "wall_median_ms": "time/{}/wall_ms",
    "forward_median_ms": "time/{}/forward_ms",
    "backward_median_ms": "time/{}/backward_ms",
    "time_ratio": "time/{}/ratio",
    "peak_mib": "memory/{}/peak_mib",
    "activation_mib": "memory/{}/activation_mib",
    "memory_ratio": "memory/{}/ratio",
}


def log_sweep(report: BenchmarkReport, store: Store) -> None:
    """Logs a finished sweep. Logging the same sweep again changes nothing.

    It waits until the end because MLflow's writer process would disturb the timings.
    """
    artifacts = {
        "bench/results.json": report.results.to_json(),
        "bench/report.csv": report.to_csv(),
        "bench/ratios.svg": report.to_svg(),
    }
    for first in range(0, len(report.variants), _WRITERS_AT_ONCE):
        with ExitStack() as runs:
            for variant in report.variants[first : first + _WRITERS_AT_ONCE]:
                run = TrackedRun(EXPERIMENT, store=store, tags={SWEEP_TAG: report.results.key})
                run.continue_run(
                    hashlib.sha256(f"{report.results.key}{variant}".encode()).hexdigest()[:32], variant
                )
                _log_variant(runs.enter_context(run), report, variant)
                for path, content in artifacts.items():
                    run.log_artifact(path, content)


def _log_variant(run: TrackedRun, report: BenchmarkReport, variant: str) -> None:
    results, config = report.results, report.results.config
    rows = [row for row in report.rows if row.case.variant == variant]
    params = config.model_dump(exclude={"format", "version", "layers", "variants"}) | results.machine
    params["variant"] = " + ".join((config.variants or {}).get(variant, [variant]))
    params |= {f"layer/{name}": json.dumps(options) for name, options in (config.layers or {}).items()}
    params |= {
        f"status/{case.layer}/{case.batch_size}": f"{case.status}: {case.reason}"
        for case in (row.case for row in rows)
        if case.status != "ok"
    }
    run.log_params(params)
    for row in rows:
        figures = row.figures()
        metrics = {
            key.format(row.case.layer): figures[name] for name, key in _METRICS.items() if name in figures
        }
        run.log_points([(results.started_ms, row.case.batch_size, metrics)])
