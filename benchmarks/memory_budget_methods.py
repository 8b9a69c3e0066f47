"""Trains a workload in Lightning, plainly, under `MemoryBudget` or as rewritten by hand, and measures it."""

import copy
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytorch_lightning as pl
import torch
import torch._functorch.config
from memory_budget_workloads import IGNORED, Batch, Workload
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import perfkit
from perfkit.core.devices import synchronize
from perfkit.measure.memory import MemoryMeter
from perfkit.trainer.model_argument import without_lightnings_advice

# A plan is final after this many steps. Then one step has its memory measured, and the rest are timed.
WARM_UP = 3
CHUNKS = 12
COMPILER_BUDGET = 0.3
adamw = partial(torch.optim.AdamW, lr=1e-4)


class Plain(pl.LightningModule):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work = replace(work, model=copy.deepcopy(work.model).train())
        self.model, self.own_optimizers = self.work.model, []

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.model(**batch)["loss"]

    def trainable(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.trainable())


class Blocks(Plain):
    """A checkpoint on every block."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        for block in self.work.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


class Expert(Blocks):
    """That, a loss in chunks for a language model, and AdamW inside backward unless gradients are clipped."""

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not self.work.is_language_model:
            return super().training_step(batch, batch_idx)
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        next_tokens = nn.functional.pad(batch["labels"], (-1, 1), value=IGNORED).flatten()
        return self.loss(self.model.base_model(**inputs).last_hidden_state.flatten(0, 1), next_tokens)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def summed(rows: Tensor, labels: Tensor) -> Tensor:
            return nn.functional.cross_entropy(self.model.lm_head(rows).float(), labels, reduction="sum")

        chunks = zip(hidden.chunk(CHUNKS), targets.chunk(CHUNKS), strict=True)
        total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
        return total / targets.ne(IGNORED).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.work.clip:
            return super().configure_optimizers()

        def update(optimizer: torch.optim.Optimizer, _: Tensor) -> None:
            optimizer.step()
            optimizer.zero_grad()

        for weight in self.trainable():
            self.own_optimizers.append(adamw([weight]))
            self.hooks.append(
                weight.register_post_accumulate_grad_hook(partial(update, self.own_optimizers[-1]))
            )
        return torch.optim.SGD(self.trainable(), lr=0)  # It never sees a gradient.

    def setup(self, stage: str) -> None:
        self.hooks = []

    def teardown(self, stage: str) -> None:
        for hook in self.hooks:  # The collector cannot see their cycle, which holds every weight.
            hook.remove()


class LinearCrossEntropy(Expert):
    """The expert's version, with torch's own chunked loss."""

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        weight, options = self.model.lm_head.weight, nn.LinearCrossEntropyOptions()
        if self.work.bf16:  # Autocast does not reach into it.
            hidden, weight = hidden.bfloat16(), weight.bfloat16()
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear_cross_entropy(hidden, weight, targets, options=options)


class Compiled(Plain):
    """Each block compiled, under the compiler's own budget. Blocks share their code, so it compiles once."""

    def setup(self, stage: str) -> None:
        for block in self.work.blocks:
            block.compile()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with torch._functorch.config.patch(activation_memory_budget=COMPILER_BUDGET):
            return super().training_step(batch, batch_idx)


PEERS = {
    "plain again": Plain,  # Its drift is what a GPU's kernels cause by themselves.
    "blocks": Blocks,
    "expert": Expert,
    "linear_cross_entropy": LinearCrossEntropy,
    "compile": Compiled,
}


def can_run(peer: str, work: Workload) -> bool:
    return peer != "linear_cross_entropy" or (work.is_language_model and hasattr(nn.functional, peer))


def plain_steps(work: Workload) -> Callable[[Batch], float]:
    """Returns a function that trains another copy of the model on a batch, and gives the seconds it took."""
    task = Plain(work)
    optimizer = task.configure_optimizers()

    def step(batch: Batch) -> float:
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=work.bf16):
            loss = task.training_step(batch, 0)
        optimizer.zero_grad()
        loss.backward()
        if work.clip:
            nn.utils.clip_grad_norm_(task.parameters(), work.clip)
        optimizer.step()
        return time.perf_counter() - start

    return step


class Measurements(pl.Callback):
    """Times each step, reads one step's whole peak, and gives plain training a turn after each later one."""

    def __init__(self, take_turn: Callable[[Batch], float] | None) -> None:
        self.take_turn, self.seconds, self.plain_seconds, self.peak_bytes = take_turn, [], [], 0

    def on_train_batch_start(self, trainer, task, batch, batch_idx) -> None:
        torch.manual_seed(batch_idx)
        if batch_idx == WARM_UP and task.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        elif batch_idx == WARM_UP:
            self.meter = MemoryMeter(task, [*trainer.optimizers, *task.own_optimizers], batch)
            self.meter.start()
        synchronize([task.device])
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx) -> None:
        synchronize([task.device])
        self.seconds.append(time.perf_counter() - self.began)
        if batch_idx == WARM_UP:
            is_cuda = task.device.type == "cuda"
            self.peak_bytes = (
                torch.cuda.max_memory_allocated() if is_cuda else self.meter.stop().peak_bytes["cpu"]
            )
        elif batch_idx > WARM_UP and self.take_turn:
            self.plain_seconds.append(self.take_turn(batch))


def _distance(ours: list[Tensor], theirs: list[Tensor]) -> float:
    return sum(torch.dist(a, b).item() ** 2 for a, b in zip(ours, theirs, strict=True)) ** 0.5


class Comparison:
    """One workload's plain training, against which each method is then measured."""

    def __init__(self, work: Workload, rounds: int, device: str = "cpu") -> None:
        self.work, self.device, self._take_turn = work, device, None
        self.batches = [work.new_batch() for _ in range(WARM_UP + 1 + rounds)]
        measured, self.weights = self._fit(Plain(work))
        self.peak_bytes, self.step_s = measured.peak_bytes, statistics.median(measured.seconds[WARM_UP + 1 :])
        self.travelled = _distance(list(work.model.parameters()), self.weights)
        if device == "cpu":  # Its speed drifts. On a GPU, a second model would count against the budget.
            self._take_turn = plain_steps(work)
            for batch in self.batches[:2]:  # The second step is the first to reach the peak.
                self._take_turn(batch)

    def _fit(self, task: Plain, *callbacks: pl.Callback) -> tuple[Measurements, list[Tensor]]:
        gc.collect()
        measured = Measurements(self._take_turn)
        with without_lightnings_advice():
            pl.Trainer(
                accelerator=self.device,
                devices=1,
                max_epochs=1,
                precision="bf16-mixed" if self.work.bf16 else "32-true",
                gradient_clip_val=self.work.clip,
                callbacks=[*callbacks, measured],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            ).fit(task, torch.utils.data.DataLoader(self.batches, batch_size=None))
        return measured, [weight.detach().cpu() for weight in task.parameters()]

    def measure(self, method: str) -> dict:
        """`method` is a peer, or a budget: a share of the plain peak or "min", perhaps with "-exact"."""
        if method in PEERS:
            return self._figures(*self._fit(PEERS[method](self.work)))
        share = method.removesuffix("-exact")
        limit = share if share == "min" else int(float(share) * self.peak_bytes)
        budget = perfkit.MemoryBudget(limit, exact=share != method)
        try:
            measured, weights = self._fit(Plain(self.work), budget)
        except perfkit.BudgetError as error:
            return {"least": error.least_bytes / self.peak_bytes}
        steady = statistics.median(measured.seconds[WARM_UP + 1 :])
        return self._figures(measured, weights) | {
            "techniques": budget.plan.techniques,
            "grade": budget.plan.exactness,
            "planning_s": sum(measured.seconds[:WARM_UP]) - WARM_UP * steady,
            "prediction_error": budget.plan.peak_bytes / measured.peak_bytes - 1,
        }

    def _figures(self, measured: Measurements, weights: list[Tensor]) -> dict:
        timed = measured.seconds[WARM_UP + 1 :]
        plain = measured.plain_seconds or [self.step_s] * len(timed)
        return {
            "memory": measured.peak_bytes / self.peak_bytes,
            "time": statistics.median(ours / theirs for ours, theirs in zip(timed, plain, strict=True)),
            "exact": all(map(torch.equal, weights, self.weights)),
            "drift": _distance(weights, self.weights) / self.travelled,
        }


def cells(figures: dict) -> list[str]:
    """Returns memory at time, the result, the techniques, the planning time and the prediction's error."""
    if "least" in figures:
        return [f"refused: it needs {figures['least']:.3f}", "", "", "", ""]
    draws = ", other dropout masks" if figures.get("grade") == "other draws" else ""
    result = "bit-identical" if figures["exact"] else f"drift {figures['drift']:.0e}{draws}"
    measured = [f"{figures['memory']:.3f} at {figures['time']:.2f}×", result]
    if "techniques" not in figures:
        return [*measured, "", "", ""]
    techniques = ", ".join(name.replace("_", " ") for name in figures["techniques"]) or "none"
    return [*measured, techniques, f"{figures['planning_s']:.1f} s", f"{figures['prediction_error']:+.1%}"]
