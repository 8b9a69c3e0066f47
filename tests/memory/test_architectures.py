"""Published architectures, small. Nothing in perfkit knows any of them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.budgets import Fused, Task, assert_exact_within

torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
models = torchvision.models
pytestmark = pytest.mark.slow


def images(count=4, pixels=64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(count, 3, pixels, pixels, generator=generator) for _ in range(3)]


def tokens(count=4, length=64, vocabulary=100):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, vocabulary, (count, length), generator=generator) for _ in range(3)]


def language_loss(model, batch):
    return model(input_ids=batch, labels=batch).loss


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()

        def double(before, after):
            halves = (
                [nn.Conv2d(n, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU()]
                for n in (before, after)
            )
            return nn.Sequential(*(layer for half in halves for layer in half))

        self.down = nn.ModuleList(double(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(double(2 * width, width) for width in widths[-2::-1])

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(layer(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for grow, layer in zip(self.grow, self.up, strict=True):
            x = layer(torch.cat([skips.pop(), grow(x)], 1))
        return x


class LstmTagger(nn.Module):
    """The fused LSTM kernel's own memory is kept; the layers around it are not."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(100, 32), nn.LSTM(32, 32, 2, batch_first=True, dropout=0.1)
        self.head = nn.Sequential(
            *(m for n in (32, 256, 256) for m in (nn.Linear(n, 256), nn.GELU(), nn.Dropout()))
        )

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0])


class UnrolledLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(100, 32), nn.LSTMCell(32, 32)

    def forward(self, x):
        state, outputs = None, []
        for step in self.embedding(x).unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)


def convnext():
    stages = [models.convnext.CNBlockConfig(16, 32, 3), models.convnext.CNBlockConfig(32, None, 3)]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.2, num_classes=10)


def efficientnet():
    stages = [
        models.efficientnet.MBConvConfig(4, 3, 1, 16, 16, 3),
        models.efficientnet.MBConvConfig(4, 5, 2, 16, 24, 3),
    ]
    return models.EfficientNet(stages, dropout=0.2, num_classes=10)


def gpt2(**options):
    sizes = {"n_layer": 4, "n_embd": 32, "n_head": 2, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options))


def continues_from_a_cache(model, batch):
    first = model(input_ids=batch[:, :32], use_cache=True)
    return model(input_ids=batch[:, 32:], labels=batch[:, 32:], past_key_values=first.past_key_values).loss


def bert():
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 128}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=100, **sizes))


def t5():
    sizes = {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 128,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=100, **sizes))


def llama():
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 96}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, use_cache=False, **sizes))


CASES = {
    "densenet": (0.4, lambda: Fused(models.DenseNet(8, (4, 6), 16, num_classes=10)), images),
    "convnext": (0.4, lambda: Fused(convnext()), images),
    "efficientnet": (0.4, lambda: Fused(efficientnet()), images),
    "swin": (
        0.4,
        lambda: Fused(models.SwinTransformer([4, 4], 16, [2, 4], [2, 2], [4, 4], num_classes=10)),
        images,
    ),
    "unet": (0.5, lambda: Fused(UNet()), images),
    "lstm": (0.7, lambda: Fused(LstmTagger()), lambda: tokens(16)),
    "unrolled lstm": (0.75, lambda: Fused(UnrolledLstm()), lambda: tokens(128, 24)),
    "gpt2": (0.3, lambda: Fused(gpt2(use_cache=False), language_loss), tokens),
    "gpt2 with a kv cache": (0.5, lambda: Fused(gpt2(), continues_from_a_cache), tokens),
    "bert": (0.3, lambda: Fused(bert(), language_loss), tokens),
    "t5": (0.3, lambda: Fused(t5(), language_loss), tokens),
    "llama": (0.4, lambda: Fused(llama(), language_loss), tokens),
}


@pytest.mark.parametrize("name", CASES)
def test_architecture(name):
    budget, make, batches = CASES[name]
    planned, _ = assert_exact_within(budget, make, batches())
    assert planned.callback.plan.activation_bytes == pytest.approx(planned.activations[-1], rel=0.03)


class FineTuning(Task):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased"])
def test_pretrained_models_from_the_hub(name):
    kind = (
        transformers.AutoModelForCausalLM
        if "gpt" in name
        else transformers.AutoModelForSequenceClassification
    )
    try:
        kind.from_pretrained(name, num_hidden_layers=1)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")

    def loss(model, batch):
        return model(input_ids=batch, labels=batch if "gpt" in name else batch[:, 0] % 2).loss

    def make():
        model = kind.from_pretrained(name, num_hidden_layers=4).train()
        model.resize_token_embeddings(2000)  # Most of the time would go to the other words.
        model.get_input_embeddings().requires_grad_(False)  # At this batch, its gradient would be the peak.
        return FineTuning(model, loss)

    assert_exact_within(0.65, make, tokens(2, 40, 2000))
