"""Micro-batches on one device give the weights, logs, state and random state of plain training."""

import contextlib

import pytest
import torch
from pytorch_lightning import Callback

from perfkit.microbatch.one_device import MicrobatchRunner
from perfkit.microbatch.rules import NotExact
from perfkit.patches import Patches
from tests.microbatch import steps
from tests.pipeline.support import assert_close, fit, make


class Divided(Callback):
    """Drives the runner as a planner would, and trains plainly once micro-batches cannot be exact."""

    def __init__(self, count=4):
        self.count, self.runner, self.reason, self.patches = count, None, None, Patches()

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.pieces, self.first_passes = [], []
        if self.runner is None:
            self.runner = MicrobatchRunner(trainer)
            self.findings = self.runner.analyse(lambda piece: model.training_step(piece, batch_idx), batch)
            self.reason = self.findings.reason
        self.patches.wrap(model, "training_step", self.step)

    def step(self, step, batch, batch_idx):
        if self.reason is None:
            try:
                return self.runner.run(lambda piece: step(piece, batch_idx), batch, self.count, self.around)
            except NotExact as error:
                self.reason = error.reason
        return step(batch, batch_idx)

    def around(self, piece, with_backward=True):
        (self.pieces if with_backward else self.first_passes).append(len(piece[0]))
        return contextlib.nullcontext()

    def on_train_batch_end(self, *_):
        self.patches.undo()


def trained(kind, *callbacks, **options):
    result = fit(*make(kind), callbacks=callbacks, **{"max_epochs": 1, **options})
    result.random_state = torch.get_rng_state()
    return result


def assert_as_plain(kind, divided=None, tolerance=1e-9, **options):
    divided = divided or Divided()
    found, expected = trained(kind, divided, **options), trained(kind, **options)
    assert_close(found.weights, expected.weights, tolerance)
    assert_close(found.gradients, expected.gradients, tolerance)
    torch.testing.assert_close(found.metrics, expected.metrics, check_dtype=False)
    assert torch.equal(found.random_state, expected.random_state)
    return divided


@pytest.mark.parametrize("kind", steps.EXACT, ids=lambda kind: kind.__name__)
def test_four_microbatches_give_the_whole_batchs_result(kind):
    is_late = kind in (steps.LateTerm, steps.LateCoupling)
    divided = assert_as_plain(kind, max_epochs=1 + is_late, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert divided.reason is None and not divided.findings.draws
    assert divided.pieces == [2] * 4 and divided.first_passes == [2] * 4 * kind.is_joined
    assert divided.runner.findings.is_joined == kind.is_joined


@pytest.mark.parametrize("kind", steps.INSIDE, ids=lambda kind: kind.__name__)
def test_samples_that_meet_inside_the_model_are_a_reason(kind):
    assert kind.cause in assert_as_plain(kind, max_epochs=1 + (kind is steps.ThawsBatchNorm)).reason
