from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from perfkit import StepProfiler
from perfkit.errors import PerfkitWarning
from tests.support.forked import forked_python
from tests.support.profiling import fit

SHARED = Path(__file__).parents[3] / "shared"


class Chain(pl.LightningModule):
    """Holds 4 MiB of weights, and its activations peak at 7 times the batch."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.ballast = nn.Parameter(torch.ones(2**20), requires_grad=False)

    def training_step(self, batch, batch_idx):
        x = batch * self.scale
        for _ in range(6):
            x = x.tanh()
        return x.sum()

    def configure_optimizers(self):
        return torch.optim.SGD([self.scale], lr=0.0)


def batches(*sizes_mib):
    return DataLoader([torch.ones(size, 2**18) for size in sizes_mib], batch_size=None)


def test_each_sample_is_that_batchs_own_peak_and_a_larger_batch_is_sampled():
    profiler = StepProfiler()
    logger = fit(profiler, model=Chain(), data=batches(3, 1, 1, 1, 1, 1, 1, 2, 1, 2)).logger
    assert logger.steps("memory/peak_mib") == [0, 1, 5, 7]
    assert logger.values("memory/activation_mib") == pytest.approx([21, 7, 7, 14], abs=0.01)
    assert logger.values("memory/peak_mib") == pytest.approx([28, 12, 12, 20], abs=0.01)
    assert profiler.summary["summary/peak_mib"] == pytest.approx(28, abs=0.01)
    assert profiler.summary["summary/steady_peak_mib"] == pytest.approx(20, abs=0.01)
    assert profiler.summary["summary/activation_mib"] == pytest.approx(14, abs=0.01)


def test_under_accumulation_a_batch_that_steps_is_sampled_too():
    logger = fit(StepProfiler(), model=Chain(), data=batches(*[1] * 10), accumulate_grad_batches=4).logger
    assert logger.steps("memory/peak_mib") == [0, 1, 5, 7]


def test_lightnings_torch_profiler_is_left_alone():
    profiler, theirs = StepProfiler(), pl.profilers.PyTorchProfiler(dirpath=".", filename="profile")
    with pytest.warns(PerfkitWarning, match="Another torch profiler"):
        fit(profiler, model=Chain(), data=batches(*[1] * 8), profiler=theirs)
    assert "summary/peak_mib" not in profiler.summary and profiler.summary["summary/batches"] == 8
    assert "ProfilerStep" in Path("fit-profile.txt").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "referee.py").exists(), reason="needs ../shared/referee.py")
def test_the_activation_peak_is_within_five_percent_of_the_referees():
    Path("judged.py").write_text(
        f"import sys; sys.path.append({str(SHARED)!r}); sys.dont_write_bytecode = True;"
        "import referee, perfkit; profiler = perfkit.StepProfiler();"
        "verdict = referee.judge(*referee.workload('squeezenet1_1:8:128'), [profiler]);"
        "print(verdict.exact, verdict.plain_mib, profiler.summary['summary/activation_mib'])"
    )
    exact, theirs, ours = forked_python("judged.py").stdout.split()
    assert exact == "True"
    assert float(ours) == pytest.approx(float(theirs), rel=0.05)
