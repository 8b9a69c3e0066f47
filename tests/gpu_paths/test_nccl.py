"""The code that runs over NCCL, on gloo ranks that are taken for NCCL's."""

import functools
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import perfkit
from perfkit._torch.distributed import registered_groups
from perfkit.distributed import process_groups
from perfkit.distributed.group import Group
from perfkit.layer_parallel.runtime import gradients, split_model
from perfkit.microbatch import analysis
from perfkit.pipeline import batch_step
from perfkit.pipeline.runtime import stage
from tests.layer_parallel import support as split
from tests.layer_parallel.models import CLASSES
from tests.pipeline.models import DeepMlp, Mlp
from tests.pipeline.support import Launch, assert_matches, fit, make, piped, plain

pytestmark = pytest.mark.slow
launch = Launch(3)
LOOPED = {"schedule": "interleaved", "microbatches": 6, "split": [f"blocks.{at}" for at in range(1, 6)]}


@contextmanager
def as_over_nccl():
    """Tensors get a group of their own, and every group claims to be NCCL's."""
    create = Group.__init__

    def creating(group, *arguments):
        create(group, *arguments)
        group.uses_gloo = False
        group.tensors = group._new_group(range(group.size))

    with (
        mock.patch.object(Group, "__init__", creating),
        mock.patch.object(dist, "get_backend", lambda *_: "nccl"),
    ):
        yield


def transfers(**options):
    """What this rank computed, sent and received, in order, and what torch's schedule lists for it."""
    events, listed, run = [], [], stage.Stages.run

    def noting(name, label):
        method = getattr(stage._Stage, name)

        def noted(self, direction, index):
            result = method(self, direction, index)
            events.append(f"{self.stage_index}{label}{'F' if direction > 0 else 'B'}{index}")
            return result

        return mock.patch.object(stage._Stage, name, noted)

    def running(stages, work):
        listed.extend(map(str, stages._schedule.pipeline_order_with_comms[dist.get_rank()]))
        run(stages, work)

    with as_over_nccl(), noting("_sends", "SEND_"), noting("_receipts", "RECV_"), noting("_arrived", ""):  # noqa: SIM117
        with mock.patch.object(stage.Stages, "run", running):
            return piped(DeepMlp, **LOOPED | options), events, listed


for schedule in ("interleaved", "zero-bubble", "gpipe"):
    launch.add(schedule, transfers, schedule=schedule, max_epochs=1)


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble", "gpipe"])
def test_messages_keep_torchs_order_and_the_host_computes_before_it_waits(schedule):
    assert_matches([result for result, *_ in launch[schedule]], plain(DeepMlp, 6, max_epochs=1))
    waits_later = False
    for _, events, listed in launch[schedule]:
        messages = [action for action in listed if "SEND" in action or "RECV" in action]
        assert [event for event in events if "_" in event] == messages
        for receive in {action for action in messages if "RECV" in action}:
            ours, theirs = (
                [a for a in order[: order.index(receive)] if a[1] == "F"] for order in (events, listed)
            )
            waits_later |= len(ours) > len(theirs)
    assert waits_later


class Tied(Mlp):
    def build(self):
        super().build()
        self.blocks[3][0].weight = self.blocks[0][0].weight


class TiedAndFailing(Tied):
    def on_train_batch_end(self, *_):
        raise KeyError("on every rank")


def groups_life(kind):
    made, ended, new_group = [], [], dist.new_group

    def making(ranks, *args, **kwargs):
        group = new_group(ranks, *args, **kwargs)
        made.extend([group] if len(ranks) > 1 else [])  # The order matters only for groups that ranks share.
        return group

    def noting(owner, name):
        end = getattr(owner, name)

        def ending(group):
            ended.extend([(name, made.index(group))] if group in made else [])
            end(group)

        return mock.patch.object(owner, name, ending)

    with as_over_nccl(), mock.patch.object(dist, "new_group", making):  # noqa: SIM117
        with noting(dist, "destroy_process_group"), noting(process_groups, "abort_group"):
            try:
                piped(kind, ["blocks.1", "blocks.2"])
            except KeyError:
                assert kind is TiedAndFailing
    return ended


launch.add("ends", groups_life, Tied)
launch.add("fails", groups_life, TiedAndFailing)


def test_groups_end_in_one_order_and_are_aborted_after_a_failure():
    for rank, (ended, failed) in enumerate(zip(launch["ends"], launch["fails"], strict=True)):
        own = [1, 0] if rank == 1 else [2, 1, 0]  # The tied weight's group leaves out the middle rank.
        assert ended == [("destroy_process_group", at) for at in own]
        assert failed[: len(own)] == [("abort_group", at) for at in own]


@launch.case
def timeouts():
    with as_over_nccl(), mock.patch.object(dist, "new_group") as new_group:
        Group(torch.device("cpu"), perfkit.PipelineStrategy(timeout=5)._request.timeout)
    return [call.args[1] for call in new_group.call_args_list]


def test_gloo_times_out_before_nccl_aborts_the_process():
    assert all(objects.total_seconds() == 5 and objects < tensors for objects, tensors in launch[timeouts])


@launch.case
def backward_threads():
    seen, backward = set(), batch_step.Graph.backward
    noting = lambda graph: (seen.add(torch._C._is_multithreading_enabled()), backward(graph))[1]  # noqa: E731
    with (
        mock.patch.object(
            batch_step, "with_forwards_kernels", lambda: torch.autograd.set_multithreading_enabled(False)
        ),
        mock.patch.object(batch_step.Graph, "backward", noting),
    ):
        piped(
            Mlp,
            ["blocks.1", "blocks.2"],
            callbacks=[perfkit.ActivationCheckpointing("min")],
            max_epochs=1,
        )
    return seen


def test_a_pipelines_replays_can_run_on_forwards_thread():
    assert all(False in seen for seen in launch[backward_threads])


class RoundsByBatchSize(Mlp):
    """As under TF32, where the kernel that is chosen, and so the rounding, depends on the batch's size."""

    def data(self):
        return [(x.float(), y) for x, y in super().data()]

    def build(self):
        super().build()
        self.blocks[0].register_forward_hook(lambda _, __, out: out * (1 + 5e-4 * len(out)))


def cautions(mode):
    with mock.patch.object(analysis, "float32_modes", lambda device: [mode]):
        return piped(RoundsByBatchSize, ["blocks.1", "blocks.2"], precision=32, max_epochs=1).warnings


launch.add("tf32", cautions, "tf32")
launch.add("ieee", cautions, "ieee")


def test_tf32s_rounding_is_not_taken_for_coupled_samples():
    (difference,) = set(launch["ieee"][0]) - set(launch["tf32"][0])
    assert "blocks.0 gives a sample another result" in difference
    assert "tf32" in analysis.float32_modes(torch.device("cuda"))


@launch.case
def profilers_groups():
    profiler, used, gather = perfkit.StepProfiler(), set(), Group.gather_object

    def gathering(group, *args):
        used.update(each is not dist.group.WORLD and each.name() for each in (group.objects, group.tensors))
        return gather(group, *args)

    with mock.patch.object(Group, "gather_object", gathering):
        fit(*make(Mlp), callbacks=[profiler], devices=3, max_epochs=8)
    return list(used), profiler.summary


def test_the_profiler_talks_over_a_gloo_group_of_its_own():
    (used, summary), *_ = launch[profilers_groups]
    assert used == ["gloo"] and summary["summary/step_ms"] > 0


class Branching(nn.Module):
    def __init__(self, everywhere):
        super().__init__()
        self.net, self.everywhere = nn.Sequential(nn.Flatten(), nn.LazyLinear(CLASSES)), everywhere
        self.net(split.usual_batches(dtype=torch.float32)[0][0][0])
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.net(
            x.requires_grad_() + (self.offset if self.everywhere or os.environ["RANK"] == "0" else 0)
        )


def overlaps(everywhere):
    model = split.build(functools.partial(Branching, everywhere))
    with as_over_nccl():  # noqa: SIM117
        with mock.patch.object(split_model, "averaging", wraps=gradients.averaging) as averaging:
            split.split_trainer({"net.net": "filter"}).fit(model, split.own(split.usual_batches()))
    return {call.kwargs["overlap"] for call in averaging.call_args_list}, model.net.offset.detach()


launch.add("used everywhere", overlaps, True)
launch.add("used on one rank", overlaps, False)


@pytest.mark.parametrize(("case", "overlap"), [("used everywhere", True), ("used on one rank", False)])
def test_buckets_wait_for_the_end_of_backward_if_ranks_use_other_weights(case, overlap):
    for found, offset in launch[case]:
        assert found == {overlap} and offset.any() and torch.equal(offset, launch[case][0][1])


@launch.case
def split_fails():
    class Failing(split.Task):
        def on_train_batch_end(self, *_):
            raise KeyError("on every rank")

    model, data = split.build(lambda: Failing(Branching(True))), split.usual_batches()
    before = registered_groups()
    with mock.patch.object(dist, "get_backend", lambda *_: "nccl"), pytest.raises(KeyError):
        split.split_trainer({"net.net": "filter"}).fit(model, split.own(data))
    left = sum(group not in (*before, dist.group.WORLD) for group in registered_groups())
    return left, split.compare(functools.partial(Branching, True), {"net.net": "filter"}).difference


def test_a_failed_split_aborts_its_groups_and_the_next_fit_makes_new_ones():
    assert all(not left and gap < 1e-9 for left, gap in launch[split_fails])
