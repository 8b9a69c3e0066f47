"""Evaluation gives one process's results: through the stages where it can, and otherwise on loan."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning import Callback
from torch import nn
from torch.utils.data import DataLoader

import perfkit
from tests.pipeline.models import Gpt2, Mlp
from tests.pipeline.support import Launch, make, trainer_for

pytestmark = pytest.mark.slow
launch = Launch(2)
OUTSIDE = []


class Scored(Mlp):
    def build(self):
        super().build()
        self.accuracy, self.kept, self.calls = torchmetrics.Accuracy("multiclass", num_classes=3), [], 0

    def scores(self, x, batch_idx):
        return self(x)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.scores(batch[0], batch_idx)
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": F.cross_entropy(logits, batch[1], ignore_index=0), "spread": logits.std()})
        self.log("accuracy", self.accuracy)
        self.kept.append(logits.softmax(1))
        self.calls += 1
        return {"classes": logits.argmax(1).tolist(), "logits": logits}

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.scores(batch[0], batch_idx)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class SamplesMeet(Scored):
    def build(self):
        super().build()
        self.blocks[1] = Centred(6, 6)


class Twice(Scored):
    def scores(self, x, batch_idx):
        return self(x) + self(x.flip(1))


class FirstLayers(Scored):
    def scores(self, x, batch_idx):
        return self.blocks[0](x)[:, :3]


class Noisy(Scored):
    def scores(self, x, batch_idx):
        return self(x + torch.randn_like(x))


class OtherPath(Scored):
    def scores(self, x, batch_idx):
        return self.head(self.blocks[0](self.blocks(x))) if batch_idx == 1 else self(x)


class Sampling(Scored):
    def scores(self, x, batch_idx):
        return self.head(F.dropout(self.blocks(x), training=True))


class ActsOutside(Scored):
    def scores(self, x, batch_idx):
        OUTSIDE.append(len(x))
        return self(x)


class KeepsObjects(Scored):
    def scores(self, x, batch_idx):
        self.last = SimpleNamespace(size=len(x))
        return self(x)


class Hooked(Scored):
    def build(self):
        super().build()
        self.blocks[0].register_forward_hook(lambda _, __, out: self.training or OUTSIDE.append(len(out)))


class Text(Gpt2):
    def build(self):
        super().build()
        self.net.config.use_cache = False

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch, batch_idx), batch_size=len(batch["labels"]))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net.generate(batch["input_ids"][:, :2], max_new_tokens=2, pad_token_id=0)


class Outputs(Callback):
    def __init__(self):
        self.outputs, self.staged = [], []

    def on_validation_batch_end(self, trainer, model, outputs, *_, **__):
        self.outputs.append(outputs)
        if evaluation := getattr(trainer.strategy, "evaluation", None):
            self.staged.append(min(evaluation.microbatches, 2))

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def evaluated(kind, calls, split=None):
    OUTSIDE.clear()
    (model, loader), seen = make(kind), Outputs()
    held_out = DataLoader(loader.dataset[:17], batch_size=8)  # The last batch has one sample.
    strategy = split and perfkit.PipelineStrategy(split, timeout=20)
    trainer, found = trainer_for(strategy, max_epochs=1, num_sanity_val_steps=0, callbacks=[seen]), []
    for call in calls:
        arguments = (loader, held_out) if call == "fit" else (held_out,)
        options = {"verbose": False} if call in ("validate", "test") else {}
        found += [getattr(trainer, call)(model, *arguments, **options), dict(trainer.callback_metrics)]
    state = [getattr(model, "kept", None), getattr(model, "calls", None), list(OUTSIDE), torch.rand(())]
    return [found, seen.outputs, state, getattr(getattr(model, "last", None), "size", None)], seen.staged


ALL, NONE = [2, 2, 1], [0] * 3
CUT = ["blocks.2"]
# The calls, the split, and how each batch goes: on loan (0), or through the stages whole (1) or divided.
CASES = {
    Scored: (("fit", "validate", "test", "predict"), CUT, ALL * 4),
    SamplesMeet: (("validate",), "auto", [1] * 3),
    Twice: (("fit", "predict"), CUT, ALL * 2),
    FirstLayers: (("fit",), CUT, ALL),
    Noisy: (("validate",), CUT, [2, 2, 0]),
    OtherPath: (("validate",), CUT, [2, 0, 1]),
    Sampling: (("validate",), CUT, NONE),
    ActsOutside: (("test",), CUT, NONE),
    KeepsObjects: (("validate",), CUT, NONE),
    Hooked: (("validate",), CUT, NONE),
    Text: (("validate", "predict"), "auto", ALL + NONE),
}
for kind, (calls, split, _) in CASES.items():
    launch.add(kind.__name__, evaluated, kind, calls, split)


@pytest.mark.parametrize("kind", CASES)
def test_logs_outputs_and_state_are_one_process_s(kind):
    calls, _, staged = CASES[kind]
    expected, _ = evaluated(kind, calls)
    for found, went in launch[kind]:
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12, equal_nan=True)
        assert went == staged
