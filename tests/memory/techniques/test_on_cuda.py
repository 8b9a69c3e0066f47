"""Each technique on a GPU, against plain training there. simulated_devices/test_offload.py has offload."""

import pytest
import torch

from perfkit.cli.self_check import techniques
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _default_algorithms():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", techniques.CASES)
def test_a_technique_acts_and_holds_the_limit(name):
    assert "of the whole peak" in techniques.technique("cuda", name)


def test_a_batch_runs_again_after_an_oom():
    assert techniques.oom_recovery("cuda").startswith("bit-identical")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_share_the_optimizers_state():
    verdicts = on_ranks(2, techniques.shard_optimizer, {"accelerator": "cuda", "devices": 2}, "nccl")
    assert verdicts == ["bit-identical"] * 2
