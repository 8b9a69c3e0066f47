"""`PlacementTuner` under `PipelineStrategy`, on real ranks. Made-up times decide which split is fastest."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger

from perfkit import ActivationCheckpointing, PlacementTuner, StepProfiler, load_plan
from perfkit.formats.device_graph import Channel
from perfkit.pipeline import measuring
from perfkit.pipeline.planning import split_proposer
from perfkit.pipeline.planning.schedules import OTHER_SCHEDULES
from perfkit.tuning import step_timer
from tests.pipeline.models import Gpt2, Mlp
from tests.pipeline.support import Launch, assert_matches, piped, plain
from tests.tuning.support import MadeUpTime, trials_of

pytestmark = pytest.mark.slow
two = Launch(2)
LOPSIDED = ["blocks.7"]


class Deep(Mlp):
    depth, samples, batch_size = 8, 4, 4


class Pace(Callback):
    """Each block takes a millisecond on its rank, times `slowdown(rank, batch)`."""

    def __init__(self, patch, slowdown=lambda rank, batch: 1):
        self.clock, self.slowdown, self.cuts = MadeUpTime(patch), slowdown, []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        pipeline = trainer.strategy.pipeline
        cut = int(pipeline.stages.split[0].split(".")[1]) if pipeline.stages.split[0] != "head" else 8
        stage_ms = [
            (n + 0.1) * self.slowdown(rank, trainer.global_step) for rank, n in enumerate((cut, 8 - cut))
        ]
        pipeline.last_step = pipeline.last_step._replace(stage_ms=stage_ms)
        self.clock.pass_ms(max(stage_ms) + min(stage_ms) / 4)
        self.cuts.append(cut)


def misjudged_costs(*arguments, measure=measuring.measure_costs):
    """The blocks cost the same, but the simulator takes the last for four times the first."""
    costs = measure(*arguments)
    times = (
        np.broadcast_to([*np.linspace(0.01, 0.04, 8), 0.002], costs.times_ms.shape) * 4 / costs.microbatches
    )
    machine = dataclasses.replace(costs.machine, update_ms_per_byte=[0, 0], link=Channel(bandwidth=1000))
    return dataclasses.replace(costs, times_ms=times, machine=machine, overhead_ms=0)


def paced(steps, slowdown=lambda rank, batch: 1, callbacks=(), **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perfkit.report.placement_picture.placement_svg", str)  # It is slow.
        patch.setattr(measuring, "measure_costs", misjudged_costs)
        patch.setitem(OTHER_SCHEDULES, "1f1b", ())  # The made-up times know of none.
        pace, tuner = Pace(patch, slowdown), PlacementTuner(steps_per_trial=1)
        result = piped(Deep, LOPSIDED, callbacks=[tuner, pace, *callbacks], max_epochs=steps, **options)
    return result, pace.cuts, tuner.state.rows


def tuner_warnings(result):
    return [warning for warning in result.warnings if "Tuner" in warning]


@two.case
def drifts():
    return paced(
        52, lambda rank, batch: 3 if rank == 1 and batch >= 24 else 1, logger=CSVLogger("logs", version=0)
    )


def test_it_mends_a_lopsided_split_and_again_when_a_rank_slows():
    (result, cuts, rows), (other, other_cuts, _) = two[drifts]
    assert cuts == other_cuts and cuts[0] == 7 and set(cuts[22:30]) == {4} and cuts[-1] in (6, 7)
    assert_matches([result, other], plain(Deep, max_epochs=52))
    won = [row for row in rows if row.result == "won"]
    assert [row.round for row in won] == [1, 2] and not tuner_warnings(result)
    assert all(row.predicted_ms == pytest.approx(row.measured_ms, rel=0.15) for row in won)


class Saves(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.save_checkpoint("trying.ckpt")

    def on_train_end(self, trainer, model):
        trainer.save_checkpoint("settled.ckpt")


@two.case
def resumes():
    whole = paced(24, callbacks=[Saves()])
    logger = CSVLogger("resumed", version=0)
    runs = whole, paced(24, ckpt_path="trying.ckpt"), paced(26, ckpt_path="settled.ckpt", logger=logger)
    torch.distributed.barrier()
    winner = Path(logger.log_dir, "plans/placement.json")
    return *runs, load_plan(winner).split, piped(Deep, winner, max_epochs=1).split


def test_a_resumed_run_goes_on_and_the_winner_is_ready_for_the_next():
    whole, in_a_trial, settled, logged, next_run = two[resumes][0]
    assert in_a_trial[1][0] == whole[1][3] != 7 and in_a_trial[1][-1] == 4
    assert [row.role for row in in_a_trial[2]].count("start") == 1
    assert settled[1] == [4, 4] and settled[2] == whole[2]
    assert logged == next_run == settled[0].split and logged[0].startswith("blocks.4")


@two.case
def lacks_room():
    class Tight(Callback):
        """Rank 1 has room for the start's stage with its margin, and for half of the model without."""

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            pipeline = trainer.strategy.pipeline
            if pipeline.stages is None:
                pipeline.plan(batch, batch_idx)
            costs = pipeline.costs(batch)
            half = next(cut for cut in costs.cuts if cut.startswith("blocks.4"))
            room = [2**30, costs.predict([half]).peak_bytes[1]]
            pipeline._costs[4] = dataclasses.replace(
                costs, machine=dataclasses.replace(costs.machine, capacity_bytes=room)
            )

    return paced(14, callbacks=[Tight()])


def test_only_splits_that_fit_with_a_margin_are_tried():
    _, cuts, _ = two[lacks_room][0]
    assert 4 < min(cuts) < 7


class Decoder(Gpt2):
    samples, batch_size = 28, 4


REAL = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


@two.case
def real_steps():
    logger = CSVLogger("real", version=0)
    callbacks = [PlacementTuner(2, steps_per_trial=1), StepProfiler(), ActivationCheckpointing(budget="min")]
    result = piped(Decoder, ["net.transformer.h.3"], 2, callbacks=callbacks, logger=logger, **REAL)
    return result, trials_of(logger)


def test_a_tied_decoder_trains_as_untuned_through_every_move():
    (result, rows), (other, _) = two[real_steps]
    assert len({row["placement"] for row in rows}) > 1 and not tuner_warnings(result)
    assert all(float(row["predicted_ms"]) > 0 and float(row["measured_ms"]) > 0 for row in rows)
    assert_matches([result, other], plain(Decoder, **REAL))


@two.case
def interleaved():
    tuner = PlacementTuner(1, steps_per_trial=1)
    split = ["blocks.5", "blocks.6", "blocks.7"]
    return piped(Deep, split, schedule="interleaved", callbacks=[tuner], max_epochs=5), tuner.state.rows


def test_several_stages_a_rank():
    (result, rows), (other, _) = two[interleaved]
    assert len({row.placement for row in rows}) == 2 and not tuner_warnings(result)
    assert_matches([result, other], plain(Deep, max_epochs=5))


def with_fault(owner, name, ranks):
    def broken(*_, **__):
        raise ValueError(f"{name} is broken")

    with pytest.MonkeyPatch.context() as patch:
        if int(os.environ["RANK"]) in ranks:
            patch.setattr(owner, name, broken)
        return piped(Deep, LOPSIDED, callbacks=[PlacementTuner(steps_per_trial=1)], max_epochs=4)


@two.case
def faults():
    return [
        with_fault(split_proposer, "least_squares", [0]),
        with_fault(step_timer, "_step_of", [1]),
        with_fault(measuring, "_evened_out", [0, 1]),
    ]


def test_a_fault_in_deciding_timing_or_measuring_stops_the_tuning_on_all_ranks_and_not_the_training():
    expected = plain(Deep, max_epochs=4)
    for results in zip(*two[faults], strict=True):
        (warning,) = tuner_warnings(results[0])
        assert "stopped tuning" in warning and "is broken" in warning
        assert_matches(results, expected)


@two.case
def fails_to_move():
    class Breaks(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.strategy.pipeline.move_to = None

    with pytest.raises(TypeError) as caught:
        paced(4, callbacks=[Breaks()])
    return str(caught.value)


def test_a_fault_in_a_move_ends_the_job_since_weights_may_be_astray():
    assert all("not callable" in message for message in two[fails_to_move])


class Waits(Pace):
    """Steps take what the schedule's waits would make of equal stages."""

    def on_before_optimizer_step(self, trainer, model, optimizer):
        pipeline = trainer.strategy.pipeline
        count, name = pipeline.stages.schedule.microbatches, pipeline.stages.schedule.name
        pipeline.last_step = pipeline.last_step._replace(stage_ms=[4.0, 4.0])
        self.clock.pass_ms(4 * (1 + (0.3 if name == "zero-bubble" else 1) / count))
        self.cuts.append((count, name))


class Wide(Deep):
    samples, batch_size = 8, 8


class Normalised(Wide):
    def build(self):
        super().build()
        self.blocks[0].append(torch.nn.BatchNorm1d(self.width))


def varied(kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "measure_costs", misjudged_costs)
        waits, tuner = Waits(patch), PlacementTuner(steps_per_trial=1)
        result = piped(kind, ["blocks.4"], 2, callbacks=[tuner, waits], max_epochs=20)
    return result, waits.cuts, tuner.plan


two.add("counts", varied, Wide)
two.add("fixed count", varied, Normalised)


@pytest.mark.parametrize(("name", "kind", "count"), [("counts", Wide, 4), ("fixed count", Normalised, 2)])
def test_it_tries_the_counts_and_schedules_that_learn_the_same(name, kind, count):
    (first, ran, plan), (second, *_) = two[name]
    assert_matches([first, second], plain(kind, None if kind is Wide else 2, max_epochs=20))
    assert ran[0] == (2, "1f1b") and ran[-1] == (plan.microbatches, plan.schedule) == (count, "zero-bubble")
    assert max(ran)[0] == count
