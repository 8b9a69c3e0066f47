"""The division of a fit, what goes wrong with memory, the findings, and the files that hold them."""

import csv
import gc
import re
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from perfkit import ActivationCheckpointing, StepProfiler
from perfkit.errors import PerfkitWarning
from perfkit.formats.sizes import MIB
from perfkit.formats.step_profile import ModuleCost, StepProfile
from perfkit.measure import step_clock
from perfkit.profiler import fit_clock, fit_report, memory
from perfkit.profiler.memory import CudaPeaks
from perfkit.profiler.memory_growth import LeakDetector
from perfkit.profiler.report.module_groups import grouped
from perfkit.profiler.report.module_picture import module_picture
from tests.profiler.test_lifecycle import patches_left
from tests.profiler.test_memory import Chain, batches
from tests.profiler.test_modules import Trained, deep
from tests.profiler.test_time import Slow, slow_loader
from tests.support.profiling import FakeTime, Regression, fit, loader, make_trainer, profile_of, topics
from tests.support.ranks import on_ranks

SAMPLE = Path(__file__).parents[1] / "samples" / "step-profile.json"


def test_a_fit_is_divided_and_its_parts_add_up(clock):
    class Whole(Slow):
        def on_fit_start(self):
            self.spend(300)

        def validation_step(self, batch, batch_idx):
            self.spend(247)  # and 3 to transfer the batch

        def on_save_checkpoint(self, checkpoint):
            self.spend(700)

    saving = pl.callbacks.ModelCheckpoint(save_on_train_epoch_end=False)  # It saves inside validation.
    trainer = make_trainer(profiler := StepProfiler(), saving, max_epochs=2, enable_checkpointing=True)
    trainer.fit(Whole(clock.spend), slow_loader(clock.spend), loader(8))
    expected = {"startup": 0.3, "training": 1.72, "validation": 1.5, "saving": 1.4, "fit": 4.92}
    assert {part: profiler.summary[f"summary/{part}_s"] for part in expected} == pytest.approx(expected)
    assert trainer.logger.points["summary/saving_s"] == [(19, pytest.approx(1.4))]
    found = topics(profiler._profile)
    assert found["validation"].startswith("30% of the fit goes to validation (1.5 of 4.9 s).")
    assert found["saving"].startswith("28% of the fit") and found["data"].startswith("12% of the step waits")
    assert all(finding in profiler.report() for finding in found.values())


def test_a_loader_that_stalls_only_now_and_then_is_found(clock):
    fetches = iter(range(1000))
    data = slow_loader(lambda ms: clock.spend(0 if next(fetches) % 4 else 304), samples=4 * 46)
    _, profile = profile_of(model=Slow(clock.spend), data=data)
    assert profile.summary["summary/data_ms"] == 0
    assert profile.findings[0].text == "50% of the step waits for data (76.0 of 152.0 ms on average)."
    assert "5.0× as long" in topics(profile)["uneven"]


def test_validation_has_a_peak_of_its_own():
    class Validated(Chain):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            batch.repeat(10, 1)

    trainer = make_trainer(profiler := StepProfiler(), val_check_interval=4)
    trainer.fit(Validated(), batches(*[1] * 8), [batches(1, 1, 3), batches(2)])
    assert trainer.logger.points["memory/validation_peak_mib"][0] == (3, pytest.approx(37, abs=0.01))
    assert profiler.summary["summary/validation_peak_mib"] == pytest.approx(37, abs=0.01)
    assert profiler.summary["summary/peak_mib"] == pytest.approx(12, abs=0.01)
    assert "37.0 MiB, 3.1× training's peak" in topics(profiler._profile)["validation_memory"]


class Hoarder(Regression):
    def __init__(self, most=None):
        super().__init__()
        self.hoard, self.most = [], most

    def training_step(self, batch, batch_idx):
        self.hoard = [torch.ones(2**18), *self.hoard][: self.most]
        return self.loss(batch)


@pytest.mark.parametrize("steps", [18, 60])
def test_memory_that_grows_is_warned_of_once(steps):
    with pytest.warns(PerfkitWarning, match="Memory on cpu grows by 1.0 MiB a step") as caught:
        _, profile = profile_of(model=Hoarder(), data=loader(4 * steps))
    assert sum(warning.category is PerfkitWarning for warning in caught) == 1
    assert profile.summary["summary/growth_mib_per_step"] == pytest.approx(1, abs=0.02)
    assert profile.findings[0].topic == "growth"


def test_a_queue_that_fills_and_batches_that_lengthen_are_no_leak():
    class Lengthening(pl.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(1, 31), None, collate_fn=lambda n: torch.ones(n, 2**18))

    with warnings.catch_warnings():
        warnings.simplefilter("error", PerfkitWarning)
        assert profile_of(model=Hoarder(most=16), data=loader(240))[1].summary["summary/batches"] == 60
        model = Trained(lambda: nn.Linear(1, 1), lambda net, x: net(x[:, :1]))
        assert profile_of(model=model, data=Lengthening())[1].summary["summary/batches"] == 30


def leak_in(levels, reading_s=0.0):
    watch = LeakDetector([], lambda: time.sleep(reading_s) or levels[batch])
    for batch in range(len(levels)):
        watch.look(batch, None)
    return watch.found


def test_a_few_bytes_after_a_queue_has_filled_are_no_rise():
    assert leak_in([min(batch, 15) * MIB + batch * 64 for batch in range(20)]) is None


def test_the_first_readings_are_taken_however_slow_they_are():
    assert leak_in([batch * MIB for batch in range(20)], reading_s=0.002).bytes_per_step == MIB


def test_allocator_retries_are_counted_from_the_fits_start_and_warned_of_once(monkeypatch):
    retries, level = [7], {"all": {"peak": MIB}}
    stats = {"allocated_bytes": level, "reserved_bytes": level}
    monkeypatch.setattr(
        torch.cuda, "memory_stats_as_nested_dict", lambda device: stats | {"num_alloc_retries": retries[0]}
    )
    monkeypatch.setattr(CudaPeaks, "reset", lambda self: None)
    monkeypatch.setattr(memory, "CudaPeaks", lambda devices: CudaPeaks([torch.device("cuda:0")]))

    class Short(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            retries[0] += batch_idx in (6, 8)

    with pytest.warns(PerfkitWarning, match="retry 1 time, .*expandable_segments") as caught:
        trainer, profile = profile_of(Short())
    assert sum(warning.category is PerfkitWarning for warning in caught) == 1
    assert trainer.logger.values("memory/allocator_retries") == [0] * 6 + [1, 1, 2, 2]
    assert profile.summary["summary/allocator_retries"] == 2 and "2 times" in profile.findings[0].text


class Greedy(nn.Module):
    """Asks for more than any machine has, in one of its calls."""

    def __init__(self, failing_call):
        super().__init__()
        self.calls_left = failing_call

    def forward(self, x):
        self.calls_left -= 1
        if self.calls_left < 0:
            x.new_empty(2**58)
        return x


@pytest.fixture
def no_earlier_tensors():
    """What other tests left alive would crowd the list of the largest holders."""
    gc.collect()
    gc.freeze()


@pytest.mark.parametrize("failing_batch", [0, 2, 7])
def test_out_of_memory_is_explained_and_goes_on(failing_batch, no_earlier_tensors):
    model = Trained(lambda: nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Tanh(), Greedy(failing_batch)))
    model.cache = [torch.ones(3 * 2**18)]
    trainer = make_trainer(StepProfiler(), logger=pl.loggers.CSVLogger("logs", name="", version=""))
    with (
        pytest.warns(PerfkitWarning, match="Out of memory in net.3"),
        pytest.raises(RuntimeError, match="can't allocate memory"),
    ):
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(10, 1024, 64), batch_size=None))
    profile = StepProfile.load("logs/profile/profile.json")
    held = {holder.what: holder.nbytes for holder in profile.out_of_memory.held["cpu"]}
    assert held["weights and buffers"] == 65 * 1024 * 4 == held.get("gradients", 65 * 1024 * 4)
    assert held["the model's attributes"] == 3 * MIB and held["kept for backward"] >= 8 * MIB
    text = Path("logs/profile/out_of_memory.txt").read_text()
    assert re.search(r"kept for backward in or after net.0 +8.0 MiB", text) and "self.cache" in text
    assert profile.findings[0].topic == "out_of_memory" and not patches_left(trainer)
    assert "MemoryBudget()" in profile.findings[0].advice


def test_out_of_memory_under_checkpointing_counts_what_the_plan_kept(no_earlier_tensors):
    model = Trained(lambda: nn.Sequential(deep(), Greedy(4)))
    data = torch.utils.data.DataLoader(torch.ones(10, 256, 64), batch_size=None)
    with pytest.warns(PerfkitWarning, match="Out of memory"), pytest.raises(RuntimeError, match="allocate"):
        fit(callback := ActivationCheckpointing(0.5), profiler := StepProfiler(), model=model, data=data)
    kept = sum(h.nbytes for h in profiler._profile.out_of_memory.largest if "after net.0" in h.what)
    assert 0 < kept < 0.5 * callback.plan.plain_activation_bytes
    assert not profiler._profile.findings[0].advice  # It has the callback, and no batch size to lower.


def test_a_fault_in_the_report_costs_only_the_report(monkeypatch):
    monkeypatch.setattr(fit_report, "take_census", lambda *args: 1 / 0)
    monkeypatch.setattr(fit_report, "find", lambda *args: 1 / 0)
    model, profiler = Trained(lambda: nn.Sequential(nn.Linear(2**18, 1), Greedy(6))), StepProfiler()
    with pytest.warns(PerfkitWarning, match="could not"), pytest.raises(RuntimeError, match="allocate"):
        fit(profiler, model=model, data=batches(*[1] * 8))
    assert profiler.summary["summary/batches"] == 6


def test_the_files_hold_every_module_and_names_stay_text():
    names = ["<script>alert(1)</script>", "=SUM(A1)", "$x^$ \x1b[31m"]
    model = Trained(lambda: nn.Linear(4, 4), lambda net, batch: net(batch[0]))
    for name in names:
        model.add_module(name, nn.Linear(4, 4))
    model.run = lambda net, batch: sum(module(batch[0]) for module in model.children())
    fit(profiler := StepProfiler(), model=model, logger=pl.loggers.CSVLogger("logs", name="", version=""))
    with Path("logs/profile/modules.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["module"] for row in rows] == ["(outside modules)", "net", names[0], f"'{names[1]}", names[2]]
    own = sum(float(row["forward_ms"]) + float(row["backward_ms"]) for row in rows)
    assert float(rows[0]["ms_with_children"]) == pytest.approx(own, abs=0.01)
    assert all(Path("logs", sheet).exists() for sheet in ("summary.svg", "plan.svg"))
    for path in ("report.html", "profile/modules.svg"):
        page = Path("logs", path).read_text()
        assert "&lt;script&gt;" in page and "<script>alert" not in page
    profile = StepProfile.load("logs/profile/profile.json")
    assert profile.summary == profiler.summary and "\x1b" not in profiler.report()
    assert Path("logs/profile/findings.txt").read_text().count("\n") == len(profile.findings) > 0


@pytest.mark.parametrize("name", ["blocks.{0}.part{1}", "layers.{2}", "{3}"])
def test_five_hundred_modules_fold_into_rows_that_add_up_and_a_slow_one_stands_out(name):
    def cost(n):
        path = name.format(n // 5, n % 5, n, "".join(chr(97 + int(digit)) for digit in str(n)))
        ms = 100 if n == 333 else 1
        return ModuleCost(name=path, kind="Linear", forward_ms=ms, recompute_ms=1, kept_bytes=MIB)

    modules = [cost(n) for n in range(500)]
    rows = grouped(modules, 16)
    assert len(rows) <= 16 and modules[333] in rows
    assert (sum(row.ms for row in rows), sum(row.kept_bytes for row in rows)) == (1099, 500 * MIB)
    picture = module_picture(StepProfile(model="Big", modules=modules))
    assert modules[333].name in picture and "recompute" in picture and "<pattern" in picture
    assert float(re.search(r'height="([\d.]+)pt"', picture)[1]) < 8 * 72


def test_the_sample_profile_opens():
    profile = StepProfile.load(SAMPLE)
    assert profile.modules[2].kind == "Linear" and profile.out_of_memory.module == "net.3"
    assert profile.findings[0].advice and profile.summary["summary/batches"] == 7


class Uneven(Regression):
    clock = FakeTime()

    def training_step(self, batch, batch_idx):
        self.clock.spend(40)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        torch.ones(self.global_rank * 2**20)

    test_step = validation_step


def _on_two_ranks():
    def train(*callbacks):
        trainer = make_trainer(*callbacks, strategy="ddp", devices=2, num_sanity_val_steps=0)
        data = slow_loader(lambda ms: Uneven.clock.spend(40 * trainer.global_rank), 104)
        trainer.fit(Uneven(), data, loader(8))
        return trainer

    # Other work on the machine does not move this clock. The rank's process ends with this call.
    clock = SimpleNamespace(perf_counter=lambda: time.thread_time() + Uneven.clock.now)
    step_clock.time = fit_clock.time = clock
    plain, trainer = train(), train(profiler := StepProfiler(peak_tflops=1))
    trainer.test(trainer.lightning_module, loader(24), verbose=False)
    trainer.lightning_module.allow_zero_length_dataloader_with_multiple_devices = True
    trainer.lightning_module.predict_step = lambda batch, batch_idx: 1
    uneven = make_trainer(profiler, strategy="ddp", devices=2, use_distributed_sampler=False)
    uneven.predict(trainer.lightning_module, loader(1 - trainer.global_rank))  # Rank 1 gets no batch.
    weights = [each.lightning_module.state_dict() for each in (plain, trainer)]
    return (
        all(map(torch.equal, *(each.values() for each in weights))),
        profiler._profile,
        trainer.logger.points,
    )


@pytest.mark.slow
def test_two_ranks_add_their_operations_and_the_straggler_is_named():
    (same, profile, points), (also_same, none, _) = on_ranks(2, _on_two_ranks)
    assert same and also_same and none is None
    assert re.match(
        r"Rank 1 is \d\.\d× slower than rank 0: .* getting its batch", topics(profile)["straggler"]
    )
    ms, tflops, mfu = (points[key][-1][1] for key in ("time/step_ms", "throughput/tflops", "throughput/mfu"))
    assert tflops * ms * 1e9 == pytest.approx(2 * (2 * 2 * 4 * 4 * 8 + 3 * 2 * 4 * 8)) and mfu == tflops / 2
    assert profile.summary["summary/validation_peak_mib"] == pytest.approx(4, abs=0.01)
    assert profile.summary["summary/test_peak_mib"] == pytest.approx(4, abs=0.01)
    assert [profile.summary[f"summary/test_{key}"] for key in ("batches", "samples")] == [3, 24]
    assert profile.summary["summary/predict_samples"] == 1
    assert {"net.0", "net.3"} < {cost.name for cost in profile.modules if cost.backward_ms}


@pytest.mark.cuda
def test_cuda_growth_validation_and_out_of_memory():
    class Leaky(Hoarder):
        def training_step(self, batch, batch_idx):
            self.hoard.append(torch.ones(2**56 if batch_idx == 40 else 2**18, device=self.device))
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            torch.ones(2**26, device=self.device)

    trainer = make_trainer(profiler := StepProfiler(), accelerator="cuda", devices=1, val_check_interval=30)
    with pytest.warns(PerfkitWarning), pytest.raises(torch.OutOfMemoryError):
        trainer.fit(Leaky(), loader(200), loader(8))
    assert "cuda:0 grows by 1.0 MiB" in topics(profiler._profile)["growth"]
    assert profiler.summary["summary/validation_peak_mib"] > 256
    held = {holder.what: holder.nbytes for holder in profiler._profile.out_of_memory.held["cuda:0"]}
    assert held["the model's attributes"] == 40 * MIB and held["CUDA itself and other processes"] > 0
