"""The ways to start a pipeline, and how it ends when a rank dies or hangs."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.plugins.environments import SLURMEnvironment

import perfkit
from perfkit.distributed import watchdog
from tests.pipeline.models import Gpt2, Mlp
from tests.pipeline.support import assert_close, make, plain, trainer_for
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
CUT = ["blocks.2"]


def under_slurm():
    rank = os.environ["RANK"]
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    job = {"NTASKS": "2", "JOB_NAME": "job", "PROCID": rank, "NODEID": rank, "LOCALID": "0"}
    job["NTASKS_PER_NODE"] = "1"
    os.environ.update({f"SLURM_{name}": value for name, value in job.items()})
    model, loader = make(Mlp)
    trainer = trainer_for(perfkit.PipelineStrategy(CUT), devices=1, num_nodes=2)
    trainer.fit(model, loader)
    assert isinstance(trainer.strategy.cluster_environment, SLURMEnvironment)
    return model.state_dict()


def test_slurms_variables_start_it_on_two_nodes():
    for weights in on_ranks(2, under_slurm):
        assert_close(weights, plain(Mlp).weights)


def trained(**options):
    model, loader = make(Mlp, None if options else 4)
    trainer_for(**options).fit(model.double(), torch.utils.data.DataLoader(loader.dataset, 10))
    return model.state_dict()


def started_by_lightning(start_method):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    strategy = perfkit.PipelineStrategy(CUT, start_method=start_method)
    result = trained(strategy=strategy, devices=2)
    assert strategy.plan is not None
    return result


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_the_process_that_forks_the_ranks_gets_the_trained_weights(start_method, warm_start):
    warm_start("all")
    assert_close(on_ranks(1, started_by_lightning, start_method)[0], trained())


class Mishap(Callback):
    def __init__(self, what):
        self.what = what

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx and self.what == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if batch_idx and self.what == "hangs":
            time.sleep(600)


def rank_with_mishap(rank, what, strategy):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    sys.stderr = open(f"rank{rank}.txt", "w", buffering=1)  # noqa: SIM115
    watchdog._GRACE_S = 1.0 if what == "hangs" else 60.0
    trainer_for(strategy, callbacks=[Mishap(what)]).fit(*make(Mlp))


def job_with(mishaps, timeout):
    """Each rank's exit status and output. No launcher is there to end a rank for it."""
    context, strategy = multiprocessing.get_context("fork"), perfkit.PipelineStrategy(CUT, timeout=timeout)
    ranks = [context.Process(target=rank_with_mishap, args=(*job, strategy)) for job in enumerate(mishaps)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(80)
        return [(rank.exitcode, Path(f"rank{at}.txt").read_text()) for at, rank in enumerate(ranks)]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(
    ("mishaps", "timeout", "last_words"),
    [
        ((None, "dies"), 600, ["lost its connection to rank 1, so a rank has died", ""]),
        (("dies", "hangs"), 600, ["", "perfkit ends rank 1 of the pipeline, because the process that began"]),
        ((None, "hangs"), 12, ["no answer from rank 1 within the timeout of 12 s", "perfkit ends rank 1"]),
    ],
)
def test_a_dead_or_hung_rank_ends_every_rank_with_a_message(mishaps, timeout, last_words):
    (ranks,) = on_ranks(1, job_with, mishaps, timeout)
    for (status, output), words in zip(ranks, last_words, strict=True):
        assert status not in (None, 0) and words in output, output


def on_gpus(schedule, split):
    model, loader = make(Gpt2)
    strategy = perfkit.PipelineStrategy(split, schedule=schedule, timeout=120)
    trainer_for(strategy, accelerator="cuda", gradient_clip_val=0.1).fit(model, loader)
    return model.state_dict()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_over_nccl(schedule):
    for weights in on_ranks(2, on_gpus, schedule, "auto"):
        assert_close(weights, plain(Gpt2, gradient_clip_val=0.1).weights)
