"""SIGTERM and SLURM's requeue signal act at a step's end, wherever they land and whichever rank gets them."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.multiprocessing import ProcessRaisedException

import perfkit
from tests.pipeline.support import Launch
from tests.support.ranks import on_ranks
from tests.support.strategies import ON_RANKS, Net, assert_has, fit, loader, rank, trainer_for, weights_after

pytestmark = pytest.mark.slow
launch = Launch(2)
# Where the signal lands, once that many steps are done, and after how many the fit stops.
MOMENTS = {
    "on_train_batch_start": (0, 1),
    "forward": (2, 3),
    "backward": (2, 3),
    "update": (2, 3),
    "on_train_batch_end": (3, 3),
    "validation_step": (4, 4),
    "on_train_epoch_end": (4, 4),
}
RECEIVERS = ({0}, {1}, {0, 1})


def placed():
    return perfkit.PlacementStrategy({"": "cpu"})


class Signalled(Net):
    def __init__(self, moment, number, receivers):
        super().__init__()
        self.moment, self.number, self.receivers = moment, number, receivers
        for layer in (self.backbone[0], self.head):  # Each rank of a pipeline runs one of them.
            layer.register_forward_hook(lambda *_: self.reach("forward"))
        self.backbone[1].weight.register_hook(lambda _: self.reach("backward"))
        self.head.bias.register_hook(lambda _: self.reach("backward"))

    def reach(self, moment):
        if moment == self.moment and self.global_step == MOMENTS[moment][0] and rank() in self.receivers:
            self.receivers = ()
            signal.raise_signal(self.number)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: self.reach("update"))
        return optimizer

    def on_train_batch_start(self, *_):
        self.reach("on_train_batch_start")

    def on_train_batch_end(self, *_):
        self.reach("on_train_batch_end")

    def validation_step(self, *args):
        self.reach("validation_step")

    def on_train_epoch_end(self):
        self.reach("on_train_epoch_end")


def terminated(strategy, moment, receivers):
    model, name = (
        Signalled(moment, signal.SIGTERM, receivers),
        f"{moment}-{strategy in ON_RANKS and strategy}",
    )
    trainer = trainer_for(strategy, callbacks=[OnExceptionCheckpoint(".", name)], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        fit(trainer, model)
    return model.state_dict(), torch.load(f"{name}.ckpt", weights_only=False)


def assert_stopped_after(steps, *outcomes):
    expected = weights_after(steps)
    for weights, checkpoint in outcomes:
        assert checkpoint["global_step"] == steps
        assert_has(weights, expected)
        assert_has(checkpoint["state_dict"], expected)


for strategy in ON_RANKS:
    for at, moment in enumerate(MOMENTS):
        launch.add((strategy, moment), terminated, strategy, moment, RECEIVERS[at % 3])


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("strategy", ON_RANKS)
def test_sigterm_stops_all_ranks_at_the_steps_end_with_a_checkpoint(strategy, moment):
    assert_stopped_after(MOMENTS[moment][1], *launch[strategy, moment])


@pytest.mark.parametrize("moment", MOMENTS)
def test_sigterm_stops_a_placed_model_likewise(moment):
    assert_stopped_after(MOMENTS[moment][1], terminated(placed, moment, {0}))


class SignalledLate(Net):
    def validation_step(self, batch, batch_idx):
        self.last_batch = batch_idx
        if batch_idx == 3:
            signal.raise_signal(signal.SIGTERM)


@launch.case
def uneven_validation():
    """Rank 0 is done while rank 1, which gets the signal, has batches left."""
    model, trainer = SignalledLate(), trainer_for("layer_parallel")
    with pytest.raises(SIGTERMException):
        trainer.fit(model, loader(trainer), loader(trainer, 9 if rank() else 2))
    return model.last_batch


def test_validation_stops_although_ranks_have_different_numbers_of_batches():
    assert launch[uneven_validation] == [1, 3]


class EndsEarly(Net):
    def __init__(self, raises):
        super().__init__()
        self.raises, self.starter = raises, os.getpid()

    def on_train_batch_start(self, *_):
        if self.global_step == 2 and self.global_rank == 1:
            if self.raises:
                raise KeyError("one bad sample")
            handler, arrived = signal.getsignal(signal.SIGTERM), []
            signal.signal(signal.SIGTERM, lambda *args: arrived.append(handler(*args)))
            os.kill(self.starter, signal.SIGTERM)
            while not arrived:
                time.sleep(0.01)


def forked(kind, raises):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    if kind == "pipeline":
        strategy = perfkit.PipelineStrategy(["head"], microbatches=1, start_method="fork")
    else:
        strategy = perfkit.LayerParallelStrategy({"head": "filter"}, start_method="fork")
    trainer = trainer_for(
        lambda: strategy, devices=2, callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True
    )
    model = EndsEarly(raises)
    model.backbone[1] = torch.nn.Identity()  # Both ranks get the whole batch.
    with pytest.raises(ProcessRaisedException if raises else SIGTERMException):
        trainer.fit(model, loader(trainer_for()))
    return model.state_dict(), torch.load("on_exception.ckpt", weights_only=False)


@pytest.mark.parametrize(
    ("kind", "raises"), [("pipeline", False), ("layer_parallel", False), ("pipeline", True)]
)
def test_forked_ranks_save_and_the_process_that_started_them_does_not(kind, raises):
    ((weights, checkpoint),) = on_ranks(1, forked, kind, raises)
    plain = Net()
    plain.backbone[1] = torch.nn.Identity()
    expected = fit(trainer_for(max_steps=2 if raises else 3), plain).state_dict()
    assert_has(checkpoint["state_dict"], expected)
    if not raises:
        assert_has(weights, expected)


class Slurm(SLURMEnvironment):
    """With the ranks that the test has started."""

    main_address, main_port = TorchElasticEnvironment.main_address, TorchElasticEnvironment.main_port

    def global_rank(self):
        return rank()

    local_rank = global_rank

    def world_size(self):
        return int(os.environ.get("WORLD_SIZE", 1))

    def node_rank(self):
        return 0


def requeued(strategy, moment):
    folder = Path(f"{moment}-{strategy in ON_RANKS and strategy}").absolute()
    if rank() == 0:
        folder.mkdir()
        (folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{folder}/calls"\n')
        (folder / "scontrol").chmod(0o755)
    model = Signalled(moment, signal.SIGUSR1, {1 if strategy in ON_RANKS else 0})
    with mock.patch.dict(os.environ, SLURM_JOB_ID="7", PATH=str(folder)):
        fit(trainer_for(strategy, plugins=[Slurm()], default_root_dir=folder, max_epochs=1), model)
        checkpoint = torch.load(folder / "hpc_ckpt_1.ckpt", weights_only=False)
        resumed = fit(
            trainer_for(strategy, plugins=[Slurm()], default_root_dir=folder, max_epochs=2), ckpt_path="hpc"
        )
    return (folder / "calls").read_text(), checkpoint, model.state_dict(), resumed.state_dict()


def assert_requeued(calls, checkpoint, weights, resumed):
    assert calls == "requeue 7\n"
    assert_stopped_after(3, (checkpoint["state_dict"], checkpoint))
    assert_has(weights, weights_after(4))
    assert_has(resumed, weights_after(8))


for strategy in ON_RANKS:
    for moment in ("forward", "update"):
        launch.add((strategy, moment, "requeued"), requeued, strategy, moment)


@pytest.mark.parametrize("moment", ["forward", "update"])
@pytest.mark.parametrize("strategy", [*ON_RANKS, placed])
def test_slurms_signal_saves_a_whole_step_and_requeues_once(strategy, moment):
    for outcome in (
        launch[strategy, moment, "requeued"] if strategy in ON_RANKS else [requeued(strategy, moment)]
    ):
        assert_requeued(*outcome)
