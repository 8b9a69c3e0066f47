"""A GPT-2's step under PipelineStrategy on 2 ranks, beside one process and a hand-written pipeline.

    python benchmarks/pipeline_speed.py   # targets: 1.5 times one process; within 5% of the hand-written loop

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
from transformers import GPT2Config, GPT2LMHeadModel

import perfkit

MICROBATCHES, WARM_UP = 8, 1
OURS, BY_HAND = "PipelineStrategy, 2 ranks", "hand-written pipeline, 2 ranks"
WHOLE, ACCUMULATED = "1 process, whole batch", f"1 process, {MICROBATCHES} micro-batches"


def next_token_loss(logits, tokens):
    targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def optimizer_for(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-4)


class Decoder(pl.LightningModule):
    def __init__(self, width, vocabulary):
        super().__init__()
        sizes = {"n_layer": 12, "n_embd": width, "n_head": max(1, width // 64), "vocab_size": vocabulary}
        off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        self.net = GPT2LMHeadModel(GPT2Config(**sizes, **off, use_cache=False)).train()

    def training_step(self, tokens):
        return next_token_loss(self.net(input_ids=tokens).logits, tokens)

    def configure_optimizers(self):
        return optimizer_for(self)


class FirstStage(nn.Module):
    def __init__(self, net, cut):
        super().__init__()
        self.tied, self.positions = net.transformer.wte, net.transformer.wpe
        self.blocks = nn.Sequential(*net.transformer.h[:cut])

    def forward(self, tokens):
        return self.blocks(self.tied(tokens) + self.positions(torch.arange(tokens.shape[1])))


class LastStage(nn.Module):
    def __init__(self, net, cut):
        super().__init__()
        self.blocks, self.tied = nn.Sequential(*net.transformer.h[cut:], net.transformer.ln_f), net.lm_head

    def forward(self, hidden):
        return self.tied(self.blocks(hidden))


def hand_written(net, cut, rank):
    module = (FirstStage, LastStage)[rank](net, cut)
    stage, optimizer = PipelineStage(module, rank, 2, torch.device("cpu")), optimizer_for(module)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=next_token_loss)

    def step(tokens):
        losses = []
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=tokens, losses=losses, return_outputs=False)
        dist.all_reduce(module.tied.weight.grad)
        optimizer.step()
        return sum(loss.item() for loss in losses) / MICROBATCHES

    return step


def in_one_process(net, parts):
    optimizer = optimizer_for(net)

    def step(tokens):
        total = 0.0
        optimizer.zero_grad()
        for part in tokens.chunk(parts):
            loss = next_token_loss(net(input_ids=part).logits, part) / parts
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    return step


class Turns(pl.Callback):
    """The last rank, which knows every loss, keeps the time and runs the single process's steps."""

    def __init__(self, net):
        self.net, self.steps, self.began = copy.deepcopy(net), None, 0.0
        self.ms, self.losses = defaultdict(dict), {}

    def lap(self, name, turn, loss):
        dist.barrier()
        if turn >= WARM_UP:
            self.ms[name][turn] = (time.perf_counter() - self.began) * 1000
        self.losses[name], self.began = loss, time.perf_counter()

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.lap(OURS, batch_idx, outputs["loss"].item())
        if self.steps is None:
            cut, rank = int(trainer.strategy.plan.split[0].rpartition(".")[2]), trainer.global_rank
            self.steps = {BY_HAND: hand_written(copy.deepcopy(self.net), cut, rank)}
            for name, parts in ((WHOLE, 1), (ACCUMULATED, MICROBATCHES)):
                self.steps[name] = in_one_process(copy.deepcopy(self.net), parts) if rank else len
        # Rank 0 idles in a single process's turn, so each pipeline comes after that equally often.
        names = [BY_HAND, (WHOLE, ACCUMULATED)[batch_idx // 2 % 2]][:: (-1) ** batch_idx]
        for name in self.steps if batch_idx < WARM_UP else names:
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

        print(f"The pipelines' last losses: {self.losses[OURS]:.5f} and {self.losses[BY_HAND]:.5f}")
        for name in (WHOLE, ACCUMULATED):
            ours, by_hand = ratio(name, OURS), ratio(name, BY_HAND)
            print(f"Speed over {name}: {ours:.2f} (target 1.5; hand-written {by_hand:.2f}; limit 1.78)")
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
    tokens = torch.randint(options.vocabulary, (steps * options.batch, options.length))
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
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument(
        "--nodes", type=int, choices=(1, 2), default=1, help="2 needs NODE_RANK and MASTER_ADDR"
    )
    options = parser.parse_args()
    pl.seed_everything(0, verbose=False)
    model = Decoder(options.width, options.vocabulary)
    fit(
        model,
        options,
        WARM_UP + options.rounds,
        strategy=perfkit.PipelineStrategy(microbatches=MICROBATCHES),
        devices=2 // options.nodes,
        num_nodes=options.nodes,
        callbacks=[Turns(model.net)],
    )


if __name__ == "__main__":
    main()
