import json
import sys

import pytest

from perfkit import load_plan
from tests.memory import ranks_job
from tests.support.budgets import Task, rows
from tests.support.forked import forked_python
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def test_ddp_and_fsdp2_on_two_ranks_and_a_sharded_checkpoint_on_three_and_on_one():
    assert on_ranks(2, ranks_job.all_cases) == [9, 9]
    assert all("shard_optimizer" in used for used in on_ranks(3, ranks_job.techniques_after_resuming))
    assert "shard_optimizer" not in ranks_job.resumed_from_shards("1GiB", dict).plan.techniques


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mapped memory only on Linux")
def test_under_a_real_limit_the_tuner_finds_a_larger_batch_and_it_trains():
    outcome = json.loads(forked_python("-m", "tests.memory.limited_job").stdout.splitlines()[-1])
    assert outcome["with"] >= 2 * outcome["without"]
    assert outcome["planned trains"] and not outcome["plain trains"]


def small_task():
    return Task(), rows(1)[0]


def test_the_checkpoint_command_verifies_saves_and_logs():
    from mlflow import MlflowClient

    from tests.support.tracking import ready_store

    store = ready_store()
    command = (
        "-m",
        "perfkit",
        "checkpoint",
        f"{__name__}:small_task",
        "--budget",
        "40%",
        "--output",
        "plan.json",
    )
    printed = forked_python(*command).stdout
    assert "gradient difference: 0\n" in printed and "Memory cut" in printed and "Solve time" in printed
    client = MlflowClient(store.uri)
    (run,) = client.search_runs([client.get_experiment_by_name("perfkit-checkpoint").experiment_id])
    assert run.data.params["budget"] == "0.4" and run.data.metrics["verify/memory_cut"] >= 0.6
    assert (
        run.data.metrics["checkpoint/largest_batch"] > run.data.metrics["checkpoint/largest_batch_plain"] > 0
    )
    files = {file.path for file in client.list_artifacts(run.info.run_id, "plans")}
    assert files == {"plans/checkpoint.json", "plans/checkpoint.svg", "plans/graph.json"}
    assert load_plan(f"runs:/{run.info.run_id}/plans/checkpoint.json") == load_plan("plan.json")


def test_the_checkpoint_command_refuses_an_unknown_model():
    message = forked_python("-m", "perfkit", "checkpoint", "resnet5", "--budget", "0.5", status=2).stderr
    assert "resnet50" in message and "Traceback" not in message
