"""Two replicas of a pipeline on 4 ranks learn what DDP on 2 learns, and one replica what one process does."""

import csv
import ctypes
import functools
import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import perfkit
from perfkit.formats.placement_plan import PlacementPlan
from perfkit.pipeline.replicas import buckets, world
from tests.pipeline.replicas import models
from tests.pipeline.replicas.support import CUT, ddp, four, pipeline, rank, run, two
from tests.pipeline.support import assert_close, fit, make, ranks, refusal, trainer_for
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
ONCE = {"max_epochs": 1}
CLIPPED = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
LOOPED = ["blocks.1", "blocks.2", "head"]

# The model, the strategy's arguments and the trainer's.
CASES = {
    "logs": (models.Logs, {}, {}),
    "reduces-in-validation": (models.ReducesInValidation, {}, ONCE),
    "starts-apart": (models.StartsApart, {}, ONCE),
    "recomputes": (
        models.Contrastive,
        {},
        ONCE | {"callbacks": [perfkit.ActivationCheckpointing(budget="min")]},
    ),
    "counts-whole": (models.Counts, {"microbatches": 1}, ONCE),
    "built-late": (models.BuiltLate, {}, ONCE),
    "tied": (models.Tied, {}, CLIPPED),
    "zero-bubble": (models.Tied, {"split": LOOPED, "schedule": "zero-bubble"}, CLIPPED),
    "buffers": (models.Normalised, {}, {"accumulate_grad_batches": 2}),
    "branches": (models.Branches, {}, {"accumulate_grad_batches": 3} | ONCE),
    "couples-later": (models.CouplesLater, {}, CLIPPED | ONCE),
    "sparse": (models.Sparse, {}, {"accumulate_grad_batches": 2} | ONCE),
    "counts": (models.Counts, {}, ONCE),
    "dice": (models.Dice, {}, ONCE),
    "contrastive": (models.Contrastive, {}, ONCE),
    "by-lightning": (models.GathersByLightning, {}, ONCE),
    "without-gradient": (models.GathersWithoutGradient, {}, ONCE),
    "in-a-layer": (models.ReducesInALayer, {}, ONCE),
    "gives-up": (models.CountsAndCouples, {}, ONCE),
}
WHOLE = {"buffers", "in-a-layer", "counts-whole"}
COLLECTIVES = ["counts", "dice", "contrastive", "without-gradient", "in-a-layer"]


def piped(name, replicas):
    kind, arguments, options = CASES[name]
    count = "auto" if name in WHOLE else 2
    return run(kind, pipeline(replicas, **{"microbatches": count} | arguments), **options)


def under_ddp(name):
    kind, _, options = CASES[name]
    return run(kind, ddp(), **options | {"callbacks": ()})


for name in CASES:
    four.add(name, piped, name, 2)
    two.add(name, under_ddp, name)
for name in COLLECTIVES:
    two.add(f"{name} alone", piped, name, 1)


def assert_like_ddp(runs, references):
    for at, found in enumerate(runs):
        expected = references[at * len(references) // len(runs)]
        assert_close(found.result.weights, expected.result.weights)
        assert found.metrics == pytest.approx(expected.metrics, rel=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_replicas_learn_and_log_what_ddp_does(name):
    assert_like_ddp(four[name], two[name])
    assert four[name][0].result.held == four[name][2].result.held < two[name][0].result.held
    assert {(r.plan.replicas, r.plan.microbatches) for r in four[name]} == {(2, 1 if name in WHOLE else 2)}
    assert not four[name][0].result.warnings


@pytest.mark.parametrize("name", COLLECTIVES)
def test_with_one_replica_a_collective_sees_one_process(name):
    runs = two[f"{name} alone"]
    assert_like_ddp(runs, [run(CASES[name][0], None, **ONCE)])
    assert runs[0].plan.microbatches == (1 if name in WHOLE else 2)


# Buckets.


def with_small_buckets(kind, **options):
    events = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "BUCKET_BYTES", 1)
        send, backward = buckets.Buckets._send, torch.Tensor.backward
        patch.setattr(buckets.Buckets, "_send", lambda *args: (events.append("s"), send(*args)))

        def noted(*args, **kwargs):
            events.append("(")
            backward(*args, **kwargs)
            events.append(")")

        patch.setattr(torch.Tensor, "backward", noted)
        return run(kind, pipeline(2, microbatches=2), **ONCE, **options), "".join(events)


four.add("overlap", with_small_buckets, models.Small, accumulate_grad_batches=3)
four.add("reentrant", with_small_buckets, models.Reentrant)


@two.case
def reentrant():
    class Plain(models.Reentrant):
        def forward(self, x):
            return self.head(self.blocks[2](self.blocks(x)))

    return run(Plain, ddp(), **ONCE)


def test_buckets_leave_during_the_last_backward_of_a_batch_that_steps():
    for found, events in four["overlap"]:
        assert events == "()" * 7 + f"({'s' * len(found.result.held)})()"


def test_a_bucket_that_left_too_early_is_sent_again():
    runs, events = zip(*four["reentrant"], strict=True)
    assert_like_ddp(runs, two[reentrant])
    assert events[1].count("s") == 3 * len(runs[1].result.held) + 2


# Checkpoints, failures and signals.


class Saves(Callback):
    def on_train_end(self, trainer, model):
        trainer.save_checkpoint("replicas.ckpt")


@four.case
def resumes():
    run(models.Small, pipeline(2, microbatches=2), [Saves()], **ONCE)
    other_split = run(models.Small, pipeline(2, ["head"], microbatches=1), ckpt_path="replicas.ckpt")
    only_replicas = run(models.Small, pipeline(4, [], microbatches=1), ckpt_path="replicas.ckpt")
    return other_split, only_replicas, run(models.Small, ddp(), ckpt_path="replicas.ckpt")


@two.case
def ddp_resumes():
    run(models.Small, ddp(), [Saves()], **ONCE)
    return run(models.Small, ddp(), ckpt_path="replicas.ckpt")


@two.case
def straight():
    return run(models.Small, ddp())


@two.case
def two_steps():
    return run(models.Small, ddp(), max_steps=2)


def test_a_checkpoint_resumes_under_other_layouts():
    other_split, only_replicas, as_ddp = zip(*four[resumes], strict=True)
    assert_like_ddp(other_split, two[ddp_resumes])
    assert_like_ddp(only_replicas, as_ddp)


class Terminates(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx == 1 and trainer.global_rank == 3:
            os.kill(os.getpid(), signal.SIGTERM)


def stopped(kind, callbacks=()):
    model, loader = make(kind)
    with pytest.raises(BaseException) as caught:
        fit(model, loader, pipeline(2, microbatches=2), callbacks)
    return repr(caught.value), model.state_dict()


STOPS = {"a bad sample": (models.OneFails,), "SIGTERM": (models.Small, [Terminates()])}
REFUSED = {"the same collectives": models.OneReduces, "head.world_size is 4": models.StoresSize}
for words, arguments in STOPS.items():
    four.add(words, stopped, *arguments)
for words, kind in REFUSED.items():
    four.add(words, stopped, kind)


@pytest.mark.parametrize("words", STOPS)
def test_all_ranks_stop_with_the_last_steps_weights(words):
    for error, weights in four[words]:
        assert words in error
        assert_close(weights, two[two_steps][0].result.weights)


@pytest.mark.parametrize("words", REFUSED)
def test_a_collective_that_cannot_be_right_is_refused(words):
    assert all(words in error for error, _ in four[words])


@two.case
def uneven():
    return refusal(run, models.Small, pipeline(3))


def test_the_count_is_checked():
    assert "Give one of 1, 2" in two[uneven][0]
    assert "not a count" in refusal(pipeline, 0)


# The plan, the tuner and the log.


class Mesh(Callback):
    def on_train_start(self, trainer, model):
        mesh = trainer.strategy.device_mesh
        total = torch.tensor(trainer.global_rank)
        dist.all_reduce(total, group=mesh["replica"].get_group())
        self.found, self.splits = (mesh["replica"].get_local_rank(), int(total)), []

    def on_train_batch_end(self, trainer, *_):
        self.splits.append(trainer.strategy.pipeline.stages.split)


@four.case
def tuned():
    logger, mesh = CSVLogger("tuned", version=0), Mesh()
    callbacks = [perfkit.PlacementTuner(1, steps_per_trial=1), perfkit.StepProfiler(), mesh]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perfkit.report.placement_picture.placement_svg", str)  # It is slow.
        found = run(models.Logs, pipeline(2, "auto"), callbacks, logger=logger)
    dist.barrier()
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    return found, mesh.found, mesh.splits, {key: float(row[key]) for row in rows for key in row if row[key]}


def test_one_plan_and_one_tuner_serve_all_replicas():
    runs, places, splits, (logged, *_) = zip(*four[tuned], strict=True)
    assert_like_ddp(runs, two["logs"])
    assert places == ((0, 2), (0, 4), (1, 2), (1, 4))
    assert all(own == splits[0] for own in splits) and len(set(splits[0])) > 1
    assert {key for key in logged if "replicas" in key} == {
        f"placement/replicas{n}/predicted_ms" for n in (1, 4)
    }
    assert logged["summary/samples"] == 2 * models.Small.samples


def test_a_plan_from_before_replicas_opens():
    assert PlacementPlan(model="M", devices=["rank0"], placement={}, split=[]).replicas == 1


# Samplers and streams.


class Stream(IterableDataset):
    def __init__(self, samples, ends):
        self.samples, self.ends = samples, ends

    def __iter__(self):
        if self.ends is None:
            return (self.samples[at] for at in torch.randperm(len(self.samples)))
        return iter(self.samples[self.ends[rank()] : self.ends[rank() + 1]])


class SizedStream(Stream):
    def __len__(self):
        return self.ends[rank() + 1] - self.ends[rank()]


def with_samplers(data):
    return [DataLoader(data, 4, sampler=DistributedSampler(data, ranks(), rank(), seed=3)) for _ in range(2)]


def streams(kind, ends, data):
    return DataLoader(kind(data, ends), 2), DataLoader(kind(data, [22 - end for end in ends[::-1]]), 3)


def subsets(ends, data):
    return [DataLoader(Subset(data, range(ends[rank()], ends[rank() + 1])), 2) for _ in range(2)]


def divided(loaders, replicas, **options):
    strategy = pipeline(replicas, microbatches=2) if replicas else ddp()
    return run(models.Numbered, strategy, loaders=loaders, num_sanity_val_steps=0, **ONCE, **options)


SHARES = {
    "7 and 4": (two, 1, functools.partial(streams, Stream, [0, 14, 22]), {}),
    "sized": (two, 1, functools.partial(streams, SizedStream, [0, 5, 22]), {}),
    "subsets": (two, 1, functools.partial(subsets, [0, 8, 22]), {"use_distributed_sampler": False}),
    "one is empty": (four, 2, functools.partial(streams, Stream, [0, 14, 14, 16, 22]), {}),
    "sized, in replicas": (four, 2, functools.partial(streams, SizedStream, [0, 2, 4, 8, 22]), {}),
}
for name, (launch, replicas, loaders, options) in SHARES.items():
    launch.add(name, divided, loaders, replicas, **options)
four.add("sampler", divided, with_samplers, 2)
two.add("sampler", divided, with_samplers, None)
two.add("sampler alone", divided, with_samplers, 1)


@pytest.mark.parametrize("name", SHARES)
def test_each_sample_of_each_share_is_used_once(name):
    runs = SHARES[name][0][name]
    for seen in ("trained", "validated"):
        assert sorted(number for found in runs[::2] for number in found.notes[seen]) == list(range(22))
    for found in runs:
        assert found.metrics["count"] == 22
        assert_close(found.result.weights, runs[0].result.weights, 0)


@four.case
def idle():
    return refusal(divided, functools.partial(streams, Stream, [0, 0, 0, 12, 22]), 2)


def test_a_replica_with_nothing_to_evaluate_is_refused():
    assert all("One replica got no batch" in message for message in four[idle])


def test_a_users_sampler_divides_among_the_replicas():
    assert_like_ddp(four["sampler"], two["sampler"])

    def alone(data):
        return [DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0, seed=3)) for _ in range(2)]

    assert_like_ddp(two["sampler alone"], [run(models.Numbered, None, loaders=alone, **ONCE)])


def shuffled(data):
    return [DataLoader(Stream(data, None), 4) for _ in range(2)]


@two.case
def undivided():
    return run(models.Numbered, pipeline(1, microbatches=2), loaders=shuffled)


def test_a_stream_that_is_the_same_on_all_ranks_trains_as_in_one_process():
    assert_like_ddp(two[undivided], [run(models.Numbered, None, loaders=shuffled)])


class ScalesInSetup(models.Small):
    def setup(self, stage):
        self.rate = 0.1 * self.trainer.world_size


@two.case
def scales_in_setup():
    return run(ScalesInSetup, pipeline(1, microbatches=1), max_steps=1).result.warnings


def test_it_warns_only_of_code_that_counts_ranks():
    assert "ScalesInSetup.setup reads the world size" in two[scales_in_setup][0][0]


# Two hosts.

ADDRESSES, LINK = ["10.77.0.1", "10.77.0.2"], "stages"


def on_a_host(hosts):
    node, local = divmod(int(os.environ["RANK"]), 2)
    with open(f"/var/run/netns/{hosts[node]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME=LINK, GROUP_RANK=str(node))
    os.environ.update(LOCAL_RANK=str(local), LOCAL_WORLD_SIZE="2")
    model, loader = make(models.Small)
    trainer_for(pipeline(2, CUT, microbatches=2), devices=2, num_nodes=2).fit(model, loader)
    return model.state_dict()


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def test_replicas_on_two_hosts():
    hosts = [f"perfkit-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as undo:
        try:
            for host in hosts:
                ip(f"netns add {host}")
                undo.callback(ip, f"netns delete {host}")
            ip(f"-n {hosts[0]} link add {LINK} type veth peer name {LINK} netns {hosts[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            for command in (f"address add {address}/30 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                ip(f"-n {host} {command}")
        for weights in on_ranks(4, on_a_host, hosts):
            assert_close(weights, two[straight][0].result.weights)
