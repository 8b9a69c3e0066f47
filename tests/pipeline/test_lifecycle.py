"""Evaluation, checkpoints, moves, and models that are never whole."""

import copy
import os
import pickle
import threading

import pytest
import torch
import torchmetrics
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import perfkit
from tests.pipeline.models import Gpt2, Mlp, ResNet
from tests.pipeline.support import (
    Launch,
    assert_close,
    assert_matches,
    fit,
    make,
    piped,
    plain,
    refusal,
    trainer_for,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
launch = Launch(2)
H = "net.transformer.h."


class Evaluated(ResNet):
    """Batch norm's statistics are on one rank, and evaluation needs them on all."""

    def build(self):
        super().build()
        self.count = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.count.update(len(batch[0]))
        self.log_dict({"loss": self.loss(batch, batch_idx), "count": self.count})
        self.log("samples", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])


class Generating(Gpt2):
    def predict_step(self, batch):
        return self.net.generate(batch["input_ids"][:, :2], max_new_tokens=3, do_sample=True, pad_token_id=0)


def evaluated(split=None):
    model, loader = make(Evaluated, None if split else 4)
    held_out = DataLoader(loader.dataset[:5], batch_size=3)
    trainer = trainer_for(split and perfkit.PipelineStrategy(split, microbatches=4), max_epochs=1)
    trainer.fit(model, loader, held_out)
    figures = [dict(trainer.callback_metrics), *trainer.test(model, held_out, verbose=False)]
    figures = {f"{at} {k}": torch.as_tensor(v) for at, row in enumerate(figures) for k, v in row.items()}
    predictions = torch.cat(trainer.predict(model, held_out))
    model, loader = make(Generating)
    (tokens,) = trainer_for(split and perfkit.PipelineStrategy(), limit_predict_batches=1).predict(
        model, loader
    )
    return figures | {"predictions": predictions, "tokens": tokens}


launch.add("evaluated", evaluated, ["net.layer3"])


def test_validate_test_and_predict_give_the_plain_results_on_every_rank():
    expected = evaluated()
    assert expected["1 count"] == expected["0 samples"] == 5
    for found in launch["evaluated"]:
        assert_close(found, expected, 1e-7)


class InOrder(Mlp):
    def on_train_epoch_start(self):
        torch.manual_seed(self.current_epoch)

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(batch, batch_idx))


def in_order(strategy=None, **options):
    model, loader = make(InOrder)
    loader = DataLoader(loader.dataset, batch_size=10)
    # Lightning loads a checkpoint before it converts the model, which would round the weights.
    return fit(model.double(), loader, strategy, validation=loader, **options)


@launch.case
def saved_and_resumed():
    saver = ModelCheckpoint(".", "first", monitor="held_out")
    in_order(
        perfkit.PipelineStrategy(["blocks.1"]), max_epochs=1, callbacks=[saver], enable_checkpointing=True
    )
    strategies = perfkit.PipelineStrategy(["blocks.1", "blocks.3", "head"]), perfkit.PipelineStrategy()
    return os.path.abspath("first.ckpt"), [in_order(one, ckpt_path="first.ckpt") for one in strategies]


def test_a_checkpoint_loads_into_the_plain_model_and_resumes_under_any_split():
    (path, first), (_, second) = launch[saved_and_resumed]
    loaded = InOrder().double()
    loaded.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    assert_close(loaded.state_dict(), in_order(max_epochs=1).weights)
    straight = in_order()
    assert_close(in_order(ckpt_path=path).weights, straight.weights)
    for results in zip(first, second, strict=True):
        assert_matches(results, straight)
    assert first[1].split == ["blocks.1"]  # "auto" goes on with the checkpoint's


@launch.case
def saved_after_fit():
    model, loader = make(Gpt2)
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters())
    strategy, threads = perfkit.PipelineStrategy([H + "2"]), threading.active_count()
    before = {name: set(vars(module)) for name, module in model.named_modules()}
    methods = dict(vars(torch.distributed.ProcessGroup))
    trainer = trainer_for(strategy, max_steps=1)
    trainer.fit(model, loader)
    trainer.save_checkpoint("after.ckpt")
    del model.configure_optimizers
    assert all(
        "_compiled_call_impl" not in vars(module).keys() - before[n] for n, module in model.named_modules()
    )
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert (threading.active_count(), dict(vars(torch.distributed.ProcessGroup))) == (threads, methods)
    assert model.net.lm_head.weight is model.net.transformer.wte.weight
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict(), model.state_dict(), 0)
    assert pickle.loads(pickle.dumps(perfkit.PipelineStrategy(strategy.plan))).plan == strategy.plan
    (state,) = torch.load("after.ckpt", weights_only=True)["optimizer_states"]
    return [entry["exp_avg"].shape for entry in state["state"].values()], [
        p.shape for p in model.parameters()
    ]


def test_after_fit_nothing_is_left_and_a_checkpoint_has_all_optimizer_state():
    for saved, shapes in launch[saved_after_fit]:
        assert saved == shapes


class Mover(Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        pipeline = trainer.strategy.pipeline
        cuts = pipeline.costs(batch).cuts
        pipeline.move_to([cuts[(3 * trainer.fit_loop.epoch_loop.total_batch_idx + 1) % len(cuts)]])


launch.add("moved", piped, Gpt2, [H + "3"], callbacks=[Mover()], accumulate_grad_batches=2)
launch.add("moved-buffers", piped, ResNet, ["net.fc"], callbacks=[Mover()])


class Warming(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * self.calls / (self.calls + 5)


class Counting(Mlp):
    def build(self):
        super().build()
        self.blocks[2] = Warming(6, 6)


launch.add("moved-attributes", piped, Counting, ["head"], callbacks=[Mover()])


def test_moving_the_live_model_changes_nothing_that_it_learns():
    assert launch["moved"][0].split != [H + "3"]
    assert_matches(launch["moved"], plain(Gpt2, accumulate_grad_batches=2))
    assert_matches(launch["moved-buffers"], plain(ResNet, 4))
    assert_matches(launch["moved-attributes"], plain(Counting))


def share_held(model):
    sizes = [(p.untyped_storage().nbytes(), p.shape.numel() * p.element_size()) for p in model.parameters()]
    return sum(held for held, _ in sizes) / sum(whole for _, whole in sizes)


class Deferred(Gpt2):
    def build(self):
        pass

    def configure_model(self):
        Gpt2.build(self)
        self.net.transformer.h.append(copy.deepcopy(self.net.transformer.h[0]))
        self.net.transformer.h[-1].attn.layer_idx = 4
        self.net.config.use_cache = False
        self.share = share_held(self)

    def configure_optimizers(self):
        matrices = [parameter for parameter in self.parameters() if parameter.dim() > 1]
        return torch.optim.Adagrad(matrices, initial_accumulator_value=0.1)


class OnMeta(Mlp):
    def build(self):
        with torch.device("meta"):
            super().build()

    def on_fit_start(self):
        self.share = share_held(self)


class Unset(OnMeta):
    def build(self):
        super().build()
        self.offset = torch.nn.Parameter(torch.empty(3, device="meta"))


@launch.case
def deferred():
    model, loader = make(Deferred)
    saver = ModelCheckpoint(".", "deferred")
    result = fit(model, loader, perfkit.PipelineStrategy([H + "2"]), [saver], enable_checkpointing=True)
    resumed = fit(
        *make(Deferred), perfkit.PipelineStrategy([H + "3"]), ckpt_path="deferred.ckpt", max_epochs=3
    )
    return result, model.share, resumed, os.path.abspath("deferred.ckpt")


@launch.case
def on_meta():
    model, loader = make(OnMeta)
    result = fit(model, loader, perfkit.PipelineStrategy(["blocks.2"]))
    return result, model.share, refusal(piped, Unset)


def test_a_model_built_in_configure_model_is_never_whole_and_starts_from_the_plain_values():
    results, shares, resumed, paths = zip(*launch[deferred], strict=True)
    assert max(shares) < 0.6
    assert_matches(results, plain(Deferred))
    assert_matches(resumed, plain(Deferred, ckpt_path=paths[0], max_epochs=3))


def test_a_model_on_the_meta_device_is_initialised_by_its_modules():
    results, shares, messages = zip(*launch[on_meta], strict=True)
    model, loader = make(OnMeta)
    Mlp.build(model)
    assert max(shares) < 0.7
    assert_matches(results, fit(model, loader))
    assert "offset is on the meta device, and nothing gives it values" in messages[0]


def resumed_under(split, path):
    return in_order(perfkit.PipelineStrategy(split), ckpt_path=path)


@pytest.mark.parametrize("split", [[], ["blocks.2", "head"]])
def test_a_checkpoint_of_two_ranks_resumes_on_one_or_three(split):
    path, _ = launch[saved_and_resumed][0]
    for result in on_ranks(len(split) + 1, resumed_under, split, path):
        assert_close(result.weights, in_order().weights)
