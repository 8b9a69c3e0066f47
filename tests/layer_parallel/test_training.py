"""The rest of a training run, around the split step."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import Callback
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

from perfkit.errors import PerfkitWarning
from perfkit.layer_parallel.runtime import weights
from perfkit.layer_parallel.strategy import CHECKPOINT_KEY
from tests.layer_parallel.models import ResNet, Vgg
from tests.layer_parallel.support import (
    Task,
    batches,
    build,
    compare,
    difference,
    joined,
    loader,
    own,
    plain_trainer,
    plan_of,
    refusal,
    run_cases,
    split_trainer,
    state_of,
    usual_batches,
)

pytestmark = pytest.mark.slow
MIXED = {
    "net.features.0": "height",
    "net.features.3": "single",
    "net.classifier.0": "filter",
    "net.classifier.5": "sample",
}
CUT = "net.classifier.0.weight"


def with_adam():
    return Task(Vgg(), lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, amsgrad=True))


class Manual(Task):
    def __init__(self):
        super().__init__(Vgg())
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for part, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad(set_to_none=bool(part))
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        parts = self.net.features, self.net.classifier
        return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in parts]


class Meddling(Task):
    """It reads and writes weights and gradients, as callbacks do."""

    def __init__(self):
        super().__init__(Vgg())
        self.register_buffer("seen", torch.zeros(()))

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 1:
            self.seen += nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        if self.global_step == 5:
            self.net.classifier[0].weight.data[:, 3].zero_()


class Weighted(Task):
    """A sum, whose mean over the ranks is the same however the samples fall."""

    def loss(self, batch):
        scale = self.trainer.world_size / 10
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1], reduction="sum") * scale


def on_half_the_ranks():
    """Replicated weights that some ranks do not hold."""
    half = {"by": "sample", "devices": 2, "first": dist.get_world_size() - 2}
    return plan_of(
        {("net.features.3", "conv", 0): half, ("net.classifier.0", "linear", 0): half | {"by": "filter"}}
    )


def uneven_batches():
    rows = [[4, 1, 2, 3], [1, 0, 5, 1], [1, 1, 1, 1]]
    data = batches([step[: dist.get_world_size()] for step in rows[:2]] + [[1] * dist.get_world_size()])
    return compare(lambda: Weighted(ResNet()), {"net.blocks.1": "filter", "net.fc": "channel"}, data)


def steps(count):
    return usual_batches(steps=count)


EXACT = {
    "clipping by norm": lambda: compare(Vgg, MIXED, gradient_clip_val=0.1),
    "clipping by value": lambda: compare(Vgg, MIXED, gradient_clip_val=0.01, gradient_clip_algorithm="value"),
    "accumulation": lambda: compare(
        with_adam,
        on_half_the_ranks(),
        steps(5),
        accumulate_grad_batches=3,
        gradient_clip_val=0.1,
        max_epochs=2,
    ),
    "uneven batches": uneven_batches,
    "manual optimization": lambda: compare(Manual, MIXED),
    "meddling": lambda: compare(Meddling, MIXED, steps(7)),
    "channels last": lambda: compare(lambda: ResNet().to(memory_format=torch.channels_last), {"": "channel"}),
    "sync_batchnorm": lambda: compare(Vgg, MIXED, sync_batchnorm=True),
}
WHOLE = {
    "Adafactor": lambda: compare(lambda: Task(Vgg(), lambda p: torch.optim.Adafactor([*p][-6:])), MIXED),
}
if hasattr(pl.callbacks, "WeightAveraging"):  # since Lightning 2.6
    WHOLE["is read outside"] = lambda: compare(
        Vgg, MIXED, steps(5), fresh_options=lambda: {"callbacks": pl.callbacks.WeightAveraging()}
    )


def case(name):
    return (EXACT | WHOLE)[name]()


def half_precision(precision):
    def plugin():
        return {"plugins": MixedPrecision(precision, "cpu", scaler)}

    scaler = torch.amp.GradScaler("cpu", init_scale=16.0) if precision == "16-mixed" else None
    model, plain, seen = build(Vgg).float(), build(Vgg).float(), []
    model.net.classifier[0].register_forward_hook(lambda *call: seen.append(call[2].dtype))
    data, before = usual_batches(dtype=torch.float32), copy.deepcopy(plain.net.state_dict())
    split_trainer(MIXED, precision=None, **plugin()).fit(model, own(data))
    plain_trainer(precision=None, **plugin()).fit(plain, loader(joined(data)))
    moved = [
        torch.cat([(p - before[n]).flatten() for n, p in m.net.named_parameters()]) for m in (model, plain)
    ]
    return float((moved[0] - moved[1]).norm() / moved[1].norm()), set(seen), model.held[CUT] / plain.held[CUT]


class Logging(Task):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("own", float(dist.get_rank()))
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.loss(batch), sync_dist=True)

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.copied = copy.deepcopy(self.net).state_dict()


def validation():
    data, found = steps(4), []
    options = {"val_check_interval": 3, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
    for trainer, read in (
        (split_trainer(on_half_the_ranks(), **options), own),
        (plain_trainer(**options), None),
    ):
        model, read = build(lambda: Logging(Vgg())), read or (lambda data: loader(joined(data)))
        trainer.fit(model, read(data), read(data[:2]))
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        metrics["after"] = trainer.validate(model, read(data[:2]), verbose=False)[0]["validation"]
        found.append((metrics, state_of(model)))
    return found[0][0], found[1][0], difference(found[0][1], found[1][1])


def resumed():
    data, straight, first, second = steps(3), build(with_adam), build(with_adam), build(with_adam, seed=5)
    plain_trainer(max_epochs=2).fit(straight, loader(joined(data)))
    saver = pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = split_trainer(MIXED, callbacks=saver, enable_checkpointing=True)
    trainer.fit(first, own(data))
    trainer.save_checkpoint("end.ckpt")
    later = split_trainer("auto", max_epochs=2)
    later.fit(second, own(data), ckpt_path="end.ckpt")
    alone, two_steps = build(with_adam, seed=6), build(with_adam)
    plain_trainer(max_epochs=2).fit(alone, loader(joined(data)), ckpt_path="end.ckpt")
    plain_trainer(max_steps=2).fit(two_steps, loader(joined(data)))
    return {
        "split": difference(state_of(second), state_of(straight)),
        "plain": difference(state_of(alone), state_of(straight)),
        "in an epoch": difference(torch.load("saved/step=2.ckpt")["state_dict"], two_steps.state_dict()),
    }, later.strategy.plan == trainer.strategy.plan and second.held[CUT] < straight.held[CUT]


def resumed_with(entry):
    data, straight, first, second = steps(2), build(with_adam), build(with_adam), build(with_adam, seed=5)
    plain_trainer(max_epochs=2).fit(straight, loader(joined(data)))
    trainer, path = split_trainer(MIXED), f"damaged{dist.get_rank()}.ckpt"
    trainer.fit(first, own(data))
    trainer.save_checkpoint("sound.ckpt")
    torch.save(torch.load("sound.ckpt") | {CHECKPOINT_KEY: entry}, path)
    searching = mock.patch("perfkit.layer_parallel.auto_plan.find_plan", return_value=None)
    with searching as search, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerfkitWarning)
        split_trainer("auto", max_epochs=2).fit(second, own(data), ckpt_path=path)
    said = [str(warning.message) for warning in caught if warning.category is PerfkitWarning]
    return said, search.call_count, difference(state_of(second), state_of(straight))


UNREADABLE = {
    "cut short": '{"format": "perfkit.par',
    "newer": '{"format": "perfkit.parallel-plan", "version": 99}',
    "no text": 7,
}


class AtStepTwo(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == 2:
            self.action(model)


def fail(model):
    raise KeyError("the user's")


def failure_on_all_ranks():
    model, plain, data = build(Vgg), build(Vgg), steps(3)
    trainer = split_trainer(MIXED, callbacks=AtStepTwo(fail))
    with pytest.raises(KeyError):
        trainer.fit(model, own(data))
    plain_trainer(max_steps=2).fit(plain, loader(joined(data)))
    left = [
        type(p) is not nn.Parameter or vars(p) or p._post_accumulate_grad_hooks for p in model.parameters()
    ]
    left += [
        trainer.optimizers[0]._optimizer_step_pre_hooks,
        torch.overrides._get_current_function_mode_stack(),
    ]
    left += [
        vars(trainer.fit_loop).get("on_advance_end"),
        vars(trainer.precision_plugin).get("clip_grad_by_norm"),
    ]
    return difference(pickle.loads(pickle.dumps(model.net)).state_dict(), plain.net.state_dict()), any(left)


def one_rank_reads():
    def read(model):
        if dist.get_rank() == 0:
            model.net.classifier[0].weight.norm()

    weights.READER_WAIT_S = 0.5
    model, plain, data = build(Vgg), build(Vgg), steps(3)
    message = refusal(lambda: split_trainer(MIXED, callbacks=AtStepTwo(read)).fit(model, own(data)))
    plain_trainer(max_steps=2).fit(plain, loader(joined(data)))
    return message, difference(dict(model.named_parameters()), dict(plain.named_parameters()))


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    cases = {name: (case, name) for name in EXACT | WHOLE}
    cases |= {precision: (half_precision, precision) for precision in ("bf16-mixed", "16-mixed")}
    cases |= {each.__name__: (each,) for each in (validation, resumed, failure_on_all_ranks, one_rank_reads)}
    cases |= {name: (resumed_with, entry) for name, entry in UNREADABLE.items()}
    return run_cases(2, cases, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    cases = {name: (case, name) for name in ("clipping by norm", "accumulation", "uneven batches")}
    return run_cases(4, cases | {"validation": (validation,)}, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", EXACT)
def test_results_equal_one_process_with_weights_cut(on_two, on_four, name):
    for rank in on_two[name] + on_four.get(name, []):
        assert rank.difference < 1e-9 and not rank.warnings
        assert min(rank.held.values()) < 0.6


@pytest.mark.parametrize("reason", WHOLE)
def test_weights_stay_whole_for_code_that_needs_them_so(on_two, reason):
    for rank in on_two[reason]:
        assert rank.difference < 1e-9 and reason in rank.warnings and rank.held[CUT] >= 1


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_mixed_precision_moves_the_weights_as_one_process_does(on_two, precision, dtype):
    for error, seen, held in on_two[precision]:
        assert error < (0.1 if dtype is torch.bfloat16 else 0.02) and seen == {dtype}
        assert held < 0.6 if dtype is torch.bfloat16 else held == 1


def test_validation_and_logging_mean_what_they_do_under_ddp(on_two, on_four):
    for ranks in on_two["validation"], on_four["validation"]:
        for rank, (ours, theirs, error) in enumerate(ranks):
            assert error < 1e-9 and ours["own"] == rank
            assert ours == pytest.approx(theirs, rel=1e-6) and {"loss", "validation", "after"} < set(ours)


def test_checkpoints_resume_with_their_plan_and_load_into_the_plain_model(on_two):
    for errors, kept_its_plan in on_two["resumed"]:
        assert max(errors.values()) < 1e-9 and kept_its_plan


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_plan_in_a_checkpoint_warns_and_is_made_again(on_two, name):
    for (warning,), searches, error in on_two[name]:
        assert warning.startswith("LayerParallelStrategy plans again.") and searches == 1 and error < 1e-9


def test_a_failure_on_all_ranks_leaves_a_whole_plain_model(on_two):
    assert all(error < 1e-9 and not anything_left for error, anything_left in on_two["failure_on_all_ranks"])


def test_one_rank_reading_a_cut_weight_is_refused_and_no_weight_is_lost(on_two):
    for message, error in on_two["one_rank_reads"]:
        assert f"Rank 0 alone reads '{CUT}'" in message and error < 1e-9
