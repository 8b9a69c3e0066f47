"""Does PlacementTuner find the best 2-rank split of a 12-block GPT-2, and does it predict the others?

    python benchmarks/tuner_pipeline.py [--plot docs/images/tuner_splits.svg]

One fit, with one thread a rank. The tuner gets up to 40 steps, from a lopsided split. Then every valid split
is timed in turn, in passes back and forth, by the wall clock from one batch's end to the next.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import pytorch_lightning as pl
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import perfkit
from perfkit.report.pictures import PALETTE, figure, to_svg

TUNED_STEPS = 40
WIDTH, POSITIONS, VOCABULARY, BATCH, MICROBATCHES = 128, 256, 2048, 16, 8


class Decoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {
            "n_layer": 12,
            "n_embd": WIDTH,
            "n_head": 4,
            "n_positions": POSITIONS,
            "vocab_size": VOCABULARY,
        }
        self.net = GPT2LMHeadModel(
            GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        ).train()

    def training_step(self, tokens):
        return self.net(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class TryAll(pl.Callback):
    def __init__(self, tuner, options):
        self.tuner, self.options, self.plot = tuner, options, options.plot
        self.adviser = self.settled_at = self.due = None
        self.measured, self.ended, self.since_move = defaultdict(list), 0.0, 0

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        pipeline, step = trainer.strategy.pipeline, batch_idx + 1
        if self.due is None:
            self.adviser = self.tuner._session._proposer or self.adviser
        elif self.since_move:
            self.measured[pipeline.stages.split[0]].append((time.perf_counter() - self.ended) * 1000)
        self.since_move += 1
        if self.due is None and (step == TUNED_STEPS or not self.tuner.is_planning):
            self.settled_at, self.since_move = step, float("inf")
            self.tuner._close()
            self.chosen, self.costs = self.tuner.plan.split[0], pipeline.costs(batch)
            self.due = [
                cut for turn in range(self.options.passes) for cut in self.costs.cuts[:: (-1) ** turn]
            ]
        if self.due is not None and self.since_move > self.options.steps:
            self.since_move, trainer.should_stop = 0, not self.due
            if self.due:
                pipeline.move_to([self.due.pop(0)])
        self.ended = time.perf_counter()

    def on_train_end(self, trainer, model):
        if not trainer.is_global_zero:
            return
        for row in self.tuner.state.rows:
            times = f"predicted {row.predicted_ms:6.1f} ms, measured {row.measured_ms:6.1f} ms"
            print(f"{row.batch + 1:3} {row.role:9} {row.placement:36} {times}")
        cuts, plan_of = self.costs.cuts, trainer.strategy.pipeline.plan_of
        measured = {cut: statistics.median(self.measured[cut]) for cut in cuts}
        predictions = {
            "before any trial": {cut: self.costs.predict([cut]).ms for cut in cuts},
            "corrected by the trials": {
                cut: self.adviser.predicted(plan_of([cut])).predicted_ms for cut in cuts
            },
        }
        print(f"\n{'cut before':24} measured, predicted {', '.join(predictions)} (ms)")
        for cut in cuts:
            print(f"{cut:24} {measured[cut]:7.1f}", *(f"{ms[cut]:7.1f}" for ms in predictions.values()))
        best = min(measured, key=measured.get)
        print(f"\nSettled after {self.settled_at} steps on {self.chosen}; the best of all is {best}.")
        print(f"Its step over the best's: {measured[self.chosen] / measured[best]:.3f} (target 1.05)")
        for name, ms in predictions.items():
            errors = [abs(ms[cut] / measured[cut] - 1) for cut in cuts]
            print(f"Error {name}: worst {max(errors):.1%}, mean {statistics.fmean(errors):.1%} (target 15%)")
        strays = [abs(ms / measured[cut] - 1) for cut in cuts for ms in self.measured[cut]]
        print(f"Noise of a step: worst {max(strays):.1%}, mean {statistics.fmean(strays):.1%}")
        if self.plot:
            self.plot.parent.mkdir(parents=True, exist_ok=True)
            self.plot.write_text(picture(measured, predictions, self.chosen))


def picture(measured, predictions, chosen):
    names, times = (
        [cut.removeprefix("net.").removeprefix("transformer.") for cut in measured],
        measured.values(),
    )
    with figure(8, 4.2) as drawn:
        axes = drawn.subplots()
        band = [[ms * share for ms in times] for share in (0.85, 1.15)]
        axes.fill_between(names, *band, color="0.92", label="within 15% of measured")
        axes.plot(names, list(times), "o-", color="black", label="measured")
        for (name, ms), colour, style in zip(predictions.items(), PALETTE, ("s:", "^--"), strict=False):
            axes.plot(names, list(ms.values()), style, color=colour, label=f"predicted, {name}")
        at = list(measured).index(chosen)
        axes.plot(at, measured[chosen], "o", ms=16, mfc="none", color=PALETTE[3], label="the tuner's choice")
        axes.set(xlabel="the module that begins the second stage", ylabel="step (ms)", ylim=(0, None))
        axes.set_title("Every 2-rank split of a 12-block GPT-2")
        axes.tick_params("x", labelrotation=45)
        axes.legend(loc="lower left", ncols=2)
        return to_svg(drawn)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--start", default="net.transformer.h.1", help="the lopsided split")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--passes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="timed on each split in each pass")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    pl.seed_everything(0, verbose=False)
    most_steps = TUNED_STEPS + 20 * options.passes * (options.steps + 1)
    tuner, tokens = perfkit.PlacementTuner(), torch.randint(VOCABULARY, (most_steps * BATCH, options.length))
    pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=perfkit.PipelineStrategy([options.start], microbatches=MICROBATCHES, start_method="fork"),
        callbacks=[tuner, TryAll(tuner, options)],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Decoder(), torch.utils.data.DataLoader(tokens, BATCH))


if __name__ == "__main__":
    main()
