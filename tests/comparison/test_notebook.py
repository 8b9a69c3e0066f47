"""What a real Jupyter kernel shows of a cell's last line."""

import base64
import re
from xml.etree import ElementTree

import pytest
import warm_start

from tests.report.support import SAMPLES, add_run, summary
from tests.support.tracking import REPOSITORY, ready_store

manager = pytest.importorskip("jupyter_client.manager")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code, and gives its result by MIME type, or else what it printed."""
    folder = tmp_path_factory.mktemp("kernel")
    store = ready_store(folder / "mlruns")
    for name, ms in (("plain", 300), ("plain", 100), ("$lean$", 125)):
        add_run(store.client(), "e", name, summary(ms, 40_000 / ms) | {"train_loss": 1})
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(folder / "jupyter"))
        patch.setenv(warm_start.KIND, "all")
        kernel, client = manager.start_new_kernel(startup_timeout=300, cwd=str(folder))

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)["content"]
        contents = [message["content"] for message in messages]
        assert reply["status"] == "ok" and not any("traceback" in it for it in contents), contents
        printed = "".join(it["text"] for it in contents if it.get("name") == "stdout")
        return next((it["data"] for it in contents if "data" in it), printed)

    try:
        run(
            f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); import perfkit; samples = {str(SAMPLES)!r}"
        )
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("code", "words", "heading", "pictures"),
    [
        ("perfkit.load_plan(samples + '/checkpoint-plan-v1.json')", "activation peak: 1.4 MiB", "held", 1),
        ("perfkit.load_plan(samples + '/memory-plan-v1.json')", "tiled_loss: saves", "least peak MiB", 1),
        ("perfkit.load_plan(samples + '/placement-plan-v1.json')", "cuda:1: 3 layers", "device", 1),
        ("perfkit.load_plan(samples + '/parallel-plan-v1.json')", "filter over 0-1", "compute ms", 1),
        ("perfkit.BenchmarkResult.load(samples + '/benchmark-v1.json')", "Peak memory 712 B", "median", 0),
        ("perfkit.BenchmarkReport.load(samples + '/bench-results-v1.json')", "2.00×", "fake_quant", 1),
        ("perfkit.compare(['plain', '$lean$'])", "plain, at 100.0 ms a step", "step ms", 1),
    ],
    ids=["checkpoint", "memory", "placement", "parallel", "result", "report", "compare"],
)
def test_tables_and_pictures_show_inline_and_read_as_text(cell, code, words, heading, pictures):
    shown = cell(code)
    text, html = shown["text/plain"], shown["text/html"]
    assert words in text and words in html and re.search(f"<th[^>]*>{heading}</th>", html)
    assert len(text.splitlines()) > 2 and max(map(len, text.splitlines())) < 160 and "\\n" not in text
    assert cell("print(_)") == text + "\n" and "<body" not in html and "<script" not in html
    images = re.findall(r"svg\+xml;base64,([^\"]+)", html)
    assert [ElementTree.fromstring(base64.b64decode(it)).tag[-3:] for it in images] == ["svg"] * pictures


def test_a_shared_name_means_the_newest_and_a_line_says_so(cell):
    printed = cell("perfkit.compare(['plain', '$lean$']).print()")
    assert (
        "2 runs are named plain. This is the newest" in printed and "$lean$ takes 1.25× the time" in printed
    )


FIT = """
import pytorch_lightning as pl, torch

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

profiler = perfkit.StepProfiler()
off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[profiler], **off)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(40, 8), batch_size=4))
"""


def test_the_profiler_and_its_report_show_their_tables_and_picture(cell):
    cell(FIT)
    shown, report = cell("profiler"), cell("profiler.report()")
    text, html = shown["text/plain"], shown["text/html"]
    assert report == shown and cell("print(profiler)") == cell("print(profiler.report())") == text + "\n"
    assert "layer" in text and len(text.splitlines()) > 5 and "\\n" not in text
    assert "ms a step" in html and re.search("<th[^>]*>mean ms</th>", html) and "<script" not in html
    (image,) = re.findall(r"svg\+xml;base64,([^\"]+)", html)
    assert ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg")
