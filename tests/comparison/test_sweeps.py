"""Choosing and ordering the runs of a sweep, in one store or several."""

import csv
from pathlib import Path

import pytest

import perfkit
from tests.report.support import add_run, summary
from tests.support.tracking import WriterInProcess, ready_store
from tests.support.tracking import perfkit as command


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = ready_store(tmp_path_factory.mktemp("sweep"))
    client = store.client()

    def trial(name, ms, rate, accuracy, **options):
        params = {"lr": rate, "precision": "bf16" if ms < 100 else "32", "model": "Net"}
        return add_run(client, "e", name, summary(ms) | {"val_acc": accuracy}, params, **options)

    old = add_run(client, "e", "sweep")
    trial("trial-1", 500, 1, 0.1, parent=old)
    parent = add_run(client, "e", "sweep", {"best_loss": 0.1}, {"sampler": "tpe"})
    add_run(client, "e", "crashed", parent=parent, status="FAILED")
    trial("trial-9", 100, 0.1, 0.7, parent=parent)
    trial("trial-10", 50, 1e-05, 0.9, parent=parent)
    trial("fold", 80, 0.02, 0.8, parent=add_run(client, "e", "group", parent=parent))
    trial("alone", 200, 3, 0.95)
    return store


@pytest.fixture(autouse=True)
def _in_the_store(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)


def names(*runs, **options):
    return list(perfkit.compare(*runs, **options).to_dataframe().run)


@pytest.mark.slow
def test_a_sweeps_trials_with_a_column_for_each_parameter_that_varies():
    options = ["--filter", "metrics.val_acc > 0.5", "--sort", "val_acc DESC", "--csv", "out.csv"]
    output, status = command("compare", "--parent", "sweep", *options)
    assert (
        status == 0
        and "Against trial-9, by val_acc DESC run step ms peak MiB frontier lr precision ─" in output
    )
    assert "trial-10 50.0 400.0 yes 1e-05 bf16 0.50×" in output and "2 runs are named sweep" in output
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8").splitlines()))
    assert [(row["run"], row["param:lr"], row["metric:val_acc"]) for row in rows] == [
        ("trial-10", "1e-05", "0.9"),
        ("fold", "0.02", "0.8"),
        ("trial-9", "0.1", "0.7"),
    ]
    assert "param:model" not in rows[0]


@pytest.mark.parametrize(
    ("sort", "order"),
    [
        (None, "trial-9 crashed trial-10 fold"),
        ("step_ms", "trial-10 fold trial-9 crashed"),
        ("params.lr desc", "trial-9 fold trial-10 crashed"),
        ("metrics.`summary/step_ms` ASC", "trial-10 fold trial-9 crashed"),
        ("run", "crashed fold trial-9 trial-10"),
    ],
)
def test_sorting_keeps_the_baseline_and_puts_what_is_missing_last(sort, order):
    comparison = perfkit.compare(parent="sweep", sort=sort)
    assert list(comparison.to_dataframe().run) == order.split() and comparison.baseline.name == "trial-9"


def test_a_filter_alone_and_a_baseline_from_outside_it():
    assert names(filter="params.precision = 'bf16' and metrics.val_acc > 0.85") == ["trial-10"]
    assert names(filter="params.precision = 'bf16'", baseline="alone") == ["alone", "trial-10", "fold"]


def test_a_run_with_no_steps_is_never_the_baseline():
    text = repr(perfkit.compare(experiment="e"))
    assert "Against trial-1" in text and "0.20×" in text and "are left out: sweep, sweep, group." in text
    assert "sweep has no steps, so the baseline is fold." in repr(perfkit.compare(["sweep", "fold"]))
    with pytest.raises(perfkit.PerfkitError, match=r"'sweep' has no steps.*such as 'trial-9'"):
        perfkit.compare(parent="sweep", baseline="sweep")
    output, status = command("compare", "crashed", "trial-9", "fold", "--fail-if-slower", "5%")
    assert status == 2 and "cannot judge the step time of 'crashed'" in output


def test_the_stores_of_a_hydra_multirun(monkeypatch):
    Path("multirun").mkdir()
    stores, ids = [], []
    for job, ms in enumerate((100, 80)):
        Path(f"multirun/{job}").mkdir()
        stores.append(ready_store(f"multirun/{job}/mlruns"))
        series = {"train_loss": [(step, ms) for step in range(5)]}
        ids.append(
            add_run(stores[-1].client(), "e", "job", summary(ms), {"lr": ms}, series=series, start=1 + job)
        )
    for uri in (Path("multirun"), "multirun/*/mlruns", [store.uri for store in stores]):
        comparison = perfkit.compare(tracking_uri=uri)
        assert list(comparison.to_dataframe()["param:store"]) == ["0", "1"]
        assert [run.recent["train_loss"][0][1] for run in comparison.runs] == [100, 80]

    monkeypatch.setattr("perfkit.tracking.supervisor.WriterProcess", WriterInProcess)
    options = [word for store in stores for word in ("--tracking-uri", store.database)]
    output, status = command("compare", ids[0], "job", *options, "--log")
    assert (
        status == 0 and f"2 runs are named job. This is the newest, {ids[1]}." in output and "0.80×" in output
    )
    assert [file.path for file in stores[1].client().list_artifacts(ids[1])] == ["comparison"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "No runs were named"), ({"runs": [7]}, "such as logger.run_id"), ({"sort": ["a"]}, "is not text")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(perfkit.PerfkitError, match=message):
        perfkit.compare(**arguments)
