"""The jobs of gpu.py. Each returns its figures by name."""

import argparse
import contextlib
import io
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import layer_bench
import pytorch_lightning as pl
import torch
from memory_budget_methods import Comparison, can_run, cells
from memory_budget_workloads import ROWS

import perfkit
from perfkit.cli.self_check import models
from perfkit.core.devices import synchronize
from perfkit.formats.sizes import MIB

WARM_UP = 5  # steps: planning is over by then


@dataclass(frozen=True)
class Setup:
    gpus: int
    tiny: bool

    @property
    def kind(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def rounds(self) -> int:
        return 2 if self.tiny else 12


@dataclass(frozen=True)
class Job:
    function: Callable[[Setup], dict[str, str]]
    packages: tuple[str, ...] = ()
    ranks: int = 1
    feature: str | None = None
    download: str | None = None  # a model that must be in Hugging Face's cache
    when_tiny: bool = True  # False where it only repeats another job's code, or compiles


# Recompute, in bf16-mixed.


def recompute(name: str, batch_size: int, share: float, peers: list[str], setup: Setup) -> dict[str, str]:
    from checkpoint_methods import METHODS, compare
    from checkpoint_workloads import gpt2, narrow_resnet, workload

    if name == "host-bound" or (setup.tiny and name.startswith("gpt2")):
        work = gpt2(2, width=16, length=16, vocabulary=64, layers=3 if setup.tiny else 12)
    elif name.startswith("gpt2"):  # GPT-2 small. Its whole vocabulary's logits would rule out a low budget.
        work = gpt2(
            batch_size, width=768, length=1024, vocabulary=50257 if name == "gpt2" else 2048, heads=12
        )
    elif setup.tiny or name == "host-bound-cnn":
        work = (
            narrow_resnet(2, width=2, pixels=8, blocks=4)
            if setup.tiny
            else workload("resnet18", 2, pixels=32)
        )
    else:
        work = workload(name, batch_size)
    if not setup.tiny and "torch_remat" in METHODS and find_spec("torch_remat") and "compile" not in peers:
        peers = [*peers, "torch_remat"]
    work = work.on(setup.kind, torch.bfloat16 if setup.gpus else None)
    results, methods = compare(work, share, ["perfkit", *peers], setup.rounds)
    plain = results.pop("plain")
    figures = {"plain": f"{plain.activation_bytes / MIB:.0f} MiB in {plain.step_ms:.1f} ms"}
    figures |= {method: f"{result.memory:.3f} at {result.time:.3f}×" for method, result in results.items()}
    figures["planning"] = f"{methods['perfkit'].controller.replanner.solve_seconds:.1f} s"
    return figures | {"bit-identical": str(is_exact(methods["perfkit"], methods["plain"]))}


def is_exact(ours, plain) -> bool:
    """Apart from the timing, since deterministic kernels are slower than those that people train with."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    ours.model.load_state_dict(plain.model.state_dict())
    for method in (ours, plain):
        method.step(0), method.step(1)
    pairs = zip(ours.model.state_dict().values(), plain.model.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


# The whole peak, in bf16-mixed.


def whole_peak(name: str, methods: tuple[str, ...], setup: Setup) -> dict[str, str]:
    torch.set_num_threads(1 if setup.tiny else os.cpu_count())  # for making and comparing the weights
    torch.manual_seed(0)
    work = replace(ROWS[name].make("tiny" if setup.tiny else "gpu"), bf16=bool(setup.gpus))
    comparison = Comparison(work, setup.rounds // 2, setup.kind)
    figures = {"plain": f"{comparison.peak_bytes / MIB:.0f} MiB in {1000 * comparison.step_s:.1f} ms"}
    for method in dict.fromkeys((methods[0], methods[-1])) if setup.tiny else methods:
        if can_run(method, work):
            figures[method] = "; ".join(filter(None, cells(comparison.measure(method))))
    return figures


# Whole fits.


class StepTimes(pl.Callback):
    """Times the last steps as one stretch, so that the host may run ahead as it does in training."""

    def __init__(self, timed: int) -> None:
        self.timed, self.ms, self.peak_mib = timed, 0.0, 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        left = trainer.num_training_batches - 1 - batch_idx
        if left not in (self.timed, 0):
            return
        gpus = {p.device for p in module.parameters() if p.is_cuda}
        synchronize(gpus)
        if left:
            for gpu in gpus:
                torch.cuda.reset_peak_memory_stats(gpu)
            self.began = time.perf_counter()
        else:
            self.ms = (time.perf_counter() - self.began) * 1000 / self.timed
            self.peak_mib = max(map(torch.cuda.max_memory_allocated, gpus), default=0) / MIB


def transformer(setup: Setup, layers: int = 12, batch_size: int = 32) -> Callable[[], models.Task]:
    """GPT-2 small's sizes, on 512 tokens."""
    vocabulary, width, layers, shape = (
        (64, 16, 4, (8, 8)) if setup.tiny else (50257, 768, layers, (batch_size, 512))
    )

    def batch(_: int) -> models.Batch:
        return torch.randint(vocabulary, shape), torch.randint(vocabulary, shape)

    return lambda: models.Task(models.Transformer(vocabulary, width, layers, 0.0), batch)


def timed_fit(make, setup: Setup, *callbacks, warm_up: int = WARM_UP, **options) -> StepTimes:
    times = StepTimes(setup.rounds)
    options = {"accelerator": setup.kind, "precision": "bf16-mixed" if setup.gpus else 32} | options
    models.fit(make, warm_up + setup.rounds, callbacks=[*callbacks, times], deterministic=None, **options)
    return times


def memory(times: StepTimes) -> str:
    return f", peak {times.peak_mib:.0f} MiB" if times.peak_mib else ""


def profiler(setup: Setup) -> dict[str, str]:
    figures, tiny = {}, replace(setup, tiny=True)
    for name, make in {"host-bound step": transformer(tiny), "GPT-2's size": transformer(setup)}.items():
        ms: dict[str, list[float]] = {"plain": [], "StepProfiler": [], "SimpleProfiler": []}
        for _ in range(1 if setup.tiny else 3):
            ms["plain"].append(timed_fit(make, setup, warm_up=20).ms)
            ms["StepProfiler"].append(timed_fit(make, setup, perfkit.StepProfiler(), warm_up=20).ms)
            ms["SimpleProfiler"].append(timed_fit(make, setup, warm_up=20, profiler="simple").ms)
        figures[name] = ", ".join(f"{side} {statistics.median(times):.2f} ms" for side, times in ms.items())
    return figures


def placement(setup: Setup) -> dict[str, str]:
    """On two GPUs, or else with the last block on the host."""
    first = "cuda:0" if setup.gpus else "cpu"
    second = "cuda:1" if setup.gpus > 1 else "cpu"
    torch.set_num_threads(1 if setup.tiny else os.cpu_count())
    make, devices = transformer(setup, 4, 32 if setup.gpus > 1 else 2), list(dict.fromkeys([first, second]))
    fit, mapping = partial(timed_fit, make, setup, precision=32), {"": first, "net.blocks.3": second}
    searched = perfkit.PlacementStrategy("auto", devices=devices)
    measured = fit(strategy=searched).ms
    tuner, start = (
        perfkit.PlacementTuner(2, steps_per_trial=2),
        perfkit.PlacementStrategy(mapping, devices=devices),
    )
    return {
        "one device": f"{fit().ms:.1f} ms",
        "auto": f"{measured:.1f} ms, predicted {searched.plan.predicted_ms:.1f} ms",
        f"last block on {second}": f"{fit(strategy=perfkit.PlacementStrategy(mapping)).ms:.1f} ms",
        "tuned from there": f"{fit(tuner, strategy=start, warm_up=20).ms:.1f} ms",
    }


def pipeline(setup: Setup) -> dict[str, str]:
    fit = partial(timed_fit, transformer(setup), setup, devices=2)
    # Two ranks that each train on the whole batch, which is one device's time and memory, and a sync.
    ddp = fit(strategy="ddp")
    figures = {"DDP, the batch on each rank": f"{ddp.ms:.1f} ms{memory(ddp)}"}
    for schedule in ("1f1b", "interleaved", "zero-bubble", "tuned")[:: 3 if setup.tiny else 1]:
        is_tuned = schedule == "tuned"
        count = 2 if setup.tiny else 8
        strategy = perfkit.PipelineStrategy(microbatches=count, schedule="1f1b" if is_tuned else schedule)
        tuners = [perfkit.PlacementTuner(2, steps_per_trial=2)] * is_tuned
        times = fit(*tuners, strategy=strategy, warm_up=20 if is_tuned else WARM_UP)
        figures[schedule] = (
            f"{times.ms:.1f} ms ({ddp.ms / times.ms:.2f}× the speed), "
            f"predicted {strategy.plan.predicted_ms:.1f} ms{memory(times)}"
        )
    return figures


def layer_parallel(setup: Setup) -> dict[str, str]:
    import torchvision

    def classifier(name: str) -> models.Task:
        images = 32, 3, 224, 224
        net = torchvision.models.get_model(name)
        return models.Task(net, lambda _: (0.1 * torch.randn(images), torch.randint(1000, images[:1])))

    os.environ["PERFKIT_CACHE"] = os.path.abspath("cache")
    real = {name: partial(classifier, name) for name in ("alexnet", "resnet18")}
    figures = {}
    for name, make in ({"convnet": models.convnet} if setup.tiny else real).items():
        strategy, fit = (
            perfkit.LayerParallelStrategy(),
            partial(timed_fit, make, setup, devices=2, precision=32),
        )
        ddp, ours = fit(strategy="ddp").ms, fit(strategy=strategy).ms
        figures[name] = f"{ours:.1f} ms, predicted {strategy.plan.predicted_ms:.1f} ms; DDP {ddp:.1f} ms"
    return figures


def layer_benchmarks(setup: Setup) -> dict[str, str]:
    layers = list(layer_bench.LAYERS)[: 1 if setup.tiny else None]
    sizes = {"batch_size": 2, "turns": 2} if setup.tiny else {"batch_size": 256, "turns": 5}
    with contextlib.redirect_stdout(io.StringIO()) as table:
        layer_bench.agreement(argparse.Namespace(layers=layers, device=setup.kind, threads=1, **sizes))
    return {"against torch.utils.benchmark": table.getvalue().splitlines()[-1]}


def _recompute(*row, peers=("per-block", "selective"), **options) -> Job:
    return Job(
        partial(recompute, *row, list(peers)),
        ("torchvision", *["transformers"] * (row[0] in ("gpt2", "gpt2-blocks", "host-bound"))),
        **options,
    )


def _whole_peak(name: str, *methods: str, when_tiny: bool = False) -> Job:
    row = ROWS[name]
    usual = (*row.budgets, "plain again", *row.by_hand, "linear_cross_entropy")
    packages = (*["transformers"] * (name != "lstm"), *["peft"] * name.endswith("lora"))
    return Job(
        partial(whole_peak, name, methods or usual), packages, download=row.download, when_tiny=when_tiny
    )


JOBS = {
    "peak-llama": _whole_peak("llama", when_tiny=True),
    "resnet50": _recompute("resnet50", 128, 0.37),
    "gpt2": _recompute("gpt2", 8, 0.6),
    "host-bound": _recompute("host-bound", 2, 0.5, when_tiny=False),
    "peak-bert": _whole_peak("bert"),
    "peak-vit": _whole_peak("vit"),
    "peak-lstm": _whole_peak("lstm"),
    "peak-llama-clipped": _whole_peak("llama-clipped", "0.36", "expert"),
    "peak-distilgpt2": _whole_peak("distilgpt2"),
    "peak-distilgpt2-lora": _whole_peak("distilgpt2-lora"),
    "host-bound-cnn": _recompute("host-bound-cnn", 2, 0.5, when_tiny=False),
    "gpt2-0.37": _recompute("gpt2-blocks", 8, 0.37, when_tiny=False),
    "gpt2-0.12": _recompute("gpt2-blocks", 8, 0.12, when_tiny=False),
    "resnet152": _recompute("resnet152", 64, 0.19, when_tiny=False),
    "densenet121": _recompute("densenet121", 64, 0.22, when_tiny=False),
    "inception_v3": _recompute("inception_v3", 64, 0.29, when_tiny=False),
    "peak-llama-compile": _whole_peak("llama", "compile"),
    "profiler": Job(profiler),
    "pipeline": Job(pipeline, ranks=2, feature="PipelineStrategy"),
    "layer-parallel": Job(layer_parallel, ("torchvision",), ranks=2, feature="LayerParallelStrategy"),
    "placement": Job(placement),
    "layer-benchmarks": Job(layer_benchmarks),
    "gpt2-compile": _recompute("gpt2", 8, 0.6, peers=["compile"], when_tiny=False),
}


def run(name: str, setup: Setup) -> dict[str, str]:
    return JOBS[name].function(setup)
