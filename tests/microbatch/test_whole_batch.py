"""A pipeline's micro-batches give the weights, logs and state of one process on the whole batch."""

import functools
import random
from unittest import mock

import pytest
import torch
from pytorch_lightning import Callback

from perfkit.pipeline import exactness
from tests.microbatch import steps
from tests.microbatch.steps import CUT, EXACT, INSIDE, Tokens
from tests.pipeline.support import Launch, assert_close, assert_matches, piped, plain

pytestmark = pytest.mark.slow
launch = Launch(2)
SCHEDULES = {"gpipe": CUT, "zero-bubble": CUT, "interleaved": ["blocks.1", "blocks.2", "blocks.3"]}
UNDER_EACH = [steps.SeveralTerms, steps.Contrastive, steps.WritesState, steps.LateCoupling, steps.Counts]
OPTIONS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}


class Sizes(Callback):
    """The rows of the main batch that a block of each stage gets at once, and the last batch's schedule."""

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.rows = []
        self.hooks = [
            block.register_forward_pre_hook(lambda _, inputs: self.rows.append(len(inputs[0])))
            for block in (model.blocks[0], model.blocks[3])
        ]

    def on_train_batch_end(self, trainer, *_):
        self.schedule = trainer.strategy.pipeline.stages.schedule.name
        for hook in self.hooks:
            hook.remove()


def watched(kind, split=CUT, microbatches=4, **options):
    sizes = Sizes()
    with mock.patch.object(exactness, "rank_zero_info") as said:
        result = piped(kind, split, microbatches, callbacks=[sizes], **options)
    return result, sizes.rows, sizes.schedule, [call.args[0] for call in said.call_args_list]


reference = functools.cache(plain)


def assert_whole_batch(name, kind, **options):
    results, expected = [result for result, *_ in launch[name]], reference(kind, **options)
    assert_matches(results, expected)
    for result in results:
        assert not [message for message in result.warnings if "micro-batch" in message]
        for found, wanted in zip(result.metrics, expected.metrics, strict=True):
            torch.testing.assert_close(found, wanted, check_dtype=False)


for kind in EXACT:
    launch.add(kind.__name__, watched, kind)
for kind in UNDER_EACH:
    for schedule, split in SCHEDULES.items():
        launch.add(f"{kind.__name__} {schedule}", watched, kind, split, schedule=schedule, **OPTIONS)
for kind in INSIDE:
    launch.add(kind.__name__, watched, kind, microbatches="auto")


@pytest.mark.parametrize("kind", EXACT, ids=lambda kind: kind.__name__)
def test_four_microbatches_give_the_whole_batchs_result(kind):
    assert_whole_batch(kind.__name__, kind)
    for _, rows, schedule, _ in launch[kind.__name__]:
        assert rows == [4 if kind is steps.TwoViewsAtOnce else 2] * 4
        assert schedule == ("gpipe" if kind.is_joined else "1f1b")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", UNDER_EACH, ids=lambda kind: kind.__name__)
def test_under_each_schedule_with_accumulation_and_clipping(kind, schedule):
    assert_whole_batch(f"{kind.__name__} {schedule}", kind, **OPTIONS)
    for _, rows, used, _ in launch[f"{kind.__name__} {schedule}"]:
        assert set(rows) == {2} and used == ("gpipe" if kind.is_joined else schedule)


@pytest.mark.parametrize("kind", INSIDE, ids=lambda kind: kind.__name__)
def test_where_samples_meet_inside_the_model_auto_takes_one_microbatch_and_says_why(kind):
    assert_whole_batch(kind.__name__, kind)
    (_, rows, _, (line,)), (_, _, _, others) = launch[kind.__name__]
    assert rows == [8] and not others
    assert kind.cause in line and "microbatches=4 could be up to 1.6× as fast" in line


launch.add("named", watched, steps.BatchNorm)
launch.add("auto", watched, Tokens, "auto", "auto")


def test_a_named_count_is_obeyed_with_a_warning():
    (first, rows, *_), (second, *_) = launch["named"]
    assert_matches([first, second], plain(steps.BatchNorm, 4))
    assert rows == [2] * 4 and any("microbatches=4 does not learn" in message for message in first.warnings)


def test_auto_is_the_default_and_divides_what_it_can():
    assert_whole_batch("auto", Tokens)
    assert launch["auto"][0][1] == [2] * 4 and not launch["auto"][0][3]


# Random losses.

PER_ROW = [
    lambda z, y: z.square(),
    lambda z, y: z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]),
    lambda z, y: z.tanh() * (y >= 0)[..., None],
    lambda z, y: z[y > 0],
    lambda z, y: z.transpose(0, 1).flatten(0, 1).sin(),
    lambda z, y: z.softmax(0).square(),
    lambda z, y: z.flatten(1) @ z.flatten(1).T / 9,
    lambda z, y: (z - z.flip(0)).square(),
    lambda z, y: z[:3].exp(),
    lambda z, y: z.cumsum(1)[:, -1] * torch.arange(len(z))[:, None],
]
REDUCTIONS = [
    lambda t, y: t.mean(),
    lambda t, y: t.sum() / 50,
    lambda t, y: t.sum() / (y >= 0).sum(),
    lambda t, y: t.sum() / t.numel(),
    lambda t, y: t.mean(0).square().sum(),
    lambda t, y: t.max(),
    lambda t, y: t.std(),
    lambda t, y: torch.nn.functional.smooth_l1_loss(t, torch.ones(t.shape, dtype=t.dtype)),
]
JOINS = [
    torch.add,
    torch.sub,
    lambda a, b: a + 0.3 * b,
    lambda a, b: torch.stack([a, b]).mean(),
    lambda a, b: a * b.tanh(),
    torch.logaddexp,
]
SEEDS = range(16)


def random_loss(seed):
    def score(self, logits, y):
        def choose(options):  # The first few of each are linear, and even seeds keep to those.
            return generator.choice(options if seed % 2 else options[:4])

        generator, loss = random.Random(seed), logits.mean()
        for _ in range(1 + seed % 3):
            term = choose(REDUCTIONS)(choose(PER_ROW)(logits, y), y)
            loss = choose(JOINS)(loss, term)
        return loss

    return steps.scored_by(score)


def watched_random(seed):
    return watched(random_loss(seed), microbatches=2 + seed % 3, max_epochs=1)


for seed in SEEDS:
    launch.add(f"seed {seed}", watched_random, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loss(seed):
    expected = plain(random_loss(seed), max_epochs=1)
    for result, rows, schedule, _ in launch[f"seed {seed}"]:
        assert seed % 2 or schedule == "1f1b"
        assert_close(result.weights, expected.weights)
        assert len(rows) >= 2 + seed % 3 and max(rows) < 8
