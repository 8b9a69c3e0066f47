"""Each rank's peak under PipelineStrategy on 2 ranks, beside one process's, for a 12-block GPT-2 with AdamW.

    python benchmarks/pipeline_memory.py   # target: at most 0.65 of one process
    python benchmarks/pipeline_memory.py --width 768 --vocabulary 50257 --batch 8   # GPT-2 small

The peak is that of live tensor bytes over the second step, by when the optimizer has its state.
"""

import pytorch_lightning as pl
from pipeline_speed import MICROBATCHES, Decoder, fit, size_options

import perfkit
from perfkit.formats.sizes import MIB
from perfkit.measure.memory import MemoryMeter


class Peak(pl.Callback):
    def __init__(self, alone=None):
        self.alone = alone

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx:
            self.meter = MemoryMeter(model, trainer.optimizers, batch)
            self.meter.start()

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if not batch_idx:
            return
        self.mib = self.meter.stop().peak_bytes["cpu"] / MIB
        if self.alone is None:
            print(f"1 process: {self.mib:.0f} MiB", flush=True)
        else:
            where = f"rank {trainer.global_rank} of split={trainer.strategy.plan.split}"
            print(f"{where}: {self.mib:.0f} MiB, {self.mib / self.alone:.2f} of it (target 0.65)", flush=True)


def main():
    options = size_options(__doc__).parse_args()
    pl.seed_everything(0, verbose=False)
    alone = Peak()
    fit(Decoder(options.width, options.vocabulary), options, 2, callbacks=[alone])
    strategy = perfkit.PipelineStrategy(microbatches=MICROBATCHES, start_method="fork")
    model = Decoder(options.width, options.vocabulary)
    fit(model, options, 2, strategy=strategy, devices=2, callbacks=[Peak(alone.mib)])


if __name__ == "__main__":
    main()
