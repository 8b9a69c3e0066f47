"""Under `MemoryBudget`, every step stays below the limit, learns what plain training does, and says how."""

import re
import warnings
import weakref
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfkit
from perfkit import BudgetError, MemoryBudget, MemoryPlan, PerfkitError
from perfkit._torch.features import COMPILED_CHECKPOINTING, why_too_old
from perfkit.core.collector import without_collecting
from perfkit.formats.sizes import parse_size
from perfkit.measure.memory import MemoryMeter
from tests.support.whole_peak import (
    WORDS,
    Activations,
    Forecaster,
    Returns,
    Weights,
    Words,
    assert_holds,
    assert_learns_the_same,
    batches_of,
    fit,
    prefer_the_step_in_backward,
    unmeasured,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::perfkit.PerfkitWarning")]
TILED, STEPPED, SPLIT = "tiled_loss", "step_in_backward", "microbatches"


def why_not(run, technique):
    return next(note for note in run.plan.notes if note.startswith(technique))


@pytest.mark.parametrize(
    ("job", "share", "exact", "uses", "grade"),
    [
        (Words, 0.3, False, [TILED, "recompute"], "rounding"),
        (Words, 0.55, True, [TILED], "bit-identical"),
        (Weights, 0.85, False, [STEPPED, "release_gradients"], "bit-identical"),
        (Activations, 0.4, True, ["recompute"], "bit-identical"),
        (Forecaster, 0.5, False, [SPLIT], "rounding"),
        (Words, 1.05, False, [], "bit-identical"),
    ],
)
def test_each_kind_of_peak_gets_its_technique_and_is_predicted(job, share, exact, uses, grade):
    run, plain = assert_holds(job, batches_of(job), share, uses, exact=exact)
    plan = run.plan
    assert plan.exactness == grade and bool(plan.techniques) == bool(uses)
    assert plan.peak_bytes == pytest.approx(run.peaks[-1], rel=0.05)
    assert plan.plain_peak_bytes == pytest.approx(plain.peaks[-1], rel=0.05)
    assert {saving.technique for saving in plan.savings} == set(plan.techniques)
    assert plan.plain_peak_bytes - sum(saving.saved_bytes for saving in plan.savings) == plan.peak_bytes
    peaks = [point.peak_bytes for point in plan.curve]
    assert peaks == sorted(peaks, reverse=True) and peaks[0] == plan.plain_peak_bytes > peaks[-1]


@pytest.mark.parametrize("job", [Words, Forecaster])
def test_rounding_is_1e_9_in_float64(job):
    shape = {"rows": 128, "length": 12} if job is Forecaster else {}  # In float64, an LSTM runs op by op.
    batches = [batch.double() if batch.is_floating_point() else batch for batch in batches_of(job, **shape)]
    run, _ = assert_holds(job, batches, 0.35, tolerance=1e-9, precision="64-true")
    assert run.plan.exactness == "rounding"


def test_the_update_of_one_large_weight_is_predicted():
    class OneLargeWeight(Weights):
        def build(self):
            self.blocks = nn.Sequential(nn.Linear(128, 16), nn.Linear(16, 4096), nn.Linear(4096, 128))

    run = fit(OneLargeWeight, batches_of(Weights, rows=2), MemoryBudget(), gradient_clip_val=1.0)
    assert run.plan.peak_bytes == pytest.approx(run.peaks[-1], rel=0.02)


def test_a_step_that_fits_is_not_touched():
    class Looks(Words):
        def loss(self, words):
            if self.global_step:
                assert F.linear is linear and "grad" not in vars(nn.Parameter)
                assert type(self.logits(words)) is torch.Tensor and not modes()
            return super().loss(words)

    linear, modes = F.linear, torch.utils._python_dispatch._get_current_dispatch_mode_stack
    run = fit(Looks, batches_of(Words), MemoryBudget())
    assert run.plan.techniques == [] and "fits as it is" in str(run.plan)


def test_min_binds_from_the_first_step_and_keeps_dropouts_masks():
    batches = batches_of(Words)
    run, plain = fit(Words, batches, MemoryBudget("min")), fit(Words, batches)
    assert max(run.peaks) <= 1.02 * run.plan.peak_bytes < 0.27 * max(plain.peaks)
    assert run.plan.limit_bytes is None and run.plan.exactness == "rounding"
    assert_learns_the_same(run, plain, 1e-4)


def test_other_draws_are_the_last_resort():
    job, batches = partial(Activations, dropout=0.1), batches_of(Activations, 2)
    least = fit(job, batches, MemoryBudget("min")).plan
    assert least.exactness == "bit-identical"
    assert fit(job, batches, MemoryBudget(int(least.peak_bytes * 1.02))).plan.exactness == "bit-identical"
    run = fit(job, batches, MemoryBudget(limit := least.peak_bytes * 2 // 3))
    assert run.plan.exactness == "other draws" and max(run.peaks) <= limit
    with pytest.raises(BudgetError, match="microbatches could lower it, but exact=True"):
        fit(job, batches, MemoryBudget(limit, exact=True))


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.repeat(1, 1, 8))
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class WithAFunction(Activations):
    def loss(self, x):
        return Slow.apply(self.blocks(x)).square().mean()


@pytest.mark.parametrize(
    ("job", "exact", "words"),
    [
        (Words, False, "optimizer state"),
        (Forecaster, True, r"most is in lstm"),
        (WithAFunction, True, "save: Slow"),
    ],
)
def test_a_refusal_says_what_the_least_consists_of_and_that_least_is_enough(job, exact, words):
    batches = batches_of(job, 3)
    with pytest.raises(BudgetError, match=words) as caught:
        fit(job, batches, MemoryBudget("64KiB", exact=exact))
    least = caught.value.least_bytes
    assert max(fit(job, batches, MemoryBudget(least, exact=exact)).peaks) <= least
    given = re.search(r'at least max_memory="(.+?)"', str(caught.value))[1]
    assert least <= parse_size(given, "") < least + 2**20 / 50
    with pytest.raises(BudgetError):
        fit(job, batches, MemoryBudget(int(least * 0.97), exact=exact))


# The step in backward.


class Groups(Weights):
    """Two groups with a schedule, a tied weight, a frozen one and one that is never used."""

    def build(self):
        super().build()
        self.blocks[4].body[1].weight = self.blocks[0].body[1].weight
        self.blocks[2].body[3].weight.requires_grad_(False)
        self.unused = nn.Linear(8, 8)

    def configure_optimizers(self):
        groups = [[p for p in self.parameters() if (p.dim() > 1) == decays] for decays in (True, False)]
        optimizer = self.make_optimizer([{"params": groups[0]}, {"params": groups[1], "lr": 3e-3}], lr=1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, 0.88),
    "fused": (partial(torch.optim.AdamW, fused=True), 0.95),
    "foreach": (partial(torch.optim.Adam, foreach=True, amsgrad=True), 0.8),
    "SGD": (partial(torch.optim.SGD, momentum=0.9, nesterov=True), 0.9),
    "Adagrad": (torch.optim.Adagrad, 0.9),
    "NAdam": (torch.optim.NAdam, 0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_step_in_backward_with_schedules_groups_and_tied_and_frozen_weights(name):
    optimizer, share = OPTIMIZERS[name]
    assert_holds(partial(Groups, optimizer), batches_of(Weights, 5), share, [STEPPED], exact=True)


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16-mixed"}, {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"}],
    ids=["bf16", "clipping by value"],
)
def test_the_step_in_backward_with(options):
    plain = fit(Weights, batches_of(Weights), **options)
    run = fit(Weights, batches_of(Weights), MemoryBudget("min", exact=True), **options)
    assert STEPPED in run.plan.techniques and max(run.peaks) < 0.95 * max(plain.peaks)
    assert_learns_the_same(run, plain)


class SharesAcrossCheckpoints(Weights):
    def loss(self, x):
        x = self.blocks[0](x)
        for block in (*self.blocks[1:], self.blocks[1]):
            x = checkpoint(block, x, use_reentrant=True)
        return x.square().mean()


class ReadsAWeightLate(Weights):
    def loss(self, x):
        weight = self.blocks[-1].body[1].weight
        x = self.blocks[0](x) @ weight.detach().t() @ weight.data / 100
        return self.blocks[1:](x).square().mean()


@pytest.mark.parametrize(
    "job", [SharesAcrossCheckpoints, ReadsAWeightLate, partial(Weights, torch.optim.Adafactor)]
)
def test_a_weight_is_updated_once_after_its_last_reader_and_whole_if_it_must_be(job):
    run = unmeasured(job, batches_of(Weights), MemoryBudget("min", exact=True))
    assert STEPPED in run.plan.techniques
    assert_learns_the_same(run, unmeasured(job, batches_of(Weights)))


def norm_of(module):
    return float(sum(p.grad.norm() for p in module.parameters() if p.grad is not None))


class Overrides(Weights):
    def on_after_backward(self):
        pass


class ZeroesByHand(Weights):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class HasAnOptimizerHook(Weights):
    def configure_optimizers(self):
        (optimizer := super().configure_optimizers()).register_step_pre_hook(lambda *_: None)
        return optimizer


class Unknown(torch.optim.AdamW):
    pass


class LogsLater(Weights):
    def on_train_batch_end(self, *_):
        if self.global_step == 1000:
            self.log("norm", norm_of(self))


class ReadsInTheStep(Weights):
    def loss(self, x):
        return super().loss(x) * (1 + torch.nn.utils.clip_grad_norm_(self.parameters(), 1e9))


@pytest.mark.parametrize(
    ("job", "options", "why", "releases"),
    [
        (Overrides, {}, "Overrides overrides on_after_backward", True),
        (ZeroesByHand, {}, "optimizer_zero_grad", False),
        (HasAnOptimizerHook, {}, "the optimizer has hooks", True),
        (partial(Weights, Unknown), {}, "Unknown is not known to work weight by weight", True),
        (LogsLater, {}, "LogsLater.on_train_batch_end may read gradients", True),
        (ReadsInTheStep, {}, r"reads a weight's gradient, at .*test_memory_budget.py, line \d+", False),
        (Weights, {"gradient_clip_val": 0.1}, "clipping by norm", True),
        (Weights, {"accumulate_grad_batches": 2}, "accumulated", False),
    ],
)
def test_a_technique_steps_aside_and_says_why(job, options, why, releases):
    batches = batches_of(Weights, rows=96)
    run = unmeasured(job, batches, MemoryBudget("min", exact=True), **options)
    assert re.search(why, why_not(run, STEPPED)) and STEPPED not in run.plan.techniques
    assert any(note.startswith("release") for note in run.plan.notes) != releases
    assert_learns_the_same(run, unmeasured(job, batches, **options))


class HiddenReader(pl.Callback):
    """Its code does not name the gradients."""

    def __init__(self, first_step):
        self.first_step, self.norms = first_step, []

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step >= self.first_step:
            self.norms.append(float(torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9)))


def test_a_read_in_the_first_steps_turns_the_step_in_backward_off_and_a_later_one_raises(monkeypatch):
    prefer_the_step_in_backward(monkeypatch)  # Both ways must fit.
    batches, readers = batches_of(Weights, 5, rows=256), [HiddenReader(step) for step in (2, 2, 4)]
    plain = fit(Weights, batches, extra=readers[:1])
    limit = int(0.69 * max(plain.peaks))
    assert STEPPED in unmeasured(Weights, batches, MemoryBudget(limit, exact=True)).plan.techniques
    run = fit(Weights, batches, MemoryBudget(limit, exact=True), extra=readers[1:2])
    assert readers[1].norms == readers[0].norms and max(run.peaks) <= limit
    assert "test_memory_budget.py" in why_not(run, STEPPED)
    with pytest.raises(PerfkitError, match=r"test_memory_budget.py, line \d+ reads a weight's gradient"):
        unmeasured(Weights, batches, MemoryBudget(limit, exact=True), extra=readers[2:])
    assert "grad" not in vars(nn.Parameter)


# The tiled loss and micro-batches, beside the trainer's other features.


class Manual(Words):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        return {"loss": loss.detach()}


class Frozen(Words):
    def build(self):
        super().build()
        self.embedding.requires_grad_(False)


class ReturnsLogits(Words):
    def training_step(self, words, batch_idx):
        logits = self.logits(words)
        self.log("accuracy", (logits.argmax(-1) == words).float().mean(), batch_size=1)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), words.flatten()), "first": logits[0].detach()}

    def on_train_batch_end(self, outputs, *_):
        self.register_buffer("seen", outputs["first"][:, :7].clone())


RAGGED = [Words.batch(rows, length) for rows, length in ((4, 64), (3, 96), (4, 96), (1, 9), (4, 80))]


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (Words, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Words, {"precision": "bf16-mixed"}),
        (Words, {"batches": RAGGED}),
        (Frozen, {}),
        (Manual, {}),
        (ReturnsLogits, {}),
    ],
    ids=["accumulation and clipping", "bf16", "ragged", "frozen", "manual", "returns logits"],
)
def test_the_tiled_loss_acts_with(job, options):
    batches = (options := dict(options)).pop("batches", None) or batches_of(Words)
    roomy, tight = (0.75, 0.55) if job is ReturnsLogits else (0.6, 0.35)
    _, plain = assert_holds(job, batches, roomy, [TILED], exact=True, **options)
    tolerance = 0.05 if "precision" in options else 1e-4
    assert_holds(job, batches, tight, [TILED], plain=plain, tolerance=tolerance, **options)


def test_the_tiles_of_a_large_projection_grow_where_there_is_room():
    class Wide(Words):
        def build(self):
            self.embedding, self.blocks = nn.Embedding(WORDS, 128), nn.Identity()
            self.head = nn.Linear(128, 8000, bias=False)

    make_job, batches = partial(Wide, torch.optim.SGD), batches_of(Words, 2, rows=1, length=512)
    roomy, tight = (assert_holds(make_job, batches, share, [TILED])[0] for share in (0.35, 0.225))
    assert roomy.plan.mix.tiled_loss.tiles < tight.plan.mix.tiled_loss.tiles


def test_microbatches_act_with_accumulation_clipping_and_a_short_batch():
    batches = [*batches_of(Forecaster), Forecaster.batch(rows=5)]
    assert_holds(Forecaster, batches, 0.5, [SPLIT], accumulate_grad_batches=2, gradient_clip_val=0.01)


def test_microbatches_step_aside_where_samples_meet_from_a_later_step_on():
    class Normalises(Forecaster):
        def loss(self, x):
            hidden = self.lstm(x[:, :-1])[0]
            hidden = hidden - hidden.mean(0) if self.global_step > 1 else hidden
            return F.mse_loss(self.head(hidden), x[:, 1:])

    batches = batches_of(Forecaster)
    plain = fit(Normalises, batches)
    with pytest.warns(perfkit.PerfkitWarning, match="microbatches could lower it, but"):
        run = fit(Normalises, batches, MemoryBudget(max(plain.peaks) // 2))
    assert [SPLIT in plan.techniques for plan in run.plans] == [True, False]
    assert_learns_the_same(run, plain, 1e-4)


def test_casts_of_frozen_weights_are_counted_apart_and_made_again():
    class Adapted(Weights):
        def build(self):
            super().build()
            self.first = nn.Linear(128, 128)
            self.blocks.requires_grad_(False)

        def loss(self, x):
            return super().loss(self.first(x))

    run, _ = assert_holds(Adapted, batches_of(Weights, rows=8), 0.85, ["recompute"], precision="bf16-mixed")
    assert run.plan.plain_parts["casts of frozen weights"] == pytest.approx(1.5 * 2**20, rel=0.1)
    assert any("_to_copy" in key for key in run.plan.checkpointing.recompute)


@pytest.mark.parametrize(("job", "share", "uses"), [(Words, 0.3, TILED), (Weights, 0.85, STEPPED)])
def test_a_resumed_fit_holds_the_limit_and_a_stored_plan_serves_again(job, share, uses, tmp_path):
    batches = batches_of(job, 3)
    limit = int(share * max(fit(job, batches).peaks))
    first = fit(job, batches, MemoryBudget(limit))
    first.trainer.save_checkpoint(path := tmp_path / "first.ckpt")
    resumed = fit(job, batches, MemoryBudget(limit), ckpt_path=path, max_epochs=2)
    assert uses in resumed.plan.techniques and max(resumed.peaks) <= limit
    tolerance = 0.0 if resumed.plan.exactness == "bit-identical" else 1e-4
    assert_learns_the_same(resumed, unmeasured(job, batches, ckpt_path=path, max_epochs=2), tolerance)
    first.plan.save(tmp_path / "memory.json")
    again = fit(job, batches, MemoryBudget(plan=tmp_path / "memory.json"))
    assert isinstance(perfkit.load_plan(tmp_path / "memory.json"), MemoryPlan) and again.plan == first.plan
    assert max(again.peaks) <= limit
    assert_learns_the_same(again, first)


def test_a_stored_plan_whose_technique_cannot_serve_is_refused():
    plan = unmeasured(Weights, batches_of(Weights, 1), MemoryBudget("min")).plan
    with pytest.raises(PerfkitError, match="uses step_in_backward, but clipping by norm"):
        unmeasured(Weights, batches_of(Weights, 1), MemoryBudget(plan=plan), gradient_clip_val=1.0)


def test_validation_stays_under_the_limit():
    class Validates(Words):
        def on_validation_batch_start(self, batch, batch_idx):
            self.meters = [MemoryMeter(self, self.trainer.optimizers, batch)]
            self.meters[0].start()

        def validation_step(self, words, batch_idx):
            self.log("validation", self.loss(words), batch_size=1)

        def on_validation_batch_end(self, *_):
            peaks.append(self.meters.pop().stop().peak_bytes["cpu"])

    peaks, batches, validation = [], batches_of(Words, 2), batches_of(Words, 1, rows=6)
    run, plain = assert_holds(Validates, batches, 0.3, [TILED], validation=validation)
    assert len(peaks) == 4 and max(peaks[2:]) <= run.plan.limit_bytes < min(peaks[:2])
    torch.testing.assert_close(run.trainer.callback_metrics, plain.trainer.callback_metrics)


def test_dry_runs_leave_no_trace_in_the_users_lists_and_logs():
    def noting(seen):
        count = 0

        class Notes(Words):
            def loss(self, words):
                nonlocal count
                count += 1
                seen.append(count)
                return super().loss(words) * count

        return Notes

    seen, batches = [], batches_of(Words)
    run = fit(noting(seen), batches, MemoryBudget("3MiB"))
    assert seen == [1, 2, 3, 4] and TILED in run.plan.techniques
    assert_learns_the_same(run, unmeasured(noting([]), batches), 1e-4)


def test_a_step_that_cannot_be_undone_gets_recompute_from_the_real_steps():
    def taking(factors):
        class Takes(Activations):
            def loss(self, x):
                return super().loss(x) * next(factors)

        return Takes

    batches = batches_of(Activations)
    plain = fit(taking(iter(range(1, 9))), batches)
    run = fit(taking(iter(range(1, 9))), batches, MemoryBudget(limit := max(plain.peaks) * 6 // 10))
    assert "iterator" in why_not(run, TILED) and max(run.peaks) <= limit
    assert_learns_the_same(run, plain)


def test_the_batch_size_search_runs_under_the_budget(tmp_path):
    class Loads(Words):
        batch_size = 1

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randint(WORDS, (64, 96)), self.batch_size)

    budget = MemoryBudget("5MiB", exact=True)
    trainer = pl.Trainer(
        callbacks=[budget], logger=False, default_root_dir=tmp_path, enable_progress_bar=False
    )
    found = pl.tuner.Tuner(trainer).scale_batch_size(Loads(), init_val=1, steps_per_trial=1)
    assert found == 4  # Plain training takes 4.5 MiB for 2 rows.


@pytest.mark.skipif(why_too_old(COMPILED_CHECKPOINTING) is not None, reason="needs torch 2.10")
def test_compiled_code_gets_recompute_and_the_plan_says_why_no_more():
    class Compiled(Activations):
        def build(self):
            super().build()
            self.blocks[0].compile(backend="aot_eager")

    run, _ = assert_holds(Compiled, batches_of(Activations, 3), 0.75, ["recompute"])
    assert why_not(run, TILED).endswith("the model is compiled")


def test_verify_compares_with_plain_training(capsys):
    unmeasured(
        Words, batches_of(Words, 1), MemoryBudget("5MiB", exact=True, verify=True), enable_progress_bar=True
    )
    printed = capsys.readouterr().out
    assert "Largest gradient difference: 0\n" in printed
    assert float(re.search(r"Memory cut: +([\d.]+)%", printed)[1]) > 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_memory": 20}, "ambiguous"),
        ({"max_memory": 0.5}, "ambiguous"),
        ({"max_memory": "lots"}, "not a size"),
        ({"exact": "yes"}, "truth value"),
        ({"max_memory": "1GiB", "plan": "memory.json"}, "Give only one"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(PerfkitError, match=words):
        MemoryBudget(**arguments)


def test_two_budgets_are_refused():
    with pytest.raises(PerfkitError, match="both ActivationCheckpointing and MemoryBudget"):
        unmeasured(Words, batches_of(Words, 1), MemoryBudget(), extra=[perfkit.ActivationCheckpointing()])


class CentresTheBatch(Activations):
    def loss(self, x):
        return self.blocks(x - x.mean(0)).square().mean()


@pytest.mark.parametrize("job", [Activations, CentresTheBatch])
def test_an_error_that_planning_has_caught_holds_no_gradient(job):
    gradients = []

    class Notes(job):
        def on_train_batch_start(self, *_):
            gradients.extend(
                weakref.ref(weight.grad) for weight in self.parameters() if weight.grad is not None
            )

    # The long ones have longer rows, or the first plan's micro-batches could serve them too.
    short, long = batches_of(job, 2, rows=4, length=128), batches_of(job, 2, rows=8, length=256)
    limit = int(0.7 * max(fit(job, short).peaks))
    with without_collecting(), warnings.catch_warnings(action="ignore"):
        run = fit(Notes, short + long, MemoryBudget(limit))
        assert len(run.plans) > 1 and gradients and not any(gradient() is not None for gradient in gradients)


@pytest.mark.parametrize(
    ("job", "limit", "exact"),
    [(Activations, None, False), (Activations, "min", False), (Words, "min", False), (Words, "min", True)],
)
def test_no_earlier_batch_or_activation_stays_in_memory(job, limit, exact):
    alive, counts = weakref.WeakSet(), []

    class Notes(job):
        def loss(self, batch):
            alive.add(batch.untyped_storage())
            with self.blocks.register_forward_hook(lambda *call: alive.add(call[2].untyped_storage())):
                return super().loss(batch)

        def transfer_batch_to_device(self, batch, *_):
            alive.add((copy := batch.clone()).untyped_storage())
            return copy

        def on_train_batch_end(self, *_):
            counts.append(len(alive))

    with without_collecting():
        unmeasured(Notes, batches_of(job), MemoryBudget(limit, exact=exact))
    assert counts == [1] * 4  # the step's own batch


def test_tiled_logits_that_the_step_returns_count_until_the_update():
    batches = batches_of(Returns)
    run, _ = assert_holds(Returns, batches, 0.41, ["tiled_loss"])
    assert max(run.peaks) == pytest.approx(run.plan.peak_bytes, rel=0.05)
