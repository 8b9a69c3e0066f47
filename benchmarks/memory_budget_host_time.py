"""What `MemoryBudget` costs the host, and how long it plans a step of thousands of small ops.

    python benchmarks/memory_budget_host_time.py

Each fit takes turns with a plain twin, step by step.
"""

import copy
import logging
import statistics
import time

import pytorch_lightning as pl
import torch
from checkpoint_methods import keep_freed_memory
from checkpoint_workloads import Workload, gpt2
from torch import Tensor, nn

import perfkit
from perfkit.formats.memory_plan import Mix, TiledLoss

SETTLING, TIMED = 10, 100
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Task(pl.LightningModule):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model, self.loss = copy.deepcopy(work.model), work.loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Turns(pl.Callback):
    """Notes each step's time over that of a twin's step outside Lightning."""

    def __init__(self, work: Workload) -> None:
        twin = Task(work)
        optimizer, self.ratios, self.seconds = twin.configure_optimizers(), [], []

        def twins_step() -> None:
            optimizer.zero_grad()
            twin.training_step(work.batch, 0).backward()
            optimizer.step()

        self.steps = [twins_step]

    def on_train_batch_start(self, *_) -> None:
        self.began = time.perf_counter()

    def on_train_batch_end(self, *_) -> None:
        ended = time.perf_counter()
        self.steps[0]()
        self.seconds.append(ended - self.began)
        self.ratios.append(self.seconds[-1] / (time.perf_counter() - ended))


def fit(work: Workload, steps: int, *callbacks: pl.Callback) -> Turns:
    turns = Turns(work)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[turns, *callbacks], **QUIET)
    trainer.fit(Task(work), torch.utils.data.DataLoader([work.batch] * steps, batch_size=None))
    return turns


def report(title: str, work: Workload, budgets: dict[str, perfkit.MemoryBudget], steps: int) -> None:
    plain = fit(work, SETTLING + steps)
    ms, usual = 1e3 * statistics.median(plain.seconds[SETTLING:]), statistics.median(plain.ratios[SETTLING:])
    print(f"{title}, {ms:.1f} ms")
    for name, budget in budgets.items():
        turns = fit(work, SETTLING + steps, budget)
        ratio = statistics.median(turns.ratios[SETTLING:]) / usual
        print(f"  {name:<38} {ratio:.3f}×, first step {turns.seconds[0]:.1f} s, {budget.plan.techniques}")


def tiled_and_stepped(work: Workload, vocabulary: int, width: int) -> perfkit.MemoryBudget:
    """Returns a budget with just these two techniques, which no limit would choose on so small a model."""
    fit(work, 1, free := perfkit.MemoryBudget())
    loss = TiledLoss(projections=[("linear", vocabulary, width)], includes_projection=True, rounds=True)
    mix = Mix(release_gradients=True, tiled_loss=loss, step_in_backward=True)
    return perfkit.MemoryBudget(plan=free.plan.model_copy(update={"mix": mix}))


class Scan(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        hidden = torch.zeros_like(steps[:, 0])
        for step in steps.unbind(1):
            hidden = self.cell(step, hidden)
        return hidden


def plan_a_scan(iterations: int = 256, width: int = 64) -> None:
    batch = torch.randn(32, iterations, width), torch.randn(32, width)
    work = Workload(Scan(width), lambda model, x, y: nn.functional.mse_loss(model(x), y), batch)
    turns = fit(work, 4, budget := perfkit.MemoryBudget("min"))
    planning = sum(turns.seconds) - 4 * turns.seconds[-1]
    print(f"A scan of {iterations} iterations: planned in {planning:.1f} s, for {budget.plan.share:.2f}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    keep_freed_memory()
    torch.set_num_threads(1)
    small = gpt2(2, width=16, length=16, vocabulary=256)
    budgets = {"no technique": perfkit.MemoryBudget()}
    budgets["tiled loss and the step in backward"] = tiled_and_stepped(small, 256, 16)
    report("A host-bound GPT-2", small, budgets, TIMED)
    report("A larger one", gpt2(2, width=128, length=64), {"no technique": perfkit.MemoryBudget()}, TIMED)
    plan_a_scan()
