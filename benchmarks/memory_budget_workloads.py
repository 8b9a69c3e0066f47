"""The training jobs that memory_budget.py measures, each at three sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

Size = Literal["tiny", "cpu", "gpu"]
Batch = dict[str, Tensor]
IGNORED = -100  # Hugging Face's label for a token that has no loss


@dataclass(frozen=True)
class Workload:
    model: nn.Module  # It takes a batch as keywords, and returns a mapping with the loss.
    new_batch: Callable[[], Batch]
    bf16: bool = False
    clip: float | None = None

    @property
    def is_language_model(self) -> bool:
        return hasattr(self.model, "lm_head")

    @property
    def blocks(self) -> nn.ModuleList:
        return max((m for m in self.model.modules() if isinstance(m, nn.ModuleList)), key=len)


def _encoder(width: int, hidden: int, layers: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": max(1, width // 64)}


def llama(size: Size) -> Workload:
    """The logits are the largest part. On a GPU it has Llama 3's vocabulary, and 400M weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary, sizes, shape = {
        "tiny": (2048, (16, 48, 2), (4, 32)),
        "cpu": (32000, (320, 896, 8), (4, 384)),
        "gpu": (128256, (1024, 4096, 16), (4, 2048)),
    }[size]
    config = LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, use_cache=False, **_encoder(*sizes))

    def new_batch() -> Batch:
        tokens = torch.randint(vocabulary, shape)
        return {"input_ids": tokens, "labels": tokens}

    return Workload(LlamaForCausalLM(config), new_batch)


def bert(size: Size) -> Workload:
    """Gradients and optimizer state are the largest part. On a GPU it is BERT-large."""
    from transformers import BertConfig, BertForSequenceClassification

    vocabulary, sizes, shape = {
        "tiny": (64, (32, 128, 4), (4, 8)),
        "cpu": (8000, (512, 2048, 12), (8, 64)),
        "gpu": (30522, (1024, 4096, 24), (16, 128)),
    }[size]
    return Workload(
        BertForSequenceClassification(BertConfig(vocab_size=vocabulary, **_encoder(*sizes))),
        lambda: {"input_ids": torch.randint(vocabulary, shape), "labels": torch.randint(2, shape[:1])},
    )


def vit(size: Size) -> Workload:
    """The blocks' activations are the largest part. On a GPU it is ViT-B/16."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes, images, pixels = {
        "tiny": ((16, 64, 6), 8, 96),
        "cpu": ((256, 1024, 12), 12, 224),
        "gpu": ((768, 3072, 12), 128, 224),
    }[size]
    shape = images, 3, pixels, pixels
    return Workload(
        ViTForImageClassification(ViTConfig(image_size=pixels, num_labels=100, **_encoder(*sizes))),
        lambda: {"pixel_values": torch.randn(shape), "labels": torch.randint(100, shape[:1])},
    )


class Forecaster(nn.Module):
    """Predicts the next values of several series from their history."""

    def __init__(self, series: int, width: int, horizon: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(n, width, batch_first=True) for n in (series, width, width))
        self.head = nn.Linear(width, horizon * series)

    def forward(self, history: Tensor, future: Tensor) -> Batch:
        for layer in self.layers:
            history = layer(history)[0]
        return {"loss": nn.functional.mse_loss(self.head(history[:, -1]), future.flatten(1))}


def lstm(size: Size) -> Workload:
    """What the fused kernel saves is the largest part, and recompute cannot drop it."""
    width, rows, steps = {"tiny": (16, 16, 32), "cpu": (192, 96, 168), "gpu": (1024, 512, 336)}[size]
    series, horizon = 8, 24
    return Workload(
        Forecaster(series, width, horizon),
        lambda: {"history": torch.randn(rows, steps, series), "future": torch.randn(rows, horizon, series)},
    )


def pretrained(name: str, lora: bool, size: Size) -> Workload:
    """Fine-tunes on paragraphs of Python's reference manual, which are padded to one length."""
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    model.float().config.use_cache, tokenizer.pad_token = False, tokenizer.eos_token
    if lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=8, target_modules="all-linear"), model)
    rows, length = {"tiny": (2, 16), "cpu": (4, 128), "gpu": (32, 512)}[size]
    paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")]
    paragraphs = [text for text in paragraphs if len(text) > 200]

    def new_batch() -> Batch:
        texts = [paragraphs[at] for at in torch.randint(len(paragraphs), (rows,))]
        batch = tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}

    return Workload(model, new_batch, bf16=True)


@dataclass(frozen=True)
class Row:
    make: Callable[[Size], Workload]
    budgets: tuple[str, ...]  # shares of plain training's whole peak, or "min"; "-exact" adds `exact=True`
    by_hand: tuple[str, ...] = ("blocks", "expert")
    download: str | None = None  # the model's name on Hugging Face
    by_default: bool = True


def _pretrained(name: str, lora: bool, *budgets: str, by_default: bool = True) -> Row:
    return Row(partial(pretrained, name, lora), budgets, download=name, by_default=by_default)


ROWS = {
    "llama": Row(llama, ("0.5-exact", "0.33", "min")),
    "llama-clipped": Row(lambda size: replace(llama(size), clip=1.0), ("0.36",), ("expert",)),
    "bert": Row(bert, ("0.83", "0.59")),
    "vit": Row(vit, ("0.33",)),
    "lstm": Row(lstm, ("0.5", "min"), ("blocks",)),
    "distilgpt2": _pretrained("distilbert/distilgpt2", False, "0.85", "min"),
    "distilgpt2-lora": _pretrained("distilbert/distilgpt2", True, "0.7", "min"),
    "smollm2": _pretrained("HuggingFaceTB/SmolLM2-135M", False, "0.85", "min", by_default=False),
    "smollm2-lora": _pretrained("HuggingFaceTB/SmolLM2-135M", True, "0.7", "min", by_default=False),
}
