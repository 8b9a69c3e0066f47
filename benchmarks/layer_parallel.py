"""LayerParallelStrategy(plan="auto") beside Lightning's DDP, and its predicted step time.

    python benchmarks/layer_parallel.py [--models alexnet resnet18] [--batch-size 8] [--ranks 2]

Two trainers take turns step by step, so that a slow spell of the machine falls on both. Layers are measured
anew, into a cache of this run's own. It exits with 1 if a target is missed.
"""

import argparse
import json
import logging
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.multiprocessing
import torch.nn.functional as F
import torchvision

import perfkit

WARM_UP_STEPS = 2  # Weights are cut, and DDP rebuilds its buckets, in the second.
LEAST_SPEED_UP = {"alexnet": 1.3, "vgg": 1.3, "resnet": 1 / 1.05}
MOST_ERROR = 0.2


class Classifier(pl.LightningModule):
    """It trains only while it has its turn, and hands that to the other after each step."""

    def __init__(self, name, turn, others_turn):
        super().__init__()
        self.net, self.times_ms = torchvision.models.get_model(name), []
        self.turn, self.others_turn, self.started = turn, others_turn, 0.0

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.times_ms.append((time.perf_counter() - self.started) * 1000)
        self.others_turn.release()
        self.turn.acquire()
        self.trainer.strategy.barrier()
        self.started = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


def step_times_ms(model, strategy, options):
    batch = torch.randn(options.batch_size, 3, options.size, options.size)
    batches = [(batch, torch.randint(1000, (len(batch),)))] * (WARM_UP_STEPS + options.steps)
    model.turn.acquire()
    try:
        pl.Trainer(
            accelerator=options.accelerator,
            devices=options.ranks,
            strategy=strategy,
            max_epochs=1,
            barebones=True,
            use_distributed_sampler=False,
        ).fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    finally:
        model.others_turn.release(len(batches) + 1)
    return model.times_ms[WARM_UP_STEPS:]


def measure(name, options):
    strategy, turns = perfkit.LayerParallelStrategy(), (threading.Semaphore(1), threading.Semaphore(0))
    models = Classifier(name, *turns), Classifier(name, *reversed(turns))
    with ThreadPoolExecutor(2) as threads:
        ours, ddp = threads.map(step_times_ms, models, (strategy, "ddp"), (options, options))
    return {
        "plan": str(strategy.plan),
        "predicted_ms": strategy.plan.predicted_ms,
        "ours_ms": statistics.median(ours),
        "ddp_ms": statistics.median(ddp),
        "ratios": [theirs / own for own, theirs in zip(ours, ddp, strict=True)],
    }


def rank_main(rank, options, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), PERFKIT_CACHE=folder)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    torch.manual_seed(rank)
    with torch.autograd.profiler.profile(use_kineto=True):  # Its first use must be in the main thread.
        pass
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module=".*lightning.*")
    results = {name: measure(name, options) for name in options.models}
    if rank == 0:
        Path(folder, "results.json").write_text(json.dumps(results))


def report(results):
    print("| Model | DDP, ms | Layer parallel, ms | Speed-up (range) | Predicted, ms | Error | Targets |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for name, result in results.items():
        speed_up = statistics.median(result["ratios"])
        error = result["predicted_ms"] / result["ours_ms"] - 1
        least = next((least for family, least in LEAST_SPEED_UP.items() if name.startswith(family)), 0)
        met = speed_up >= least and abs(error) <= MOST_ERROR
        all_met &= met
        spread = f"{min(result['ratios']):.2f}–{max(result['ratios']):.2f}"
        print(
            f"| {name} | {result['ddp_ms']:.0f} | {result['ours_ms']:.0f} | {speed_up:.2f} ({spread}) "
            f"| {result['predicted_ms']:.0f} | {error:+.0%} | {'met' if met else 'MISSED'} |"
        )
    for result in results.values():
        print(f"\n{result['plan']}")
    return all_met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["alexnet", "resnet18"], help="torchvision names")
    parser.add_argument("--batch-size", type=int, default=8, help="of each rank")
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--steps", type=int, default=12, help="timed, of each strategy")
    options = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="benchmark")
    os.environ.update(GROUP_RANK="0", WORLD_SIZE=str(options.ranks), LOCAL_WORLD_SIZE=str(options.ranks))
    with tempfile.TemporaryDirectory() as folder:
        start_method = "fork" if options.accelerator == "cpu" else "spawn"
        torch.multiprocessing.start_processes(
            rank_main, (options, folder), options.ranks, start_method=start_method
        )
        return 0 if report(json.loads(Path(folder, "results.json").read_text())) else 1


if __name__ == "__main__":
    sys.exit(main())
