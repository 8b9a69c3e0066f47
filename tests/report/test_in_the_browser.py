"""A user's way through the real MLflow UI, from `perfkit ui` to two plans side by side."""

import re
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
from perfkit.cli.commands.compare import compare
from perfkit.report.runs import number
from perfkit.tracking.installed import ui_fits_pictures_side_by_side
from perfkit.tracking.reading import read_runs
from perfkit.tracking.store import Store
from tests.report.browser import browser_page, why_no_browser
from tests.report.support import add_run
from tests.support.tracking import free_port, ready_store, serving

pytestmark = pytest.mark.slow
MARKUP = "<script>ran=1</script>"
LEAN = f"lean '{MARKUP}"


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
def ui(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ui"), free_port()
    store = ready_store(folder / "mlruns")
    runs = [train(store, "roomy", 0.9), train(store, LEAN, 0.6)]
    compare(experiment="budgets", log=True, tracking_uri=store.uri)
    # A newer run that is no training run, with a loss that is logged rarely.
    rarely = [(step, 1 / step) for step in range(500, 20_000, 500)]
    client = store.client()
    other = add_run(client, "other", "rare", series={"loss": rarely}, start=runs[1].info.start_time + 1)
    with (
        (folder / "ui.log").open("w") as log,
        serving(
            port, "-m", "perfkit", "ui", "--port", port, cwd=folder, stdout=log, stderr=subprocess.STDOUT
        ),
    ):
        printed = re.search(r"Open (\S+)", Path(log.name).read_text())[1]
        yield SimpleNamespace(
            address=f"http://127.0.0.1:{port}", printed=printed, runs=runs, other=other, store=store
        )


@pytest.fixture(scope="module")
def page(ui):
    if reason := why_no_browser():
        pytest.skip(reason)
    with browser_page(ui.address, height=1400) as page:
        yield page


def test_a_server_gives_the_same_runs_as_its_database(ui, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient.get_metric_history", None)  # It would be slow for long runs.
    for wanted in (["roomy", LEAN], [ui.other]):
        served, stored = (read_runs(store, wanted) for store in (Store(ui.address), ui.store))
        assert served == stored and [len(points) for points in stored[0].recent.values()] == [20]
        assert list(stored[0].plans) == ["checkpoint"] * (len(wanted) > 1)


def shown_report(page, heading):
    frame = page.frame_locator("iframe[class$=html-iframe]")
    frame.get_by_role("heading", level=1).filter(has_text=heading).wait_for()
    body = frame.locator("body")
    widths = body.evaluate("() => Promise.all([...document.images].map(i => i.decode().then(() => i.width)))")
    assert widths and min(widths) > 300
    assert body.evaluate("() => [window.ran, document.scripts.length]") == [None, 0]
    assert body.evaluate("body => body.scrollWidth <= body.clientWidth")
    return body.text_content(), len(widths)


def test_the_experiment_opens_on_its_runs_whose_metrics_are_grouped_and_whose_reports_show(ui, page):
    page.goto(ui.printed)
    page.get_by_role("link", name="roomy").wait_for()
    page.get_by_role("link", name=LEAN).click()
    page.get_by_role("tab", name="Model metrics").click()
    for group in ("time", "memory", "throughput"):
        page.get_by_text(re.compile(rf"^{group}\s*\(\d+\)$")).first.wait_for()

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html", exact=True).click()
    text, pictures = shown_report(page, LEAN)
    assert f"{number(ui.runs[1].data.metrics['summary/step_ms'])} ms a step" in text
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
def test_mlflows_compare_page_puts_summaries_and_plans_side_by_side(ui, page):
    page.goto(ui.printed)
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
