"""A user's way from `perfkit demo` to the answer, through one real MLflow server and one browser."""

import base64
import inspect
import json
import os
import re
import signal
import socket
import subprocess
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from perfkit._torch.features import why_too_old
from perfkit.cli.commands.compare import compare
from perfkit.cli.commands.demo import demo as demo_command
from perfkit.cli.demo_task.names import unused_suffix
from perfkit.cli.demo_task.pipeline import STEPS_PER_TRIAL, TRIALS
from perfkit.comparison.comparison import Comparison
from perfkit.report.runs import number
from perfkit.tracking.installed import ui_fits_pictures_side_by_side, ui_has_runs_tab
from tests.report.browser import browser_page, why_no_browser
from tests.report.support import add_run, sweep_records
from tests.support.forked import forked_python
from tests.support.tracking import WriterInProcess, answers, free_port, ready_store, runs_in, serving
from tests.support.tracking import perfkit as command

pytestmark = pytest.mark.slow
MARKUP = "<script>ran=1</script>"
LEAN = f"lean '{MARKUP}"
NO_PIPELINE = why_too_old("PipelineStrategy")
# Each writer's own process would take seconds to load MLflow.
DEMO = """
from perfkit.cli import main
from perfkit.tracking import supervisor
from tests.support.tracking import WriterInProcess

supervisor.WriterProcess = WriterInProcess
main()
"""


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [layer for _ in range(4) for layer in (nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))]
        self.net = nn.Sequential(OrderedDict([(MARKUP, nn.Linear(16, 16)), ("body", nn.Sequential(*layers))]))

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(store, name, budget):
    logger = perfkit.mlflow_logger("budgets", run_name=name, tracking_uri=store.uri)
    callbacks = [perfkit.StepProfiler(), perfkit.ActivationCheckpointing(budget=budget)]
    quiet = dict.fromkeys(("enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, logger=logger, callbacks=callbacks, log_every_n_steps=1, **quiet
    )
    trainer.fit(Task(), DataLoader(torch.randn(30 * 256, 16), batch_size=256))
    return store.client().get_run(logger.run_id)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ui"), tmp_path_factory.mktemp("script") / "demo.py"
    script.write_text(DEMO)
    store = ready_store(folder / "mlruns")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("perfkit.tracking.supervisor.WriterProcess", WriterInProcess)
        own = [train(store, "roomy", 0.9), train(store, LEAN, 0.6)]
        compare(experiment="budgets", log=True)
        output = forked_python(script, "demo", "--steps", 12).stdout
    client = store.client()
    runs = {run.info.run_name: run for run in runs_in(client, "perfkit-demo")}
    # A newer run that is no training run, with a loss that is logged rarely.
    rarely = [(step, 1 / step) for step in range(500, 20_000, 500)]
    newest = max(run.info.start_time for run in runs.values())
    other = add_run(client, "other", "rare", series={"loss": rarely}, start=newest + 1)
    return SimpleNamespace(folder=folder, store=store, output=output, runs=runs, own=own, other=other)


@pytest.fixture(scope="module")
def ui(demo):
    port, log = free_port(), demo.folder / "ui.log"
    with (
        log.open("w") as file,
        serving(
            *(port, "-m", "perfkit", "ui", "--port", port),
            cwd=demo.folder,
            stdout=file,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
        ) as process,
    ):
        printed = dict(re.findall(r"^(\w+): (http\S+)", log.read_text(), re.MULTILINE))
        address = f"http://127.0.0.1:{port}"
        yield SimpleNamespace(port=port, address=address, printed=printed, process=process, log=log)


@pytest.fixture(scope="module")
def page(ui):
    if reason := why_no_browser():
        pytest.skip(reason)
    with browser_page(ui.address, width=1280) as page:
        yield page


def test_the_demo_meets_its_budgets_and_every_run_learns_the_same(demo):
    client, runs, output = demo.store.client(), demo.runs, demo.output
    assert all(text in output for text in ("12/12", "peak MiB", "last loss", "bit-identical", "perfkit ui"))
    assert "Every run learned what plain did" in output and "memory plan: none →" in output
    plain = runs["plain"].data.metrics
    losses = [point.value for point in client.get_metric_history(runs["plain"].info.run_id, "train_loss")]
    assert len(losses) == 12 and plain["train_loss"] < losses[0]
    for budget in (0.6, 0.4):
        metrics = runs[f"budget-{budget}"].data.metrics
        limit = plain["summary/peak_mib"] - (1 - budget) * plain["summary/activation_mib"]
        assert metrics["summary/peak_mib"] <= limit and metrics["budget/predicted_peak_mib"] <= limit
        assert metrics["train_loss"] == plain["train_loss"]
    assert perfkit.compare(experiment="perfkit-demo", tracking_uri=demo.store.uri).baseline.name == "plain"
    if NO_PIPELINE:
        assert f"tuned-pipeline is left out: {NO_PIPELINE}" in output
    else:
        loss = runs["tuned-pipeline"].data.metrics["train_loss"]
        assert loss == pytest.approx(plain["train_loss"], rel=0.005)


@pytest.mark.skipif(bool(NO_PIPELINE), reason=str(NO_PIPELINE))
def test_the_demos_tuner_says_why_and_has_time_to_decide(demo, monkeypatch):
    client, tuned = demo.store.client(), demo.runs["tuned-pipeline"]
    run_id = tuned.info.run_id
    assert tuned.data.params["world_size"] == "2" and "tuner/predicted_ms" in tuned.data.metrics
    assert len(client.get_metric_history(run_id, "tuner/measured_ms")) > 1
    files = [file.path for file in client.list_artifacts(run_id, "tuner")]
    assert files == ["tuner/reason.txt", "tuner/trials.csv"]
    reason = Path(client.download_artifacts(run_id, files[0], ".")).read_text()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", demo.store.uri)
    (split,) = perfkit.load_plan(f"runs:/{run_id}/plans/placement.json").split
    assert re.match(rf"(Kept the starting placement|Moved to) \(cut before {split};", reason)
    assert reason in demo.output
    longest_round = (TRIALS + 4) * (STEPS_PER_TRIAL + 1)
    assert inspect.signature(demo_command).parameters["steps"].default >= longest_round + 5


def test_a_later_demo_has_names_of_its_own(demo):
    assert unused_suffix(demo.store) == "-v2"
    store = ready_store()
    assert unused_suffix(store) == ""
    for name in ("plain", "tuned-pipeline-v2"):  # The second demo was interrupted.
        add_run(store.client(), "perfkit-demo", name)
    assert unused_suffix(store) == "-v3"


def test_the_ui_refuses_a_missing_store_a_taken_port_and_several_stores():
    output, status = command("ui")
    assert status == 2 and "There is no MLflow store" in output and not list(Path().iterdir())
    ready_store()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output, status = command("ui", "--port", taken.getsockname()[1])
    assert status == 2 and re.search("cannot be used .* --port", output)
    ready_store("more")
    output, status = command("ui", "--tracking-uri", ".")
    assert status == 2 and "holds 2 stores" in output


def test_the_ui_serves_the_demos_runs(demo, ui):
    newest = demo.runs["budget-0.4"].info
    assert b"<title>MLflow" in answers(ui.port, "/")
    plan = answers(ui.port, f"/get-artifact?run_uuid={newest.run_id}&path=plans/memory.json")
    assert json.loads(plan)["version"] == 1
    assert ui.printed["Runs"].startswith(f"{ui.address}/#/experiments/{newest.experiment_id}")
    assert sorted(path.name for path in demo.folder.iterdir()) == ["mlruns", "ui.log"]


def test_a_server_gives_the_same_runs_as_its_database(demo, ui, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient.get_metric_history", None)  # It would be slow for long runs.
    for wanted in (["roomy", LEAN], [demo.other]):
        served, stored = (
            perfkit.compare(wanted, tracking_uri=uri).runs for uri in (ui.address, demo.store.uri)
        )
        assert served == stored and [len(points) for points in stored[0].recent.values()] == [20]
        assert list(stored[0].plans) == ["checkpoint"] * (len(wanted) > 1)
    assert perfkit.compare(filter="params.budget = '0.9'", tracking_uri=ui.address).labels == ["roomy"]
    with pytest.raises(perfkit.PerfkitError, match="MLflow refuses the filter"):
        perfkit.compare(filter="budget is small", tracking_uri=ui.address)


def shown_report(page, heading):
    frame = page.frame_locator("iframe[class$=html-iframe]")
    frame.get_by_role("heading", level=1).filter(has_text=heading).wait_for()
    body = frame.locator("body")
    widths = body.evaluate("() => Promise.all([...document.images].map(i => i.decode().then(() => i.width)))")
    assert widths and min(widths) > 300
    assert body.evaluate("() => [window.ran, document.scripts.length]") == [None, 0]
    assert body.evaluate("body => body.scrollWidth <= body.clientWidth")
    return body.text_content(), len(widths)


def test_the_first_address_opens_on_the_demos_verdict(demo, ui, page):
    page.goto(ui.printed["Comparison"])
    text, _ = shown_report(page, "Run comparison")
    assert all(name in text for name in demo.runs) and "no other run beats in both time and memory" in text
    frame = page.frame_locator("iframe[class$=html-iframe]")
    boxes = [frame.get_by_text(f"{it}:").bounding_box() for it in ("Fastest", "Smallest", "Learning")]
    assert (
        all(box["y"] < 500 for box in boxes)
        and boxes[-1]["y"] < frame.locator("table").first.bounding_box()["y"]
    )
    if NO_PIPELINE:
        return
    ranks = [demo.runs["tuned-pipeline"].data.metrics[f"summary/rank{rank}/peak_mib"] for rank in (0, 1)]
    cells = frame.get_by_role("row").filter(has_text="tuned-pipeline").first.locator("td").all_inner_texts()
    assert [cell.split("\n")[0] for cell in cells[2:4]] == [number(sum(ranks)), number(max(ranks))]


def test_the_second_address_lists_step_time_peak_memory_and_loss(demo, ui, page):
    page.goto(ui.printed["Runs"])
    headers = [
        page.get_by_role("columnheader").filter(has_text=key).first
        for key in ("step_ms", "peak_mib", "train_loss")
    ]
    for header in headers:
        header.wait_for()
    edges = [box["x"] + box["width"] for box in (header.bounding_box() for header in headers)]
    assert max(edges) <= 1280
    if ui_has_runs_tab():  # MLflow 3.1 has an order of its own.
        duration = page.get_by_role("columnheader").filter(has_text="Duration").first
        assert edges == sorted(edges) and edges[-1] <= duration.bounding_box()["x"] + 1
    loss = demo.runs["plain"].data.metrics["train_loss"]
    page.get_by_role("gridcell").filter(has_text=str(loss)[:5]).first.wait_for()
    page.get_by_role("link", name="budget-0.4").click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html", exact=True).click()
    assert "Memory plan" in shown_report(page, "budget-0.4")[0]


def own_runs(demo, ui):
    """The plain list of the experiment whose names hold markup."""
    address = ui.printed["Runs"].partition("&")[0]
    return re.sub(r"experiments/\d+", f"experiments/{demo.own[0].info.experiment_id}", address)


def test_a_runs_metrics_are_grouped_and_its_reports_show(demo, ui, page):
    page.goto(own_runs(demo, ui))
    page.get_by_role("link", name="roomy").wait_for()
    page.get_by_role("link", name=LEAN).click()
    page.get_by_role("tab", name="Model metrics").click()
    for group in ("time", "memory", "throughput"):
        page.get_by_text(re.compile(rf"^{group}\s*\(\d+\)$")).first.wait_for()

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html", exact=True).click()
    text, pictures = shown_report(page, LEAN)
    assert f"{number(demo.own[1].data.metrics['summary/step_ms'])} ms a step" in text
    assert "Checkpoint plan" in text and f"net.{MARKUP}" in text and pictures == 2
    assert "train_loss" in text

    page.get_by_text("comparison", exact=True).click()
    page.get_by_text("report.html", exact=True).nth(1).wait_for()  # The folder has opened.
    page.get_by_text("report.html", exact=True).first.click()
    text, _ = shown_report(page, "Run comparison")
    assert f"{LEAN} takes" in text and "budget: 0.9 → 0.6" in text and "also recomputes" in text
    assert page.evaluate("window.ran") is None


def two_shown(pictures):
    """The box and the source of each. MLflow replaces the pictures as they load, so it tries again."""
    for _ in range(100):
        pictures.nth(1).wait_for()
        found = pictures.evaluate_all("""images => Promise.all(images.map(async image => {
            await image.decode();
            const source = await (await fetch(image.src)).text();
            return [image.getBoundingClientRect().toJSON(), source];
        })).catch(() => [])""")
        if len(found) == 2 and all(box["width"] for box, _ in found):
            return found
        pictures.page.wait_for_timeout(200)
    pytest.fail("MLflow never showed two pictures.")


@pytest.mark.skipif(not ui_fits_pictures_side_by_side(), reason="MLflow 3.1 lets the pictures overlap")
def test_mlflows_compare_page_puts_two_runs_summaries_and_plans_side_by_side(demo, ui, page):
    page.set_viewport_size({"width": 1440, "height": 1400})
    page.goto(own_runs(demo, ui))
    page.get_by_role("link", name="roomy").wait_for()
    page.get_by_role("columnheader").get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("link", name="summary/activation_mib", exact=True).wait_for(state="attached")

    for file, expected in (("summary.svg", "activations MiB"), ("plan.svg", "<image")):
        page.get_by_text(file, exact=True).click()
        pictures = page.get_by_role("img", name=file, exact=True)
        (left, right), sources = zip(*two_shown(pictures), strict=True)
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] and left["width"] > 300
        assert sorted("roomy" in source for source in sources) == [False, True]
        assert all(expected in source and "<script" not in source for source in sources)


@pytest.mark.parametrize("count", [4, 30])
def test_the_page_on_a_phone_and_at_1280_px(page, count):
    own = page.context.new_page()
    own.set_content(Comparison(sweep_records(count)).to_html())
    table = own.locator(".wide").first
    cue, row = table.get_by_text("Scroll for more columns"), table.get_by_role("row").nth(2)
    value, ratio = row.locator("td").nth(1), row.locator("small").first
    assert table.get_by_role("row").count() == 1 + count and not cue.is_visible()
    assert ratio.bounding_box()["y"] > value.bounding_box()["y"] + 14

    own.set_viewport_size({"width": 390, "height": 800})
    assert own.evaluate("document.documentElement.scrollWidth") <= 390
    assert 0 < cue.bounding_box()["x"] < 390 - cue.bounding_box()["width"]
    name, last = row.locator("td").first, row.locator("td").last
    before = name.bounding_box()["x"]
    assert last.bounding_box()["x"] > 390
    last.click()  # It scrolls there.
    assert name.bounding_box()["x"] == pytest.approx(before, abs=1) and last.bounding_box()["x"] < 390

    own.set_content(base64.b64decode(own.locator("img").get_attribute("src").partition(",")[2]).decode())
    boxes = "all => all.map(it => it.getBoundingClientRect().toJSON())"
    labels = own.locator("text").filter(has_text="trial-").evaluate_all(boxes)
    points = own.locator("g[clip-path] > use").evaluate_all(boxes)
    assert len(labels) >= 4 and len(points) > count
    for index, label in enumerate(labels):
        for other in (*points, *labels[:index]):
            assert any(
                label[end] <= other[start] or other[end] <= label[start]
                for start, end in (("left", "right"), ("top", "bottom"))
            )
    own.close()


def test_ctrl_c_ends_the_ui_and_its_server_without_a_traceback(ui):
    """It comes last, since it stops the server."""
    before = len(ui.log.read_text())
    os.killpg(ui.process.pid, signal.SIGINT)  # A terminal sends it to every process of the command.
    assert ui.process.wait(60) == 130 and not answers(ui.port)
    assert "Traceback" not in ui.log.read_text()[before:]
