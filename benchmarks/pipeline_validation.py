"""A GPT-2's validation batch under PipelineStrategy on 2 ranks, beside one process.

    python benchmarks/pipeline_validation.py   # target: 1.4 times one process

Each rank has one thread. The contestants take turns batch by batch, with the same weights, so that the
machine's drift hits both alike. PipelineStrategy's turn is all that Lightning does from one batch's end to
the next. The single process is a bare loop. CPU times are shown too, since they hold on a busy machine.
"""

import copy
import logging
import statistics
import time
import warnings
from collections import defaultdict

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pipeline_speed import Decoder, next_token_loss, size_options

import perfkit

WARM_UP = 2
OURS, WHOLE, PARTS = "PipelineStrategy, 2 ranks", "1 process, whole batch", "1 process, same micro-batches"


class Validated(Decoder):
    def validation_step(self, tokens):
        loss = next_token_loss(self.net(input_ids=tokens).logits, tokens)
        self.log("loss", loss)
        return loss


class Turns(pl.Callback):
    """Rank 0 runs the single process's batches."""

    def __init__(self, net):
        self.net, self.began = copy.deepcopy(net).eval(), (0.0, 0.0)
        self.ms, self.cpu_ms, self.losses = defaultdict(list), defaultdict(list), {}

    def lap(self, name, turn, loss):
        dist.barrier()
        if turn >= WARM_UP:
            self.ms[name].append((time.perf_counter() - self.began[0]) * 1000)
            self.cpu_ms[name].append((time.process_time() - self.began[1]) * 1000)
        self.losses[name], self.began = loss, (time.perf_counter(), time.process_time())

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.lap(OURS, batch_idx, outputs.item())
        self.count = trainer.strategy.evaluation.microbatches
        for name, count in ((WHOLE, 1), (PARTS, self.count or 1))[:: (-1) ** batch_idx]:
            parts = batch.chunk(count) if trainer.is_global_zero else ()
            losses = [next_token_loss(self.net(input_ids=part).logits, part).item() for part in parts]
            self.lap(name, batch_idx, sum(losses) / count)

    def on_validation_end(self, trainer, model):
        cpu_ms = [None, None]
        dist.all_gather_object(cpu_ms, statistics.median(self.cpu_ms[OURS]))
        if not trainer.is_global_zero:
            return
        print(
            f"{self.count} micro-batches. Last losses: {self.losses[OURS]:.5f} and {self.losses[WHOLE]:.5f}"
        )
        for name, times in self.ms.items():
            each = cpu_ms if name == OURS else [statistics.median(self.cpu_ms[name])]
            print(
                f"{name:30} {statistics.median(times):6.0f} ms; CPU: {', '.join(f'{ms:.0f}' for ms in each)}"
            )
        limit = 2 * self.count / (self.count + 1)
        for name in (WHOLE, PARTS):
            speed = statistics.median(a / b for a, b in zip(self.ms[name], self.ms[OURS], strict=True))
            by_cpu = statistics.median(self.cpu_ms[name]) / max(cpu_ms) * limit / 2
            print(f"Speed over {name}: {speed:.2f} (target 1.4; by CPU time {by_cpu:.2f}; limit {limit:.2f})")


def main():
    parser = size_options(__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--microbatches", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    pl.seed_everything(0, verbose=False)
    model = Validated(options.width, options.vocabulary)
    tokens = torch.randint(options.vocabulary, ((WARM_UP + options.rounds) * options.batch, options.length))
    pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=perfkit.PipelineStrategy(microbatches=options.microbatches or "auto"),
        callbacks=[Turns(model.net)],
        logger=False,
        enable_progress_bar=False,
    ).validate(model, torch.utils.data.DataLoader(tokens, options.batch), verbose=False)


if __name__ == "__main__":
    main()
