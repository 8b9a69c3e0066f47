"""Runs the search of `perfkit parallelize`, and prints and logs its plan."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import typer

from perfkit.formats.parallel_plan import ParallelPlan, PlannedLayer
from perfkit.layer_parallel.command.request import ParallelizeRequest
from perfkit.layer_parallel.command.sources import machine_and_timer, network_of
from perfkit.layer_parallel.plan_log import log_plan, predicted_metrics
from perfkit.layer_parallel.planning.configurations import count_configurations, device_counts
from perfkit.layer_parallel.planning.layers import Network
from perfkit.layer_parallel.planning.planner import plan_parallel
from perfkit.report.tables import Table, print_tables, printable
from perfkit.tracking.run import TrackedRun
from perfkit.tracking.store import Store

EXPERIMENT = "perfkit-parallelize"
_SEARCHES = {"data_parallel": "data parallel", "chain": "chain", "jia": "Jia", "multi_chain": "multi-chain"}


def show_configurations(request: ParallelizeRequest, as_json: bool) -> None:
    network, rows = network_of(request.model, request.batch_size), []
    for devices in device_counts(request.devices):
        counts = count_configurations(network, devices)
        rows.append((devices, max(counts, default=0), sum(counts), round(sum(map(math.log10, counts)), 1)))
    if as_json:
        names = ("devices", "most_in_a_layer", "in_all_layers", "log10_combinations")
        typer.echo(json.dumps({"configurations": [dict(zip(names, row, strict=True)) for row in rows]}))
        return
    header = ("Devices", "Most in a layer", "In all layers", "Combinations")
    cells = [(*map(str, row[:3]), f"10^{row[3]:g}") for row in rows]
    print_tables([Table(f"Configurations of {request.model}", header, cells)])


def run_search(
    request: ParallelizeRequest, output: Path | None, as_json: bool, tracking_uri: str | None
) -> None:
    store = Store.chosen(tracking_uri)
    network = network_of(request.model, request.batch_size, timed_here=request.profile is None)
    machine, timer = machine_and_timer(request, network)  # before the run's writer could disturb it
    with TrackedRun(EXPERIMENT, run_name=f"{request.model} on {request.devices}", store=store) as run:
        settings = {
            "model": request.model,
            "devices": request.devices,
            "batch_size": network.batch_size,
            "profile": request.profile_path and str(request.profile_path),
            "bandwidth_bytes_per_us": machine.bandwidth / 1000,
            "latency_us": machine.latency_ms * 1000,
            "amplification_limit": request.amplification_limit,
        }
        run.log_params(settings)
        started = time.perf_counter()
        plan = plan_parallel(network, machine, timer, amplification_limit=request.amplification_limit)
        seconds = time.perf_counter() - started
        notes = _notes(request, plan)
        if as_json:
            typer.echo(json.dumps(settings | _summary(plan) | {"search_seconds": seconds}))
            for note in notes:
                typer.echo(printable(note), err=True)
        else:
            totals = (
                f"Links of {machine.bandwidth / 1e6:.4g} GB/s and {machine.latency_ms * 1000:.4g} µs. "
                f"Devices used: {plan.devices_used}, for {plan.device_ms:.2f} device-ms. "
                f"Searched in {seconds:.2f} s."
            )
            print_tables(_tables(request.model, network, plan), [totals, *notes])
        # The run gets the plan first, so that a path that cannot be written loses nothing.
        run.log_metrics(
            {"search/seconds": seconds, "parallel/device_ms": plan.device_ms} | predicted_metrics(plan)
        )
        log_plan(run, plan)
        if output is not None:
            plan.save(output)
            typer.echo(printable(f"Saved as {output}"), err=as_json)
    typer.echo(f"The plan is logged in the MLflow experiment {EXPERIMENT}: see `perfkit ui`.", err=as_json)


def _summary(plan: ParallelPlan) -> dict[str, Any]:
    return {
        "planned_ms": plan.predicted_ms,
        "data_parallel_ms": plan.searches_ms.get("data_parallel"),
        "devices_used": plan.devices_used,
        "device_ms": plan.device_ms,
        "searches_ms": plan.searches_ms,
        "estimated": {layer.name: layer.estimated for layer in plan.layers if layer.estimated},
        "layers": [
            {"name": layer.name, **layer.model_dump(exclude={"module", "call", "inputs"})}
            for layer in plan.layers
        ],
    }


def _tables(model: str, network: Network, plan: ParallelPlan) -> list[Table]:
    def row(layer: PlannedLayer) -> list[str]:
        times = (layer.start_ms, layer.transfer_ms, layer.compute_ms, layer.sync_ms)
        unmeasured = [*layer.estimated, *(f"{name} (scaled)" for name in layer.scaled)]
        return [layer.name, str(layer.split), *(f"{ms:.3f}" for ms in times), ", ".join(unmeasured)]

    header = ["Layer", "Split", "Start ms", "Move ms", "Compute ms", "Sync ms", "Estimated"]
    rows = [row(layer) for layer in plan.layers if layer.op != "other" or layer.total_ms]
    width = len(header) - (not any(cells[-1] for cells in rows))
    baseline = plan.searches_ms.get("data_parallel")
    totals = [
        (name, f"{ms:.3f}", f"{baseline / ms:.2f}×" if baseline and ms else "")
        if (ms := plan.searches_ms.get(key)) is not None
        else (name, "no plan", "")
        for key, name in _SEARCHES.items()
    ]
    title = f"{model} on {plan.devices} device{'s' * (plan.devices > 1)}, batch {network.batch_size}"
    return [
        Table(title, header[:width], [cells[:width] for cells in rows]),
        Table("Searches", ("Search", "Step ms", "Speed-up"), totals),
    ]


def _notes(request: ParallelizeRequest, plan: ParallelPlan) -> list[str]:
    notes = []
    if missing := Counter(name for layer in plan.layers for name in layer.estimated):
        listed = ", ".join(
            f"{name} in {count} layer{'s' * (count > 1)}" for name, count in missing.most_common()
        )
        notes.append(f"Missing from the profile, and estimated from FLOPs and bytes: {listed}.")
    if scaled := sum(bool(layer.scaled) for layer in plan.layers):
        notes.append(f"Layers whose shard is scaled from the profile's nearest shape: {scaled}.")
    if request.profile and request.profile.passed_over:
        notes.append(f"Rows of these kinds were passed over: {', '.join(request.profile.passed_over)}.")
    if not any(layer.op != "other" for layer in plan.layers):
        notes.append("No layer can be split. That takes a 2-d convolution, or a Linear on (batch, features).")
    return notes
