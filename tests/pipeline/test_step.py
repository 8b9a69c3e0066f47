"""`training_step` runs as the user wrote it, whatever it does before, between and after the cuts."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning import Callback
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.microbatch.steps import Reverse
from tests.pipeline.models import Gpt2, Mlp
from tests.pipeline.support import Launch, assert_close, assert_matches, fit, make, piped, plain

pytestmark = pytest.mark.slow
launch = Launch(2)
ONE_CUT, THREE_CUTS = ["blocks.2"], ["blocks.1", "blocks.2", "blocks.3"]


class Branches(Mlp):
    """It reads values from an early stage, and takes a path that the first batch did not."""

    def build(self):
        super().build()
        self.spare = nn.Linear(6, 1)

    def loss(self, batch, batch_idx):
        x, y = batch
        early = self.blocks[0](x.mul_(2))
        penalty = torch.zeros((), dtype=x.dtype)
        penalty += early[early > 0].sum() / 50
        h = self.blocks[1](early) * (2 if self.blocks[0][0].bias.mean().item() > 0 else 0.5)
        h = self.blocks[3](self.blocks[2](Reverse.apply(h)))
        loss = F.cross_entropy(self.head(h), y) + penalty
        return loss + self.spare(early).square().mean() * batch_idx if batch_idx else loss


class BranchesOnTheBatch(Mlp):
    def forward(self, x):
        early = self.blocks[0](x)
        return self.head(
            self.blocks[1:](early * (2 if early[:, 0].mean().item() > early[0, 0].item() else 0.5))
        )


class Noisy(Mlp):
    """What it draws before the first cut is needed after the last."""

    def loss(self, batch, batch_idx):
        noise, mix = torch.randn_like(batch[0]), random.random() + np.random.rand()
        h = self.blocks[0](batch[0] + noise * mix)
        return F.mse_loss(self.blocks[1:](h + torch.rand(())), noise * mix) + self.head(h).mean()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.randn_like(batch[0]), batch[1]]


class Twice(Mlp):
    def forward(self, x):
        return self.head(self.blocks[0](self.blocks(x)))


class Penalised(Mlp):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) + sum(p.square().sum() for p in self.parameters()) / 100


class Checkpointed(Mlp):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


class Frozen(Mlp):
    def build(self):
        super().build()
        self.blocks[:2].requires_grad_(False)


class OwnClipping(Mlp):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01, norm_type=float("inf"))

    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            parameter.data.clamp_(-0.3, 0.3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class SignDescent(torch.optim.Optimizer):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data -= 0.01 * parameter.grad.sign()


class OwnOptimizer(Mlp):
    """It leaves the head out, whose gradients therefore pile up."""

    def configure_optimizers(self):
        return SignDescent(self.blocks.parameters(), {})


class Stateful(Mlp):
    def build(self):
        super().build()
        self.before, self.after, self.indices, self.history = 0, 0, [], {"loss": []}
        self.register_buffer("scale", torch.ones(()))

    def loss(self, batch, batch_idx):
        self.before += 1
        self.indices.append(batch_idx)
        self.scale += 0.125
        scale = self.scale
        loss = F.cross_entropy(
            self.head(self.blocks[1:](self.blocks[0](batch[0]) * scale) / self.before), batch[1]
        )
        self.after += 1
        self.history["loss"].append(loss.item())
        return loss

    def on_train_end(self):
        self.register_buffer(
            "seen", torch.tensor([self.before, self.after, *self.indices, *self.history["loss"]])
        )


EXACT = {
    "branches": (Branches, {"split": ONE_CUT}),
    "branches-zero-bubble": (Branches, {"split": THREE_CUTS, "schedule": "zero-bubble"}),
    "branches-on-the-batch": (BranchesOnTheBatch, {"split": ONE_CUT, "microbatches": "auto"}),
    "noise": (Noisy, {"split": THREE_CUTS}),
    "called-twice": (Twice, {"split": ONE_CUT, "schedule": "zero-bubble"}),
    "reads-every-weight": (Penalised, {"split": ONE_CUT}),
    "checkpointed": (Checkpointed, {"split": ONE_CUT}),
    "frozen": (Frozen, {"split": THREE_CUTS}),
    "own-clipping": (OwnClipping, {"split": ONE_CUT}),
    "own-optimizer": (OwnOptimizer, {"split": ONE_CUT}),
    "state": (Stateful, {"split": ONE_CUT}),
    "state-interleaved": (Stateful, {"split": THREE_CUTS, "schedule": "interleaved"}),
}
for name, (kind, arguments) in EXACT.items():
    launch.add(name, piped, kind, **arguments)


@pytest.mark.parametrize("name", EXACT)
def test_it_matches_one_process(name):
    assert_matches(launch[name], plain(EXACT[name][0]))


BY_VALUE = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
launch.add("clipped-by-value", piped, Frozen, ONE_CUT, **BY_VALUE)


def test_clipping_by_value_passes_over_a_rank_without_gradients():
    assert_matches(launch["clipped-by-value"], plain(Frozen, **BY_VALUE))


class Logs(Mlp):
    def build(self):
        super().build()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        early = self.blocks[0](batch[0])
        self.total.update(early.detach().sum())
        self.log("early", early.mean(), on_epoch=True)
        logits = self.head(self.blocks[1:](early))
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy, "index": float(batch_idx)}, on_epoch=True)
        self.log("samples", float(len(logits)), reduce_fx="sum", sync_dist=True)
        return {"loss": loss, "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert F.cross_entropy(outputs["logits"], batch[1]).item() == pytest.approx(outputs["loss"].item())

    def on_train_epoch_end(self):
        self.log("total", self.total.compute())


launch.add("logs", piped, Logs, ONE_CUT, max_epochs=3)
launch.add("logs-interleaved", piped, Logs, THREE_CUTS, max_epochs=3)


@pytest.mark.parametrize("name", ["logs", "logs-interleaved"])
def test_every_rank_logs_what_the_whole_batch_would(name):
    expected = fit(*make(Logs), max_epochs=3)
    for result in launch[name]:
        assert {"accuracy_epoch", "early_step", "total", "samples"} < result.metrics[-1].keys()
        for found, plainly in zip(result.metrics, expected.metrics, strict=True):
            assert_close(found, plainly, 1e-6)
        assert len(result.warnings) <= 1


def test_it_warns_once_if_a_rank_holds_every_weight():
    warnings = launch["reads-every-weight"][0].warnings
    assert sum("Rank 1 holds nearly all the weights" in message for message in warnings) == 1


class Dropping(Mlp):
    width = 64

    def build(self):
        super().build()
        for block in self.blocks:
            block.append(nn.Dropout(0.5))


class Masks(Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if not trainer.global_step:
            self.seen = []
            for block in model.blocks:
                block.register_forward_hook(
                    lambda _, __, out: self.seen.append(tuple((out == 0)[0].tolist()))
                )


@launch.case
def dropout_masks():
    masks = Masks()
    piped(Dropping, THREE_CUTS, callbacks=[masks])
    return masks.seen


def test_no_dropout_mask_is_drawn_twice():
    first, second = launch[dropout_masks]
    assert len(first) == len(second) == 2 * 4 * 4  # blocks on the rank, micro-batches, batches
    assert len({*first, *second}) == 64


class Ragged(Gpt2):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        length = 4 + self.global_step % 3
        return {key: value[:, :length] for key, value in batch.items()}


class TimeFirst(Mlp):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0].T, batch[1]]

    def forward(self, x):
        return super().forward(x.T)


def by_columns(batch, count):
    return list(zip(batch[0].tensor_split(count, 1), batch[1].tensor_split(count), strict=True))


launch.add("ragged", piped, Ragged, ["net.transformer.h.2"])
launch.add("time-first", piped, TimeFirst, ONE_CUT, split_batch=by_columns)
launch.add("unsliced", piped, TimeFirst, ONE_CUT)
launch.add("bf16", piped, Gpt2, ["net.transformer.h.2"], precision="bf16-mixed", max_epochs=1)


def test_each_batch_may_have_its_own_shape():
    assert_matches(launch["ragged"], plain(Ragged))


def test_split_batch_divides_a_batch_that_is_not_plainly_sliceable():
    assert_matches(launch["time-first"], plain(TimeFirst))


def test_a_batch_that_cannot_be_sliced_trains_as_one_microbatch():
    assert_matches(launch["unsliced"], plain(TimeFirst))
    assert sum("split_batch=" in message for message in launch["unsliced"][0].warnings) == 1


class InParts(Gpt2):
    """The whole batch's loss, from layers that round as a micro-batch's do."""

    def loss(self, batch, batch_idx):
        parts = [
            self.net(part["input_ids"], attention_mask=part["attention_mask"])
            for part, _ in self.parts(batch, 4)
        ]
        logits = torch.cat([part.logits for part in parts])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def test_bf16_mixed_matches_one_process_at_that_precision(monkeypatch):
    # With the cache of casts that Lightning kept before 2.6, one process would add micro-batches in bfloat16.
    uncached = functools.partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
    monkeypatch.setattr(MixedPrecision, "autocast_context_manager", staticmethod(uncached))
    found, expected = launch["bf16"], plain(InParts, precision="bf16-mixed", max_epochs=1)
    assert_matches(found, expected, 1e-4)
    with pytest.raises(AssertionError):
        assert_matches(found, plain(InParts, precision="32-true", max_epochs=1), 1e-4)
