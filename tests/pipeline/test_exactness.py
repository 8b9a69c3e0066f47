"""In float64, a pipeline learns what one process does on the whole batch."""

import functools

import pytest
from pytorch_lightning import Callback

from tests.pipeline.models import DeepMlp, Gpt2, Llama, Mixtral, Mlp, ResNet, UNet, Vit
from tests.pipeline.support import Launch, assert_matches, piped, plain

pytestmark = pytest.mark.slow
LAUNCHES = {2: Launch(2), 4: Launch(4)}
H, LAYERS = "net.transformer.h.", "net.encoder.layers.encoder_layer_"
CLIPPED = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}

# The ranks, the model, the strategy's arguments and the trainer's.
CASES = {
    "uneven-chunks": (2, Mlp, {"split": ["blocks.2"]}, {}),
    "gpipe": (2, Gpt2, {"split": [H + "2"], "schedule": "gpipe"}, CLIPPED),
    "1f1b": (2, Gpt2, {"split": [H + "1"]}, CLIPPED),
    "interleaved": (2, Gpt2, {"split": [H + "0", H + "2", H + "3"], "schedule": "interleaved"}, CLIPPED),
    "zero-bubble": (2, Gpt2, {"split": [H + "3"], "schedule": "zero-bubble"}, CLIPPED),
    "looped-gpipe": (2, Mlp, {"split": ["blocks.1", "blocks.2", "head"], "schedule": "gpipe"}, {}),
    "looped-zero-bubble": (2, UNet, {"split": ["down.1", "up.0", "out"], "schedule": "zero-bubble"}, {}),
    "inside-a-block": (2, Gpt2, {"split": [H + "1.mlp"]}, {}),
    "rotary": (2, Llama, {"split": ["net.model.layers.1"]}, {}),
    "collected-by-hooks": (2, Mixtral, {"split": ["net.model.layers.2"]}, {}),
    "one-microbatch": (2, Mlp, {"split": ["head"], "microbatches": 1}, {}),
    "more-microbatches-than-samples": (2, Mlp, {"split": ["blocks.1.1"], "microbatches": 12}, {}),
    "odd-count": (2, DeepMlp, {"schedule": "interleaved", "microbatches": 5}, {}),
    "resnet": (2, ResNet, {"split": ["net.layer2.1"]}, {}),
    "in-place-at-the-cut": (2, ResNet, {"split": ["net.layer2.0.conv2"], "schedule": "zero-bubble"}, {}),
    "vit": (2, Vit, {"split": [LAYERS + "2"]}, {}),
    "unet": (2, UNet, {"split": ["middle"]}, {}),
    "resnet-4": (4, ResNet, {"split": ["net.layer1", "net.layer2.1", "net.layer4"]}, {}),
    "gpt2-4": (4, Gpt2, {"split": [H + "1", H + "2", H + "3"]}, CLIPPED),
    "vit-4": (4, Vit, {"split": [LAYERS + "0", LAYERS + "2", "net.heads"], "schedule": "zero-bubble"}, {}),
    "unet-4": (4, UNet, {"split": ["down.1", "middle", "up.1"], "schedule": "gpipe"}, {}),
    "interleaved-4": (
        4,
        DeepMlp,
        {"split": [f"blocks.{n}" for n in range(1, 8)], "schedule": "interleaved"},
        {},
    ),
}
for name, (count, kind, arguments, options) in CASES.items():
    LAUNCHES[count].add(name, piped, kind, **arguments, **options)


@functools.cache
def reference(kind, microbatches, **options):
    return plain(kind, microbatches, **options)


@pytest.mark.parametrize("name", CASES)
def test_weights_and_gradients_match(name):
    count, kind, _, options = CASES[name]
    tolerance = 1e-5 if kind is Mixtral else 1e-9  # Its own losses are in float32.
    # With batch norm, a count that the user names means accumulation.
    assert_matches(
        LAUNCHES[count][name], reference(kind, 4 if kind is ResNet else None, **options), tolerance
    )


class Cuts(Callback):
    def on_train_end(self, trainer, model):
        self.names = list(trainer.strategy.pipeline.stages.structure.calls.cuts)


def cuts_of(kind, cut):
    cuts = Cuts()
    piped(kind, [cut], callbacks=[cuts], max_steps=1)
    return cuts.names


DECODERS = {Gpt2: (H, 4), Llama: ("net.model.layers.", 3), Mixtral: ("net.model.layers.", 3)}
for kind, (prefix, _) in DECODERS.items():
    LAUNCHES[2].add(kind.__name__, cuts_of, kind, prefix + "1")


@pytest.mark.parametrize("kind", DECODERS)
def test_every_boundary_between_a_decoders_blocks_is_a_cut(kind):
    prefix, blocks = DECODERS[kind]
    assert {f"{prefix}{at}" for at in range(blocks)} <= set(LAUNCHES[2][kind][0])


def test_a_rank_holds_only_its_stage_and_a_tied_weight():
    first, *middle, last = LAUNCHES[4]["gpt2-4"]
    assert first.held & last.held == {"net.transformer.wte.weight"}
    for stage, result in enumerate(middle, 1):
        assert result.held == result.with_state == result.gradients.keys()
        assert all(name.startswith(f"{H}{stage}.") for name in result.held)


def test_it_warns_once_where_a_named_count_differs_from_the_whole_batch():
    def topics(name):
        first, second = LAUNCHES[2][name]
        assert not second.warnings
        return first.warnings

    assert (
        topics("vit")
        == topics("uneven-chunks")
        == topics("1f1b")
        == topics("rotary")
        == topics("collected-by-hooks")
        == []
    )
    (norm,) = topics("resnet")
    assert "net.bn1 normalises over the batch" in norm
