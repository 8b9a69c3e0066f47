"""Validation, test and predict have figures of their own, in a fit and alone."""

import pytest
import torch
from torch.utils.data import DataLoader

from perfkit import PerfkitError, StepProfiler
from perfkit.errors import PerfkitWarning
from perfkit.measure.memory import MemoryMeter
from tests.profiler.test_lifecycle import patches_left
from tests.profiler.test_time import Slow, slow_loader
from tests.support.profiling import Regression, loader, make_trainer

STAGES = {"validate": "validation", "test": "test", "predict": "predict"}


class Evaluated(Slow):
    """Transfer 3 ms and the step 7, but 1,000 more for the first."""

    is_warm = False

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.spend(7 if self.is_warm else 1007)
        self.is_warm = True
        return torch.ones(2**20).sum()

    test_step = predict_step = validation_step


def figures(profiler, stage):
    prefix = f"summary/{stage}_"
    return {key.removeprefix(prefix): value for key, value in profiler.summary.items() if prefix in key}


@pytest.mark.parametrize(("method", "stage"), STAGES.items())
def test_a_stage_alone(clock, method, stage):
    trainer = make_trainer(profiler := StepProfiler(length_fn=lambda batch: batch[0].numel()))
    getattr(trainer, method)(Evaluated(clock.spend), slow_loader(clock.spend))
    each = {"step_ms": 20, "data_ms": 10, "samples_per_s": 200, "tokens_per_s": 800, "peak_mib": 4}
    once = {"batches": 10, "samples": 40, "total_s": 1.2}
    assert figures(profiler, stage) == pytest.approx(each | once, rel=1e-3)
    groups = ("time", "time", "throughput", "throughput", "memory")
    keys = {f"{group}/{stage}_{key}" for group, key in zip(groups, each, strict=True)}
    assert trainer.logger.points.keys() == keys | profiler.summary.keys()
    assert profiler.report().splitlines()[2].split()[:4] == [stage, "10", "1.20", "20.0"]
    assert not patches_left(trainer) and "_evaluation_step" not in vars(trainer.test_loop)


def test_each_validation_of_a_fit_is_logged_and_later_stages_add_to_its_summary(clock):
    trainer, model = make_trainer(profiler := StepProfiler(), max_epochs=2), Evaluated(clock.spend)
    trainer.fit(model, loader(), [loader(6), loader(6, batch_size=3)])
    assert trainer.logger.steps("time/validation_step_ms") == [9, 19]
    assert trainer.logger.values("time/validation_step_ms") == pytest.approx([10, 10])
    found = figures(profiler, "validation")
    assert (found["batches"], found["samples"], found["total_s"]) == pytest.approx((8, 24, 0.08))
    of_the_fit = dict(profiler.summary)
    trainer.test(model, loader(8))
    assert profiler.summary.items() > of_the_fit.items() and trainer.logger.steps("summary/test_batches") == [
        19
    ]
    trainer.validate(model, loader(4))
    assert (
        figures(profiler, "validation")["batches"] == 1 and figures(profiler, "validation")["s"] == found["s"]
    )
    assert all(word in profiler.report() for word in ("Training", "Where the fit goes", "test", "net.0"))


def test_generation_counts_its_tokens_and_the_memory_of_its_cache(clock):
    class Generates(Regression):
        def predict_step(self, prompts, batch_idx):
            cache = []
            for _ in range(3):
                clock.spend(10)
                cache.append(torch.ones(2**18))
                prompts = torch.cat([prompts, prompts[:, -1:]], 1)
            return prompts

    profiler = StepProfiler(
        batch_size_fn=lambda batch: len(batch[0]),  # for training's pairs
        output_length_fn=lambda prompts, output: output.numel() - prompts.numel(),
    )
    outputs = make_trainer(profiler).predict(Generates(), DataLoader(torch.ones(12, 5), batch_size=2))
    assert [output.shape for output in outputs] == [(2, 8)] * 6
    found = figures(profiler, "predict")
    assert (found["output_tokens_per_s"], found["peak_mib"]) == pytest.approx((200, 3), rel=1e-3)
    assert found["samples"] == 12
    with pytest.raises(PerfkitError, match="output_length_fn=3"):
        StepProfiler(output_length_fn=3)


def test_the_size_comes_from_self_log_or_an_iterator_and_is_never_guessed():
    class Logs(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("loss", 1.0, batch_size=5)

        def test_step(self, dataloader_iter):
            next(dataloader_iter)

        def predict_step(self, batch, batch_idx):
            return 1

    trainer = make_trainer(profiler := StepProfiler())
    time_first = DataLoader([torch.ones(9)] * 8, batch_size=4, collate_fn=lambda rows: torch.stack(rows, 1))
    trainer.validate(Logs(), time_first)
    trainer.test(Logs(), loader(10))
    trainer.predict(Logs(), time_first)
    assert [figures(profiler, stage).get("samples") for stage in STAGES.values()] == [10, 10, None]


def test_an_error_in_the_step_or_in_measuring_leaves_nothing(monkeypatch):
    class Fails(Regression):
        def test_step(self, batch, batch_idx):
            self.log("inverse", 1 / (len(batch[0]) - 8))

    trainer = make_trainer(profiler := StepProfiler())
    with pytest.raises(ZeroDivisionError):
        trainer.test(Fails(), DataLoader([[torch.ones(size)] for size in (2, 8)], batch_size=None))
    assert profiler.summary["summary/test_batches"] == 1
    assert not torch.autograd._profiler_enabled() and "_evaluation_step" not in vars(trainer.test_loop)
    monkeypatch.setattr(MemoryMeter, "start", lambda self: 1 / 0)
    with pytest.warns(PerfkitWarning, match="stopped measuring test"):
        assert trainer.test(Fails(), loader()) == [{"inverse": -0.25}]


def test_a_notebook_shows_tables_and_the_picture_and_a_prompt_shows_text(clock):
    profiler = StepProfiler(log_every=2)
    assert "measured nothing" in profiler._repr_html_()
    make_trainer(profiler).fit(Evaluated(clock.spend), loader(), loader(8))
    report = profiler.report()
    assert isinstance(report, str) and repr(report) == report == str(profiler)
    assert repr(profiler) == "StepProfiler(log_every=2)"
    assert all(part in report._repr_html_() for part in ("<h2>Evaluation", "<td", "net.0", "<img"))
