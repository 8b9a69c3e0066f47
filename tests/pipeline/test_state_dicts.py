"""While a pipeline trains, the usual ways to keep and restore weights act on the whole model."""

import copy
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from perfkit.distributed import control_group
from perfkit.pipeline.runtime import state_dicts
from tests.pipeline.support import Launch, refusal
from tests.support.strategies import Net, assert_has, fit, rank, saved, trainer_for

pytestmark = pytest.mark.slow
launch = Launch(2)


def through_a_file(model):
    if rank() == 0:
        torch.save(model.state_dict(), "best.pt")
    model.trainer.strategy.barrier()
    return torch.load("best.pt")


WAYS = {
    "deepcopy": lambda model: copy.deepcopy(model.state_dict()),
    "clones": lambda model: {name: value.cpu().clone() for name, value in model.state_dict().items()},
    "a part, with a prefix": lambda model: copy.deepcopy(model.backbone.state_dict(prefix="backbone.")),
    "a copy of the model": lambda model: copy.deepcopy(model).state_dict(),
    "one rank alone": lambda model: copy.deepcopy(model.state_dict()) if rank() == 0 else {},
    "a file": through_a_file,
}
CASES = [("on_train_epoch_end", way) for way in WAYS]
CASES += [("on_validation_epoch_end", "one rank alone"), ("on_train_batch_end", "deepcopy")]


def kept(strategy, hook, way, in_callback):
    found = []

    def keep(model):
        if model.global_step == 4:
            found.append(WAYS[way](model))

    kind = type("Keeping", (Net,), {} if in_callback else {hook: lambda self, *_: keep(self)})
    callbacks = [LambdaCallback(**{hook: lambda _, model, *__: keep(model)})] * in_callback
    model = fit(trainer_for(strategy, max_epochs=2, callbacks=callbacks), kind())
    return found[0], model.state_dict(), model.held


for at, (hook, way) in enumerate(CASES):
    launch.add((hook, way), kept, "pipeline", hook, way, at % 2)


@pytest.mark.parametrize(("hook", "way"), CASES)
def test_kept_weights_are_the_whole_models(hook, way):
    expected, last, _ = kept(None, hook, way, False)
    for at, (found, weights, held) in enumerate(launch[hook, way]):
        assert held < 0.9
        assert_has(weights, last)
        if not (at and way == "one rank alone"):
            assert list(found) == list(expected)
            assert_has(found, expected)


class GoesBack(Net):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.best = copy.deepcopy(self.state_dict())
        elif self.current_epoch == 1:
            self.load_state_dict(self.best)


def went_back(strategy):
    # A callback that only one rank has must not make it wait for the other.
    callbacks = [LambdaCallback(on_train_epoch_start=lambda *_: None)] * rank()
    return fit(trainer_for(strategy, callbacks=callbacks), GoesBack()).state_dict()


launch.add("went back", went_back, "pipeline")


def test_loading_them_within_the_fit_reaches_every_rank():
    for found in launch["went back"]:
        assert_has(found, went_back(None))


class SavesInValidation(Net):
    """There every weight is on loan."""

    def validation_step(self, batch, batch_idx):
        if self.current_epoch == batch_idx == 0:
            self.trainer.save_checkpoint("on-loan.ckpt")
        elif self.current_epoch == 1:
            self.load_state_dict(saved("on-loan.ckpt"))


def saved_in_validation(strategy):
    return fit(trainer_for(strategy), SavesInValidation()).state_dict()


launch.add("in validation", saved_in_validation, "pipeline")


def test_saving_and_loading_work_in_a_validation_step():
    for found in launch["in validation"]:
        assert_has(found, saved_in_validation(None))


def refused(hook, action):
    kind = type(
        "Asking", (Net,), {hook: lambda self, *_: (self.global_step == 2 and action(self) and None) or None}
    )
    with (
        mock.patch.object(state_dicts, "READER_WAIT_S", 0.5),
        mock.patch.object(control_group, "_TOGETHER_S", 0.1),
    ):
        return refusal(fit, trainer_for("pipeline"), kind())


def copied(model):
    return copy.deepcopy(model).state_dict()


def alone(model):
    return rank() == 0 and model.state_dict()


REFUSED = {
    "alone, before a step": ("on_train_batch_start", alone, "Rank 0 calls state_dict() while another rank"),
    "alone, after a step": ("on_train_batch_end", alone, "Rank 0 calls state_dict() while another rank"),
    "a copy within an epoch": ("on_train_batch_end", copied, "was held by another rank"),
}
for name, (hook, action, _) in REFUSED.items():
    launch.add(name, refused, hook, action)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_lack_weights_is_refused(name):
    assert all(REFUSED[name][-1] in message for message in launch[name])
