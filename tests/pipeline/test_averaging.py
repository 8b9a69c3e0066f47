"""Averaged weights, however they are written, are one process's, and the model stays divided."""

import copy

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from tests.pipeline.models import Mlp, Task
from tests.pipeline.support import Launch, assert_close, assert_matches, fit, make

pytestmark = pytest.mark.slow
launch = Launch(2)


def pairs(teacher, student):
    return zip(teacher.parameters(), student.parameters(), strict=True)


def in_place(teacher, student, decay):
    for ours, theirs in pairs(teacher, student):
        ours.data.mul_(decay).add_((1 - decay) * theirs.detach().data)


def assigned(teacher, student, decay):
    for ours, theirs in pairs(teacher, student):
        ours.data = ours.data * decay + theirs.data * (1 - decay)


def with_buffers(teacher, student, decay):
    for ours, theirs in pairs(teacher, student):
        ours.lerp_(theirs, 1 - decay)
    for ours, theirs in zip(teacher.buffers(), student.buffers(), strict=True):
        ours.copy_(theirs)


def foreach(teacher, student, decay):
    torch._foreach_mul_(list(teacher.parameters()), decay)
    torch._foreach_add_(list(teacher.parameters()), list(student.parameters()), alpha=1 - decay)


def state_loop(teacher, student, decay):
    theirs = student.state_dict()
    for name, ours in teacher.state_dict().items():
        if ours.is_floating_point():
            ours *= decay
            ours += (1 - decay) * theirs[name].to(ours.dtype)


def loaded(teacher, student, decay):
    theirs = student.state_dict()
    teacher.load_state_dict({k: v * decay + theirs[k] * (1 - decay) for k, v in teacher.state_dict().items()})


WAYS = {way.__name__: way for way in (in_place, assigned, with_buffers, foreach, state_loop, loaded)}


class Distilled(Task):
    place = way = None
    runs_teacher, has_norm = True, False

    def build(self):
        norm = [nn.BatchNorm1d(6)] * self.has_norm
        self.student = nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 6), *copy.deepcopy(norm)) for _ in range(3))
        )
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    @torch.no_grad()
    def follow(self, place):
        if place == self.place or (self.place == "late" and place == "first" and self.global_step > 1):
            self.way(self.teacher, self.student, 0.5 + 0.1 * self.global_step)

    def loss(self, batch, batch_idx):
        self.follow("first")
        ours = self.student(batch[0])
        self.follow("between")
        with torch.no_grad():
            theirs = self.teacher(batch[0].flip(1)) if self.runs_teacher else batch[0]
        self.log("loss", loss := F.mse_loss(ours, theirs) + F.cross_entropy(ours, batch[1]))
        self.follow("last")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), lr=0.2)


def stepped(self, *args):
    pl.LightningModule.optimizer_step(self, *args)
    self.follow("optimizer_step")


def followed(place, way, options, split=None):
    members = {"place": place, "way": staticmethod(WAYS[way]), **options}
    if place.startswith("on_"):
        members[place] = lambda self, *_: self.follow(place)
    elif place == "optimizer_step":
        members[place] = stepped
    strategy = split and perfkit.PipelineStrategy(split, timeout=20)
    return fit(*make(type("Following", (Distilled,), members)), strategy)


NORM, IDLE = {"has_norm": True}, {"runs_teacher": False}
CASES = [("on_train_batch_end", way, NORM if way == "with_buffers" else {}) for way in WAYS]
CASES += [
    ("on_train_batch_start", "in_place", IDLE),
    ("on_before_zero_grad", "assigned", {}),
    ("on_train_epoch_end", "state_loop", NORM),
    ("optimizer_step", "foreach", {}),
    ("first", "in_place", {}),
    ("first", "with_buffers", NORM),
    ("between", "assigned", NORM),
    ("between", "loaded", {}),
    ("last", "state_loop", NORM),
    ("last", "foreach", IDLE),
    ("late", "foreach", {}),
]
for at, (place, way, options) in enumerate(CASES):
    launch.add(at, followed, place, way, options, ["student.2" if options is IDLE else "teacher.0"])


@pytest.mark.parametrize("at", range(len(CASES)), ids=[f"{place}-{way}" for place, way, _ in CASES])
def test_a_teacher_follows_its_student(at):
    first, second = results = launch[at]
    expected = followed(*CASES[at])
    assert_matches(results, expected)
    assert first.held and second.held and not first.held & second.held
    start = make(type("Start", (Distilled,), CASES[at][2]))[0].teacher[0][0].weight
    assert (expected.weights["teacher.0.0.weight"] - start).abs().max() > 1e-3
    assert_close(second.metrics[-1], expected.metrics[-1])


class TwoViews(Distilled):
    """As BYOL and DINO: both models run twice, and the teacher's outputs move a centre."""

    place, way = "first", staticmethod(assigned)

    def build(self):
        super().build()
        self.register_buffer("centre", torch.zeros(6))

    def loss(self, batch, batch_idx):
        self.follow("first")
        views = batch[0], batch[0].flip(1)
        ours = [self.student(view) for view in views]
        with torch.no_grad():
            theirs = [self.teacher(view) - self.centre for view in views]
        self.centre = self.centre + 0.1 * theirs[0].mean(0)
        return F.mse_loss(ours[0], theirs[1]) + F.mse_loss(ours[1], theirs[0])


@launch.case
def two_views():
    return fit(*make(TwoViews), perfkit.PipelineStrategy(timeout=20), accumulate_grad_batches=2)


def test_the_search_divides_a_student_and_its_teacher():
    first, second = launch[two_views]
    assert_matches([first, second], fit(*make(TwoViews), accumulate_grad_batches=2))
    assert first.held and second.held and not first.held & second.held


class Validated(Mlp):
    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(batch, batch_idx))


def averaged(is_piped, folder):
    def run(**options):
        model, loader = make(Validated)
        saver = pl.callbacks.ModelCheckpoint(folder, "ema", enable_version_counter=False)
        callbacks, loader = (
            [pl.callbacks.EMAWeightAveraging(decay=0.5), saver],
            DataLoader(loader.dataset, 10),
        )
        strategy = perfkit.PipelineStrategy(["blocks.2"], timeout=20) if is_piped else None
        options |= {"validation": loader, "enable_checkpointing": True}
        return fit(model.double(), loader, strategy, callbacks, **options)

    run(max_epochs=1)
    return run(max_epochs=3, ckpt_path=f"{folder}/ema.ckpt")


launch.add("averaged", averaged, True, "averaged")


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="It came with Lightning 2.6.")
def test_lightnings_own_average_validates_and_resumes(tmp_path):
    expected = averaged(False, tmp_path)
    assert_matches(launch["averaged"], expected)
    assert_close(launch["averaged"][0].metrics[-1], expected.metrics[-1])
