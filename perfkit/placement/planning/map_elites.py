"""MAP-Elites (Mouret and Clune, 2015): keeps the best placement of each kind, and breeds from them all."""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from perfkit.formats.run_config import Period
from perfkit.placement.planning import variation
from perfkit.placement.planning.search import Archive, Elite, Niche, Optimizer, Search, Space
from perfkit.placement.planning.variation import Rate, ZoneEnd, chosen

FULL_RANGE = -1
_CHILDREN_AT_ONCE = 16  # Fixed, so that results do not depend on the number of cores.


def _check_size(size: int) -> int:
    if size < 1 and size != FULL_RANGE:
        raise ValueError("a dimension's size is positive, or -1 for its full range")
    return size


def _check_axes(axes: list[int]) -> list[int]:
    if len(set(axes)) < len(axes):
        raise ValueError("an axis is given twice")
    return axes


Size = Annotated[int, Field(le=10_000), AfterValidator(_check_size)]
Axes = Annotated[list[Literal[0, 1, 2]], Field(min_length=1), AfterValidator(_check_axes)]


def niches_of(rows: np.ndarray, shape: Niche, space: Space) -> np.ndarray:
    """Returns each row's niche: the bins of its main device, its number of devices and its jumps."""
    devices = space.device_count
    flat = rows + devices * np.arange(len(rows))[:, None]
    counts = np.bincount(flat.ravel(), minlength=len(rows) * devices).reshape(-1, devices)
    jumps = (rows[:, space.edges[:, 0]] != rows[:, space.edges[:, 1]]).sum(axis=1)
    main, used = counts.argmax(axis=1), (counts > 0).sum(axis=1)
    jump_bins = np.rint(jumps / max(len(space.edges), 1) * (shape[2] - 1)).astype(int)
    return np.stack([main * shape[0] // devices, (used - 1) * shape[1] // devices, jump_bins], axis=1)


class MapElites(Optimizer):
    """Keeps the best placement in each niche, and breeds new ones from them."""

    steps: PositiveInt = 1000
    dimension_sizes: tuple[Size, Size, Size] = (FULL_RANGE, FULL_RANGE, 10)
    initial_size: NonNegativeInt = 50
    include_trivial_solutions: bool = True

    selection: Literal["random", "tournament"] = "random"
    tournament_size: PositiveInt = 10
    crossover_rate: Rate = 0.4
    mutation_rate: Rate = 0.05
    copy_mutation_rate: Rate = 0.0
    replace_mutation_rate: Rate = 0.0
    zone_mutation_rate: Rate = 0.0
    zone_fail_rate: ZoneEnd = 0.2

    benchmarking_steps: NonNegativeInt = 0
    benchmark_before_selection: bool = False
    benchmarking_n_keep: PositiveInt | None = None
    benchmarking_time_threshold: PositiveFloat | None = None

    archive_log_period: Period = None
    plot_axes: Axes = Field(default=[0, 2])
    plot_animation: bool = False
    animation_fps: PositiveFloat = 1.0

    @property
    def needs_real_evaluator(self) -> bool:
        return self.benchmarking_steps > 0 or self.benchmark_before_selection

    @property
    def logs_archives(self) -> bool:
        return (self.archive_log_period or 0) > 0

    def planned_steps(self, space: Space) -> int:
        return self.steps + self.benchmarking_steps

    def run(self, search: Search) -> None:
        self.run_from(search, search.space.trivial()[:0])

    def run_from(self, search: Search, known: np.ndarray) -> None:
        """Runs the search, with the rows in `known` added to the starting placements."""
        space = search.space
        full = space.device_count, space.device_count, len(space.edges) + 1
        a, b, c = (
            whole if size == FULL_RANGE else size
            for size, whole in zip(self.dimension_sizes, full, strict=True)
        )
        archive = search.archive = Archive((a, b, c), {})
        starts = space.trivial() if self.include_trivial_solutions else space.random(1, search.rng)
        starts = np.concatenate([known, starts])
        starts = np.concatenate([starts, space.random(max(0, self.initial_size - len(starts)), search.rng)])
        self._breed(archive, starts, self.steps, _CHILDREN_AT_ONCE, search)
        self._log("1_simulation_finished", archive, search)
        if not self.needs_real_evaluator:
            return
        scores, rows = map(np.array, zip(*archive.elites.values(), strict=True))
        rows = rows[
            variation.worth_measuring(scores, self.benchmarking_n_keep, self.benchmarking_time_threshold)
        ]
        search.switch_to_real()
        archive = search.archive = Archive(archive.shape, {})
        _offer(archive, rows, search.score(rows, "no step"), space)
        self._log("2_reevaluated", archive, search)
        if self.benchmarking_steps:
            self._breed(archive, rows[:0], self.benchmarking_steps, 1, search)
            self._log("3_benchmarking_finished", archive, search)

    def _breed(self, archive: Archive, starts: np.ndarray, steps: int, at_once: int, search: Search) -> None:
        end = search.step + steps
        period = self.archive_log_period or 0
        if not self.logs_archives:  # An animation needs frames all the same.
            period = max(1, self.steps // 20) if self.plot_animation else end + 1
        while search.step < end:
            count = min(at_once, end - search.step, period - search.step % period)
            rows, starts = starts[:count], starts[count:]
            if not len(rows):
                rows = self._children(archive, count, search)
            _offer(archive, rows, search.score(rows), search.space)
            if search.step % period == 0:
                search.archive_logs[f"step_{search.step:06}"] = Archive(archive.shape, dict(archive.elites))

    def _log(self, name: str, archive: Archive, search: Search) -> None:
        if self.logs_archives:
            search.archive_logs[name] = Archive(archive.shape, dict(archive.elites))

    def _children(self, archive: Archive, count: int, search: Search) -> np.ndarray:
        rng, space, column = search.rng, search.space, (count, 1)
        elites = list(archive.elites.values())
        entrants = self.tournament_size if self.selection == "tournament" else 1
        winners = variation.tournament(np.array([elite.score for elite in elites]), 2 * count, entrants, rng)
        parents = np.array([elites[at].genes for at in winners])
        masks = variation.crossover_masks(count, space.genes, 1, rng) & chosen(
            self.crossover_rate, column, rng
        )
        rows = np.where(masks, parents[count:], parents[:count])

        # A child gets one kind of mutation: a device replaced, else a zone, else single genes.
        children = np.where(chosen(self.mutation_rate, rows.shape, rng), space.random(count, rng), rows)
        children = variation.with_copies(children, chosen(self.copy_mutation_rate, rows.shape, rng), rows)
        zoned = variation.with_zones(rows, self.zone_fail_rate, space, rng)
        children = np.where(chosen(self.zone_mutation_rate, column, rng), zoned, children)
        replaced = variation.with_a_device_replaced(rows, space, rng)
        return np.where(chosen(self.replace_mutation_rate, column, rng), replaced, children)


def _offer(archive: Archive, rows: np.ndarray, scores: np.ndarray, space: Space) -> None:
    for row, score, (a, b, c) in zip(
        rows, scores.tolist(), niches_of(rows, archive.shape, space).tolist(), strict=True
    ):
        holder = archive.elites.get((a, b, c))
        if holder is None or score < holder.score:
            archive.elites[a, b, c] = Elite(score, row.copy())
