"""A step under PipelineStrategy on 2 ranks, beside one process and a hand-written pipeline.

    python benchmarks/pipeline_speed.py              # padded text: 1.5 times one process, and 5% from by hand
    python benchmarks/pipeline_speed.py contrastive  # 1.35 times
    python benchmarks/pipeline_speed.py llama        # tied, clipped and logged, in 4 micro-batches: 1.4 times

Each rank has one thread. The contestants take turns step by step, from the same weights and on the same
batches, so that the machine's drift hits all alike. PipelineStrategy's turn is all that Lightning does from
one batch's end to the next. The others are bare loops. The hand-written one cuts where "auto" did.
"""

import argparse
import copy
import logging
import statistics
import time
import warnings
from collections import defaultdict

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import perfkit

MICROBATCHES, WARM_UP = 8, 1
OURS, BY_HAND = "PipelineStrategy, 2 ranks", "hand-written pipeline, 2 ranks"
WHOLE, PAD = "1 process, whole batch", 0


def targets_of(tokens):
    return nn.functional.pad(tokens.where(tokens != PAD, -100)[:, 1:], (0, 1), value=-100)


def next_token_loss(logits, tokens, reduction="mean"):
    return nn.functional.cross_entropy(
        logits.flatten(0, 1), targets_of(tokens).flatten(), reduction=reduction
    )


def optimizer_for(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-4)


class Decoder(pl.LightningModule):
    """GPT-2 on padded text, with the mean loss over its tokens."""

    microbatches, target, clip = MICROBATCHES, 1.5, None

    def __init__(self, width, vocabulary):
        super().__init__()
        sizes = {"n_layer": 12, "n_embd": width, "n_head": max(1, width // 64), "vocab_size": vocabulary}
        off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        self.net = GPT2LMHeadModel(GPT2Config(**sizes, **off, use_cache=False)).train()

    def loss(self, tokens):
        return next_token_loss(self.net(input_ids=tokens, attention_mask=tokens != PAD).logits, tokens)

    def training_step(self, tokens):
        return self.loss(tokens)

    def configure_optimizers(self):
        return optimizer_for(self)


class Contrastive(Decoder):
    """Each text's first half must find its second half among all the batch's."""

    target = 1.35

    def __init__(self, width, vocabulary):
        super().__init__(width, vocabulary)
        self.net, self.scale = self.net.transformer, nn.Parameter(torch.tensor(2.0))

    def loss(self, tokens):
        hidden = self.net(input_ids=tokens, attention_mask=tokens != PAD).last_hidden_state
        first, second = (nn.functional.normalize(half.mean(1)) for half in hidden.chunk(2, 1))
        return nn.functional.cross_entropy(self.scale.exp() * first @ second.T, torch.arange(len(tokens)))


class Llama(Decoder):
    microbatches, target, clip = 4, 1.4, 1.0

    def __init__(self, width, vocabulary):
        super().__init__(width, vocabulary)
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": vocabulary}
        layers = {"num_hidden_layers": 10, "num_attention_heads": max(1, width // 64)}
        self.net = LlamaForCausalLM(LlamaConfig(**sizes, **layers, tie_word_embeddings=True)).train()

    def loss(self, tokens):
        labels = tokens.where(tokens != PAD, -100)
        return self.net(input_ids=tokens, attention_mask=tokens != PAD, labels=labels).loss

    def training_step(self, tokens):
        loss = self.loss(tokens)
        self.log_dict({"loss": loss, "perplexity": loss.exp()})
        return loss


JOBS = {"padded": Decoder, "contrastive": Contrastive, "llama": Llama}


def through(blocks, hidden, is_text):
    length = is_text.shape[1]
    mask = is_text[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()
    for block in blocks:
        hidden = block(hidden, attention_mask=mask)
    return hidden


class FirstStage(nn.Module):
    def __init__(self, net, cut):
        super().__init__()
        self.tied, self.positions = net.transformer.wte, net.transformer.wpe
        self.blocks = net.transformer.h[:cut]

    def forward(self, tokens, is_text):
        return through(
            self.blocks, self.tied(tokens) + self.positions(torch.arange(tokens.shape[1])), is_text
        )


class LastStage(nn.Module):
    def __init__(self, net, cut):
        super().__init__()
        self.blocks, self.norm, self.tied = net.transformer.h[cut:], net.transformer.ln_f, net.lm_head

    def forward(self, hidden, is_text):
        return self.tied(self.norm(through(self.blocks, hidden, is_text)))


def hand_written(net, cut, rank):
    module = (FirstStage, LastStage)[rank](net, cut)
    stage, optimizer = PipelineStage(module, rank, 2, torch.device("cpu")), optimizer_for(module)
    counts = []

    def share_of_the_mean(logits, tokens):
        return next_token_loss(logits, tokens, "sum") / counts[-1]

    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=share_of_the_mean, scale_grads=False)

    def step(tokens):
        losses = []
        counts.append((targets_of(tokens) >= 0).sum())
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(tokens, is_text=tokens != PAD)
        else:
            schedule.step(is_text=tokens != PAD, target=tokens, losses=losses, return_outputs=False)
        dist.all_reduce(module.tied.weight.grad)
        optimizer.step()
        return sum(loss.item() for loss in losses)

    return step


def in_one_process(model):
    optimizer = optimizer_for(model)

    def step(tokens):
        loss = model.loss(tokens)
        optimizer.zero_grad()
        loss.backward()
        if model.clip:  # The pipeline's own norm would wait for the other rank.
            gradients = [weight.grad for weight in model.parameters()]
            norm = torch.linalg.vector_norm(torch.stack([gradient.norm() for gradient in gradients]))
            nn.utils.clip_grads_with_norm_(model.parameters(), model.clip, norm)
        optimizer.step()
        return loss.item()

    return step


class Turns(pl.Callback):
    """The last rank, which knows every loss, keeps the time and runs the single process's steps."""

    def __init__(self, model):
        self.model, self.steps, self.began = copy.deepcopy(model), None, 0.0
        self.ms, self.losses = defaultdict(dict), {}

    def lap(self, name, turn, loss):
        dist.barrier()
        if turn >= WARM_UP:
            self.ms[name][turn] = (time.perf_counter() - self.began) * 1000
        self.losses[name], self.began = loss, time.perf_counter()

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.lap(OURS, batch_idx, outputs["loss"].item())
        if self.steps is None:
            rank, self.steps = trainer.global_rank, {}
            if type(model) is Decoder:
                cut = int(trainer.strategy.plan.split[0].rpartition(".")[2])
                self.steps[BY_HAND] = hand_written(copy.deepcopy(self.model.net), cut, rank)
            self.steps[WHOLE] = in_one_process(self.model) if rank else len
        # Rank 0 idles in the single process's turn, so each pipeline comes after that equally often.
        for name in list(self.steps)[:: (-1) ** batch_idx]:
            self.lap(name, batch_idx, self.steps[name](batch))

    def on_train_end(self, trainer, model):
        if trainer.is_global_zero:
            return
        print(f"split={trainer.strategy.plan.split}, predicted {trainer.strategy.plan.predicted_ms:.0f} ms")
        for name, times in self.ms.items():
            each = " ".join(f"{ms:.0f}" for ms in times.values())
            print(f"{name:32} {statistics.median(times.values()):6.0f} ms, the median of {each}")

        def ratio(over, under):
            return statistics.median(ms / self.ms[under][turn] for turn, ms in self.ms[over].items())

        print("Last losses:", ", ".join(f"{loss:.5f}" for loss in self.losses.values()))
        limit = 2 * model.microbatches / (model.microbatches + 1)
        print(f"Speed over one process: {ratio(WHOLE, OURS):.2f} (target {model.target}; limit {limit:.2f})")
        if BY_HAND in self.ms:
            print(f"The hand-written loop's: {ratio(WHOLE, BY_HAND):.2f}")
            print(f"Time over the hand-written loop's: {ratio(OURS, BY_HAND):.3f} (target 1.05 or less)")


def size_options(description):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    for name, default in {"width": 256, "vocabulary": 4096, "batch": 16, "length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser


def fit(model, options, steps, **arguments):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    warnings.filterwarnings("ignore", "Under PipelineStrategy")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    tokens = torch.randint(PAD + 1, options.vocabulary, (steps * options.batch, options.length))
    lengths = torch.randint(options.length // 4, options.length + 1, (len(tokens), 1))
    tokens[torch.arange(options.length) >= lengths] = PAD
    pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    ).fit(model, torch.utils.data.DataLoader(tokens, options.batch))


def main():
    parser = size_options(__doc__)
    parser.add_argument("job", nargs="?", choices=JOBS, default="padded")
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument(
        "--nodes", type=int, choices=(1, 2), default=1, help="2 needs NODE_RANK and MASTER_ADDR"
    )
    options = parser.parse_args()
    pl.seed_everything(0, verbose=False)
    model = JOBS[options.job](options.width, options.vocabulary)
    fit(
        model,
        options,
        WARM_UP + options.rounds,
        strategy=perfkit.PipelineStrategy(microbatches=model.microbatches),
        gradient_clip_val=model.clip,
        devices=2 // options.nodes,
        num_nodes=options.nodes,
        callbacks=[Turns(model)],
    )


if __name__ == "__main__":
    main()
