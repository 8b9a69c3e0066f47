"""Finds the fastest mix of techniques that fits, in dry runs that themselves stay under the limit.

    survey of a few rows ─▶ trace the leanest form that is safe ─▶ estimate every mix ─▶ the best
                                              ▲                                          │
                                              ╰────── unless its own form was traced ────╯

A form is what changes the traced ops: the size of a micro-batch, and how much of the loss is tiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfkit.core.trees import shapes_in
from perfkit.formats.memory_plan import Mix, Technique, TiledLoss
from perfkit.measure.cold_steps import cudnn_searches, starts_cold
from perfkit.measure.memory import trainable_bytes
from perfkit.memory.controller import Controller
from perfkit.memory.dry_runs import MOST_MICROBATCHES, LeanDryRun, had_backward, survey_of
from perfkit.memory.growth import growth
from perfkit.memory.loss_observer import LossObserver
from perfkit.memory.mix_estimates import (
    TILED_AFTER_PROJECTION,
    TILED_WITH_PROJECTION,
    UNTILED,
    Form,
    MixEstimate,
    MixEstimates,
    form_of,
)
from perfkit.memory.techniques.obstacles import obstacles_in, why_gradients_stay, why_not_offloaded
from perfkit.memory.techniques.offload import host_link
from perfkit.memory.techniques.step_in_backward import StepInBackward
from perfkit.microbatch.obstacles import obstacle_in
from perfkit.microbatch.one_device import MicrobatchRunner
from perfkit.microbatch.units import Units
from perfkit.trainer.batches import evident_batch_size

_PRICE_OF_ROUNDING = 0.03  # as a share of the step's time
_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, MOST_MICROBATCHES)
_FEWER_TILES, _TILES, _MORE_TILES = 8, 16, 32  # More take less memory, and make slower products.
_WORTH_A_TRACE_MS = 1.0  # in each step
_MOST_TRACES, _MOST_PLANNERS = 5, 8
_ALIKE = 1.01  # Under "min", peaks this close count as equal.
_GUESS_MARGIN = 1.25
_NEEDS_ALL_ROWS = "the step fails on a part of the batch"
_NOT_EXACT = "exact=True allows only bit-identical techniques"


class NoBackward(Exception):
    """This batch has no backward pass, so it teaches nothing."""


@dataclass(frozen=True)
class MixChoice:
    """A mix, with the controller that has traced its form. Where none `fits`, it is the leanest."""

    estimate: MixEstimate
    controller: Controller
    fits: bool


class MixSearch:
    """One search, for one model state. It keeps its traces, so that choosing again is quick."""

    def __init__(
        self,
        trainer: Any,
        dry_run: LeanDryRun,
        make_controller: Callable[[], Controller],
        exact: bool,
        barred: Mapping[Technique, str],
    ) -> None:
        self._trainer, self._make_controller, self._exact = trainer, make_controller, exact
        module, first = trainer.lightning_module, make_controller()
        self._controllers: dict[Form, Controller] = {}
        self.obstacles: dict[Technique, str] = {**obstacles_in(trainer), **barred}
        self.runner, self._shapes = MicrobatchRunner(trainer), shapes_in(dry_run.batch)
        rows = evident_batch_size(dry_run.batch, trainer)
        # FSDP takes a weight away between its forward and its backward.
        self._top_level = TILED_AFTER_PROJECTION if first.cache.paths.sharded_units else TILED_WITH_PROJECTION
        tiles = None if "tiled_loss" in self.obstacles else self._top_level == TILED_WITH_PROJECTION
        self.survey, self._surveyed_share = survey_of(dry_run, rows, exact, tiles)
        if not self.survey.has_backward:
            raise NoBackward
        sparse = first.context.sparse_gradients
        assert sparse is not None
        sparse.learn(self.survey.sparse_gradients, self._surveyed_share, dry_run.batch)
        self._room, self._is_least = first.headroom_for(dry_run.batch), first.budget.least
        self._sites, self._tiles = self.survey.loss_sites(), _MORE_TILES if self._is_least else _TILES
        self._note_obstacles(rows)
        trainable = trainable_bytes(module, sparse.sizes())
        self.estimates = MixEstimates(rows or 1, trainable, why_gradients_stay(trainer) is not None)
        row_bytes = self.survey.bytes_for_one_of(Units(module).by_name) / self._surveyed_share / (rows or 1)
        self.estimates.analysis_bytes = int(2 * row_bytes)  # It runs on two rows.
        self._may_offload = self._look_at_the_host()
        if "step_in_backward" not in self.obstacles or self._may_offload:
            self.estimates.updates = StepInBackward(trainer.optimizers[0], self.survey.late_weights)
        self._shards = self.must_release = False
        self._known: dict[str, MixEstimate] = {}

    def _look_at_the_host(self) -> bool:
        """Measures the link and the room there. Returns whether the optimizer's state can be offloaded."""
        state = self.estimates.state_bytes = self._room.costs.optimizer_state.total()
        link = self.estimates.link = host_link(self._trainer)
        if link is None or not state or "offload" in self.obstacles:
            return False
        if why := why_not_offloaded(self._trainer, state, link.room_bytes):
            self.obstacles["offload"] = why
        return why is None

    def shard(self, own_share: float) -> None:
        """From now on, each mix counts only that share of the optimizer's state."""
        self._shards, self.estimates.own_share = True, own_share

    def take_analysis_from(self, earlier: MixSearch) -> None:
        """Takes over what a search on a smaller batch found of micro-batches, if two rows no longer fit."""
        findings, fits = earlier.runner.findings, self.estimates.analysis_bytes < 0.9 * self._room.tightest()
        if not fits and findings.reason is None and "microbatches" not in self.obstacles:
            tail_bytes = findings.tail_bytes * max(1.0, growth(self._shapes, earlier._shapes).linear)
            self.runner, self.estimates.analysis_bytes = earlier.runner, 0
            self.estimates.findings = self.runner.findings = replace(findings, tail_bytes=int(tail_bytes))

    def _note_obstacles(self, rows: int | None) -> None:
        survey, note = self.survey, self.obstacles.setdefault
        if survey.gradient_reader:
            for technique in ("release_gradients", "step_in_backward"):
                note(technique, f"the step reads a weight's gradient, at {survey.gradient_reader}")
        if survey.compiles:
            note("tiled_loss", "the step runs compiled code")
        if not self._sites:
            note("tiled_loss", survey.why_no_loss_site())
        why = _NOT_EXACT if self._exact else obstacle_in(self._trainer)
        why = why or ("the step communicates with other ranks" if survey.communicates else None)
        why = why or ("the step runs compiled code" if survey.compiles else None)
        why = why or (_NEEDS_ALL_ROWS if rows and rows > 2 and self._surveyed_share == 1 else None)
        if why := why or (None if rows and rows > 1 else "the batch does not have several evident rows"):
            note("microbatches", why)

    # Choosing.

    def choose(self, dry_run: LeanDryRun, slack: float = 1.0, only: Mix | None = None) -> MixChoice:
        """`slack` is the share of the activations' room to aim at. `only` skips the search."""
        if only is not None:
            self._tiles = only.tiled_loss.tiles if only.tiled_loss else self._tiles
            only = only.model_copy(update={"shard_optimizer": self._shards})
            self.try_out(dry_run, only)
        if only is not None and not self.obstacles.keys() & only.techniques:
            if form_of(only) not in self._controllers:
                self._trace(dry_run, only)
            estimate = self._estimate(only)
            if self._is_least or estimate.recompute_ms(slack) is not None:
                return MixChoice(estimate, self._controllers[form_of(only)], True)
        if not self._controllers:
            self._trace_first(dry_run)
        while True:
            fitting = None if self._is_least else self._fastest(slack)
            if fitting is None and self._sites and self._tiles < _MORE_TILES and not self.survey.communicates:
                self._change_tiles(_MORE_TILES)
                self._trace_first(dry_run)
                continue
            best = fitting or self._leanest()
            if best.mix.microbatch_rows and self.estimates.findings is None:
                self._analyse_or_trace_whole(dry_run, best, is_last_resort=fitting is None)
            elif not best.is_traced:
                self._trace(dry_run, best.mix)
            elif fitting is not None and self._gains_from_fewer_tiles(best, slack):
                self._change_tiles(_FEWER_TILES)
                self._trace(dry_run, self._mix(*form_of(best.mix)))
            else:
                return MixChoice(
                    best, self._controllers[form_of(best.mix)], self._is_least or fitting is not None
                )

    def _gains_from_fewer_tiles(self, best: MixEstimate, slack: float) -> bool:
        may_change = self._tiles == _TILES and not self.survey.communicates
        return may_change and best.ms_saved_by_half_the_tiles(slack) > _WORTH_A_TRACE_MS

    def _change_tiles(self, tiles: int) -> None:
        self._tiles, self._controllers, self.estimates.traces, self._known = tiles, {}, {}, {}

    def try_out(self, dry_run: LeanDryRun, mix: Mix) -> None:
        """Adds to `obstacles` what stands in the way of a mix from another run."""
        if mix.offload and not self._may_offload:
            self.obstacles.setdefault("offload", "the weights are in host memory")
        if mix.microbatch_rows:
            self._analyse(dry_run)
            if self.estimates.findings and self.estimates.findings.draws and not mix.other_draws:
                self.obstacles.setdefault("microbatches", "the layers now draw random numbers")

    def for_the_curve(self) -> list[MixEstimate]:
        """Returns the mixes that are known to work. Recompute is planned for the leanest unsplit one."""
        known = [e for e in self.candidates() if self.estimates.findings or not e.mix.microbatch_rows]
        whole = [each for each in known if not each.mix.microbatch_rows]
        _ = whole and whole[-1].planner
        return [each for each in known if not each.mix.other_draws]

    def without_step_in_backward(self, choice: MixChoice, slack: float) -> MixChoice | None:
        """Returns the same mix with the optimizer's usual step, if that fits too."""
        estimate = self._estimate(choice.estimate.mix.model_copy(update={"step_in_backward": False}))
        fits = not self._is_least and estimate.recompute_ms(slack) is not None
        return MixChoice(estimate, choice.controller, True) if fits else None

    def _cost(self, estimate: MixEstimate) -> float:
        """Returns the time that a mix adds before recompute, plus a price on rounding and each technique."""
        rounds = estimate.mix.exactness != "bit-identical"
        price = (
            rounds * _PRICE_OF_ROUNDING + 1e-4 * len(estimate.mix.techniques)
        ) * self.estimates.plain_step_ms
        return sum(estimate.added_ms.values()) + price

    def _fastest(self, slack: float) -> MixEstimate | None:
        candidates, solved = self.candidates(), 0
        fitting = [each for each in candidates if each.fits(each.plain_peaks, slack)]
        for other_draws in (False, True):
            best = min((e for e in fitting if e.mix.other_draws == other_draws), key=self._cost, default=None)
            least = math.inf if best is None else self._cost(best)
            for each in sorted(self._worth_solving(candidates, fitting, other_draws), key=self._cost):
                if self._cost(each) < least and (solved < _MOST_PLANNERS or best is None):
                    solved += each.fits(each.floor_peaks)
                    if (ms := each.recompute_ms(slack)) is not None and self._cost(each) + ms < least:
                        best, least = each, self._cost(each) + ms
            if best is not None:
                return best
        return None

    def _worth_solving(
        self, candidates: list[MixEstimate], fitting: list[MixEstimate], other_draws: bool
    ) -> Iterator[MixEstimate]:
        """Yields the mixes that need recompute, with only the smallest micro-batches that do."""
        own = [each for each in candidates if each.mix.other_draws == other_draws and each not in fitting]
        releases = "release_gradients" not in self.obstacles  # which costs nothing
        yield from (
            each for each in own if not each.mix.microbatch_rows and each.mix.release_gradients == releases
        )
        for level in self._levels():
            yield from [each for each in own if each.mix.microbatch_rows and form_of(each.mix)[1] == level][
                -3 * (1 + self._may_offload) :
            ]

    def _leanest(self) -> MixEstimate:
        """Under "min" it draws plain training's masks. As a last resort, it need not."""
        candidates = [each for each in self.candidates() if not (self._is_least and each.mix.other_draws)]
        peaks: dict[MixEstimate, int] = {}
        for each in sorted(
            candidates,
            key=lambda each: (each.whole_peak(each.floor_peaks), each.whole_peak(each.plain_peaks)),
        )[:_MOST_PLANNERS]:
            if each.whole_peak(each.floor_peaks) <= _ALIKE * min(peaks.values(), default=math.inf):
                peaks[each] = each.whole_peak(each.peaks_of(each.planner.least))
        alike = (
            each
            for each, peak in peaks.items()
            if peak <= (_ALIKE if self._is_least else 1) * min(peaks.values())
        )
        return min(alike, key=lambda each: self._cost(each) + each.planner.least.ms * each.count)

    def candidates(self) -> list[MixEstimate]:
        """Returns the mixes that can be estimated and traced. Of each form, the leanest is last."""
        # Ranks that communicate must make as many traces, so they make one.
        is_settled = len(self._controllers) >= _MOST_TRACES or self.survey.communicates
        forms = [(rows, level) for rows in self._sizes() for level in self._levels()]
        whole = (None, self._levels()[-1])  # It is there to fall back on.
        forms = (
            [form for form in forms if form in self._controllers or form == whole] if is_settled else forms
        )
        found = []
        for rows, level in forms:
            if level > max(traced for _, traced in self._controllers) or (
                rows and "microbatches" in self.obstacles
            ):
                continue
            mix = self._mix(rows, level)
            if mix.release_gradients and not rows and not self.must_release:
                found.append(mix.model_copy(update={"release_gradients": False}))
            found.append(mix)
            if not rows and "step_in_backward" not in self.obstacles:
                found.append(mix.model_copy(update={"step_in_backward": True}))
        found += [mix.model_copy(update={"offload": True}) for mix in found] * self._may_offload
        return [self._estimate(mix) for mix in found]

    def _sizes(self) -> list[int | None]:
        rows, findings = self.estimates.rows, self.estimates.findings
        sizes = {max(math.ceil(rows / count), findings.least_rows if findings else 1) for count in _COUNTS}
        return [None, *([] if "microbatches" in self.obstacles else sorted(sizes - {rows}, reverse=True))]

    def _levels(self) -> list[int]:
        most = TILED_AFTER_PROJECTION if self._exact else self._top_level
        return [UNTILED] if "tiled_loss" in self.obstacles else list(range(most + 1))

    def _mix(self, rows: int | None, level: int) -> Mix:
        findings, loss = self.estimates.findings, None
        if level != UNTILED:
            whole = level == TILED_WITH_PROJECTION
            loss = TiledLoss(
                projections=self._sites,
                includes_projection=whole,
                rounds=whole or self.survey.has_rounded,
                tiles=self._tiles,
                fused=whole and self.survey.can_fuse,
            )
        return Mix(
            release_gradients="release_gradients" not in self.obstacles,
            tiled_loss=loss,
            microbatch_rows=rows,
            other_draws=bool(rows and findings and findings.draws),
            shard_optimizer=self._shards,
        )

    def _estimate(self, mix: Mix) -> MixEstimate:
        key = mix.model_dump_json()
        if key not in self._known:
            self._known[key] = self.estimates.of(mix)
        return self._known[key]

    # Dry runs.

    def _trace_first(self, dry_run: LeanDryRun) -> None:
        """Traces the plain step if it surely fits, and else the leanest loss on as many rows as surely do."""
        rows, level = self.estimates.rows, self._levels()[-1]
        sizes = [size for size in self._sizes() if size is None or size >= self._surveyed_share * rows]
        may_need_more_tiles = level != UNTILED and self._tiles < _MORE_TILES and not self.survey.communicates
        if sizes == [None] and may_need_more_tiles and self._surveyed_share < 1:
            sizes.append(round(self._surveyed_share * rows))  # only to estimate the whole batch
        size = next((size for size in sizes if self.surely_fits(size, level)), sizes[-1])
        self._trace(dry_run, self._mix(size, UNTILED if self.surely_fits() else level))

    def surely_fits(self, size: int | None = None, level: int = UNTILED) -> bool:
        """Whether the survey shows that this form fits with no other technique."""
        share = (size or self.estimates.rows) / self.estimates.rows / self._surveyed_share
        free = 0 if self._is_least else self._room.tightest() / _GUESS_MARGIN
        return self.survey.peak_guess(share, level != UNTILED) < free

    def _analyse_or_trace_whole(self, dry_run: LeanDryRun, best: MixEstimate, is_last_resort: bool) -> None:
        """Where even the analysis would pass the limit, the whole batch's estimate may just be too high."""
        sizes = (dict.fromkeys(best.devices, n * self.estimates.analysis_bytes) for n in range(3))
        nothing, once, twice = sizes
        whole = self._estimate(self._mix(None, self._levels()[-1]))
        if not self._is_least and not best.fits(once) and not whole.is_traced and whole.fits(nothing):
            self._trace(dry_run, whole.mix)
        else:
            self._analyse(dry_run, may_use_four_rows=is_last_resort or best.fits(twice))

    def _analyse(self, dry_run: LeanDryRun, may_use_four_rows: bool = True) -> None:
        if self.estimates.findings is None and "microbatches" not in self.obstacles:
            with dry_run.outer_state_restored():
                self.estimates.findings = findings = self.runner.analyse(
                    dry_run.on, dry_run.batch, may_use_four_rows
                )
            self.estimates.analysis_bytes *= findings.least_rows
            if findings.reason is not None:
                self.obstacles["microbatches"] = findings.reason
            self._known = {key: each for key, each in self._known.items() if not each.mix.microbatch_rows}

    def _trace(self, dry_run: LeanDryRun, mix: Mix) -> None:
        controller, run = self._make_controller(), dry_run.under(mix)
        model = controller.context.model
        is_cold = (starts_cold(model) and not self._controllers) or cudnn_searches(model)
        for _ in range(1 + is_cold):
            controller.cache.checks.exact.clear()
            step = controller.traced_step(run.batch, is_lean=True)
            observer = LossObserver(step, mix.tiled_loss)
            run.run_with(step, observer.projections)
        if not had_backward(step):
            raise NoBackward
        observer.add_to(trace := controller.trace_of(step))
        self._controllers[form_of(mix)], self.estimates.traces[form_of(mix)] = controller, trace
        self._known = {key: each for key, each in self._known.items() if each.is_traced}
