"""The summary's figures are true of the whole fit, and reach the process that asked for them."""

import copy
import re
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger

from perfkit import ActivationCheckpointing, StepProfiler
from tests.pipeline.models import Mlp
from tests.pipeline.support import piped
from tests.support.budgets import QUIET, Task, loader, rows, train
from tests.support.ranks import on_ranks


def test_the_peak_is_the_fits_highest_with_the_steady_one_beside_it():
    profiler = StepProfiler()
    run = train(Task, rows(size=[256, 256, 256, 1024, *[256] * 5]), extra=[profiler])
    assert profiler.summary["summary/peak_mib"] * 2**20 == pytest.approx(max(run.peaks), rel=0.01)
    assert profiler.summary["summary/steady_peak_mib"] * 2**20 == pytest.approx(run.peaks[-1], rel=0.01)


@pytest.mark.parametrize(("steps", "says_so"), [(3, True), (12, False)])
def test_a_fit_without_a_steady_batch_says_so(steps, says_so):
    train(Task, rows(steps, 8), extra=[profiler := StepProfiler()], measure=False)
    assert (f"No batch of {steps} was steady" in profiler.report()) is says_so


@pytest.mark.slow
def test_results_come_back_from_spawned_ranks(warm_start):
    warm_start("torch")
    callbacks = [StepProfiler(), ActivationCheckpointing(0.6)]
    copies = copy.deepcopy(callbacks)
    strategy = pl.strategies.DDPStrategy(start_method="spawn")
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=callbacks, **QUIET
    )
    trainer.fit(Task(), loader(torch.stack(rows(6))))
    assert callbacks[0].summary["summary/batches"] == 3 and "Where the fit goes" in callbacks[0].report()
    assert callbacks[1].plan.recompute
    assert not copies[0].summary and copies[1].plan is None


class Unbalanced(Mlp):
    def forward(self, x):
        hidden = self.blocks(x)
        time.sleep(0.04)  # Only the last stage gets here.
        return self.head(hidden)


def profiled_pipeline():
    profiler = StepProfiler()
    piped(Unbalanced, ["blocks.2"], microbatches=2, callbacks=[profiler], max_epochs=6, logger=CSVLogger("."))
    return profiler.summary, profiler._profile


@pytest.mark.slow
def test_a_pipelines_wait_is_shown_as_waiting_and_the_pages_shares_agree():
    (summary, profile), _ = on_ranks(2, profiled_pipeline)
    means = {key: ms for key, ms in summary.items() if key.endswith("_mean_ms")}
    step_ms = means.pop("summary/step_mean_ms")
    assert sum(means.values()) == pytest.approx(step_ms) and means["summary/waiting_mean_ms"] > 60
    share = f"{means['summary/waiting_mean_ms'] / step_ms:.0%}"
    assert any(
        finding.text.startswith(f"{share} of the step waits for the pipeline") for finding in profile.findings
    )
    (page,) = Path().rglob("report.html")
    assert re.search(rf"waiting</t[dh]>\s*<td[^>]*>[^<]*</td>\s*<td[^>]*>{share}", page.read_text("utf-8"))
