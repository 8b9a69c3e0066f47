"""The fits that every_interface.py times, and their two models."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

import perfkit

STEADY_STEPS = {"small": 40, "large": 5}
# Each stage's width and blocks, and the images' pixels.
_SIZES = {"small": ([(16, 2), (32, 2)], 32), "large": ([(40, 3), (80, 3), (160, 15), (320, 3)], 64)}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * self.mlp(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXt(pl.LightningModule):
    """A kind of model that no other benchmark uses. The large one also logs each class's mean logit."""

    def __init__(self, stages: list[tuple[int, int]], classes: int) -> None:
        super().__init__()
        layers, before = [], 3
        for width, blocks in stages:
            stride = 2 if layers else 4
            layers += [nn.Conv2d(before, width, stride, stride), *(Block(width) for _ in range(blocks))]
            before = width
        self.body, self.head = nn.Sequential(*layers), nn.Linear(before, classes)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        logits = self.head(self.body(batch[0]).mean((2, 3)))
        self.log("train_loss", loss := nn.functional.cross_entropy(logits, batch[1]))
        if self.head.out_features > 10 and self.logger:
            self.log_dict({f"logit/{at}": mean for at, mean in enumerate(logits.detach().mean(0))})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def model_and_batch(size: str) -> tuple[ConvNeXt, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    stages, pixels = _SIZES[size]
    batch = torch.randn(8, 3, pixels, pixels), torch.randint(10, (8,))
    return ConvNeXt(stages, 10 if size == "small" else 50), batch


def small() -> tuple[ConvNeXt, tuple[Tensor, Tensor]]:
    return model_and_batch("small")


def large() -> tuple[ConvNeXt, tuple[Tensor, Tensor]]:
    return model_and_batch("large")


@dataclass(frozen=True)
class Fit:
    options: Callable[[], dict]  # the Trainer's
    peer: str | None = "Lightning"
    ranks: int = 1
    first_steps: int = 5  # after which the step is steady
    needs_mlflow: bool = False


def _callback(name: str, *arguments: object) -> Fit:
    return Fit(lambda: {"callbacks": [getattr(perfkit, name)(*arguments)]})


def _together() -> dict:
    callbacks = [perfkit.StepProfiler(), perfkit.ActivationCheckpointing(0.5)]
    return {"logger": perfkit.mlflow_logger("fits"), "callbacks": callbacks}


FITS = {
    "Lightning": Fit(dict, None),
    "StepProfiler": _callback("StepProfiler"),
    "ActivationCheckpointing": _callback("ActivationCheckpointing", 0.5),
    "MemoryBudget": _callback("MemoryBudget"),
    "MemoryBudget-min": _callback("MemoryBudget", "min"),
    "PlacementStrategy": Fit(lambda: {"strategy": perfkit.PlacementStrategy()}),
    "MLFlowLogger": Fit(lambda: {"logger": pl.loggers.MLFlowLogger("fits")}, None, needs_mlflow=True),
    "mlflow_logger": Fit(
        lambda: {"logger": perfkit.mlflow_logger("fits")}, "MLFlowLogger", needs_mlflow=True
    ),
    "logger+profiler+recompute": Fit(_together, "MLFlowLogger", needs_mlflow=True),
    "DDP": Fit(lambda: {"strategy": "ddp"}, None, 2),
    "LayerParallelStrategy": Fit(lambda: {"strategy": perfkit.LayerParallelStrategy()}, "DDP", 2),
    "PipelineStrategy": Fit(lambda: {"strategy": perfkit.PipelineStrategy()}, "DDP", 2),
    "PlacementTuner": Fit(
        lambda: {"strategy": perfkit.PipelineStrategy(), "callbacks": [perfkit.PlacementTuner(3)]},
        "DDP",
        2,
        18,
    ),
}


def cpu_seconds() -> float:
    """Returns the CPU time of this process and of all that it has started."""
    process = psutil.Process()
    running = sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))
    return time.process_time() + sum(process.cpu_times()[2:4]) + running


class Stopwatch(pl.Callback):
    """Reads the clock as each step begins, and on both sides of saving a checkpoint."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.steps = clock, []

    def on_train_batch_start(self, *_: object) -> None:
        self.steps.append(self.clock())

    def on_train_epoch_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self.steps.append(self.clock())
        trainer.save_checkpoint("last.ckpt")
        self.saved = self.clock()


def time_fit(name: str, size: str, cpu_time: bool) -> dict[str, float]:
    """Returns each phase's seconds. The process has imported Lightning, and none of perfkit's features."""
    fit, (module, batch) = FITS[name], model_and_batch(size)
    batches = [batch] * (fit.first_steps + STEADY_STEPS[size])
    watch = Stopwatch(cpu_seconds if cpu_time else time.perf_counter)
    start = watch.clock()
    options = {"logger": False, "callbacks": []} | fit.options()
    options["callbacks"].insert(0, watch)
    pl.Trainer(
        accelerator="cpu",
        devices=fit.ranks,
        max_epochs=1,
        log_every_n_steps=1,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    ).fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    end, steps = watch.clock(), watch.steps
    steady = statistics.median(steps[at + 1] - steps[at] for at in range(fit.first_steps, len(batches)))
    return {
        "set-up": steps[0] - start,
        "first steps": steps[-1] - steps[0] - len(batches) * steady,
        "steady step": steady,
        "saving": watch.saved - steps[-1],
        "end": end - watch.saved,
    }
