"""A generational genetic algorithm, whose individuals may carry their own mutation rates."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from perfkit.formats.run_config import Period
from perfkit.placement.planning import variation
from perfkit.placement.planning.search import Elite, Optimizer, Search, Space
from perfkit.placement.planning.variation import Rate, ZoneEnd, chosen

_GENE_RATE, _ZONE_RATE = 0, 1


class Population(NamedTuple):
    """The individuals of one generation, with a row for each."""

    genes: np.ndarray
    rates: np.ndarray  # individual x (gene mutation, zone mutation)
    scores: np.ndarray

    def rows(self, indices: np.ndarray) -> Population:
        return Population(*(part[indices] for part in self))

    def ranked(self) -> Population:
        return self.rows(np.argsort(self.scores, kind="stable"))


class GeneticAlgorithm(Optimizer):
    """Evolves a population of placements by selection, crossover and mutation."""

    population_size: PositiveInt = 100
    generations: NonNegativeInt = 100
    elite_size: NonNegativeInt = 1
    include_trivial_solutions_in_initialization: bool = True

    parent_selection_mechanism: Literal["rank", "tournament"] = "rank"
    parent_selection_function: Literal["linear", "lin", "exponential", "exp"] = "linear"
    parent_selection_function_s: Annotated[float, Field(ge=1, le=2)] = 2.0
    tournament_size: PositiveInt = 10

    crossover_rate: Rate = 0.8
    crossover_type: Annotated[str, Field(pattern=r"^(uniform|(one|[1-9]\d{0,5})-point)$")] = "one-point"

    mutation_rate: Rate = 0.05
    copy_mutation_rate: Rate = 0.0
    zone_mutation_rate: Rate = 0.0
    zone_fail_rate: ZoneEnd = 0.2
    # Off unless asked for, since a plan with sharded layers can be simulated but not given to a Trainer.
    mutation_sharding_rate: Rate = 0.0
    evolve_mutation_rate: bool = False
    min_mutation_rate: Rate = 0.05
    max_mutation_rate: Rate = 0.9

    checkpoint_period: Period = None
    benchmarking_generations: NonNegativeInt = 0
    benchmarking_population_size: PositiveInt | None = None
    benchmarking_time_threshold: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.elite_size >= self.population_size:
            raise ValueError(f"elite_size ({self.elite_size}) must be below population_size")
        if self.min_mutation_rate > self.max_mutation_rate:
            raise ValueError("min_mutation_rate must not be above max_mutation_rate")
        return self

    @property
    def needs_real_evaluator(self) -> bool:
        return self.benchmarking_generations > 0

    def planned_steps(self, space: Space) -> int:
        return self.generations + self.benchmarking_generations

    def run(self, search: Search) -> None:
        population = self._evolve(self._first_population(search), self.generations, search)
        if self.needs_real_evaluator:
            limits = self.benchmarking_population_size, self.benchmarking_time_threshold
            kept = population.rows(variation.worth_measuring(population.scores, *limits))
            search.switch_to_real()
            measured = kept._replace(scores=search.score(kept.genes, "no step")).ranked()
            self._evolve(measured, self.benchmarking_generations, search)

    def _first_population(self, search: Search) -> Population:
        genes = search.space.random(self.population_size, search.rng)
        if self.include_trivial_solutions_in_initialization:
            genes = np.concatenate([search.space.trivial(), genes])[: self.population_size]
        rates = np.tile([self.mutation_rate, self.zone_mutation_rate], (self.population_size, 1))
        return Population(
            genes, self._adapted(rates, 0.1, search.rng), search.score(genes, "no step")
        ).ranked()

    def _evolve(self, population: Population, generations: int, search: Search) -> Population:
        rng, size = search.rng, len(population.scores)
        elite = min(self.elite_size, size - 1)
        for _ in range(generations):
            first, second = (
                population.rows(self._select(population.scores, size - elite, rng)) for _ in range(2)
            )
            genes, rates = self._cross(first, second, rng)
            rates = self._adapted(rates, 0.05, rng)
            genes = self._mutate(genes, rates, search.space, rng)
            children = Population(genes, rates, search.score(genes, "one step"))
            parts = zip(population, children, strict=True)
            population = Population(*(np.concatenate([old[:elite], new]) for old, new in parts)).ranked()
            if (self.checkpoint_period or 0) > 0 and search.step % (self.checkpoint_period or 1) == 0:
                search.generations[search.step] = Elite(
                    float(population.scores[0]), population.genes[0].copy()
                )
        return population

    def _select(self, scores: np.ndarray, count: int, rng: Generator) -> np.ndarray:
        """Returns the indices of `count` parents. `scores` must be sorted, best first."""
        if self.parent_selection_mechanism == "tournament" or len(scores) == 1:
            return variation.tournament(scores, count, self.tournament_size, rng)
        worse = np.arange(len(scores))[::-1]  # how many rank below each
        if self.parent_selection_function.startswith("lin"):
            pressure = self.parent_selection_function_s
            weights = 2 - pressure + 2 * (pressure - 1) * worse / worse[0]
        else:
            weights = 1 - np.exp(-worse)
        # Stochastic universal sampling: evenly spaced pointers keep the counts close to the weights.
        pointers = (rng.random() + np.arange(count)) / count * weights.sum()
        return rng.permutation(np.searchsorted(np.cumsum(weights), pointers).clip(max=len(scores) - 1))

    def _cross(self, first: Population, second: Population, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        count, genes = first.genes.shape
        kind = self.crossover_type.removesuffix("-point").replace("one", "1")
        crossing = chosen(self.crossover_rate, (count, 1), rng)
        masks = (
            variation.crossover_masks(count, genes, None if kind == "uniform" else int(kind), rng) & crossing
        )
        share = masks.mean(axis=1, keepdims=True)
        return np.where(masks, second.genes, first.genes), first.rates + share * (second.rates - first.rates)

    def _adapted(self, rates: np.ndarray, spread: float, rng: Generator) -> np.ndarray:
        if not self.evolve_mutation_rate:
            return rates
        adapted = np.clip(rng.normal(rates, spread), self.min_mutation_rate, self.max_mutation_rate)
        return adapted * [1, self.zone_mutation_rate > 0]

    def _mutate(self, genes: np.ndarray, rates: np.ndarray, space: Space, rng: Generator) -> np.ndarray:
        mutating, drawn = chosen(rates[:, [_GENE_RATE]], genes.shape, rng), space.random(len(genes), rng)
        sharding = mutating & chosen(self.mutation_sharding_rate, genes.shape, rng) & (space.most_shards > 1)
        for row, gene in np.argwhere(sharding).tolist():
            devices = {*space.devices_of(int(genes[row, gene])), int(drawn[row, gene])}
            if len(devices) <= space.most_shards[gene]:
                drawn[row, gene] = space.value_of(devices)
        genes = np.where(mutating, drawn, genes)
        whole = np.roll(genes, 1, axis=1) < space.device_count  # Shards are not copied to the next layer.
        genes = variation.with_copies(genes, chosen(self.copy_mutation_rate, genes.shape, rng) & whole, genes)
        zoned = variation.with_zones(genes, self.zone_fail_rate, space, rng)
        return np.where(chosen(rates[:, [_ZONE_RATE]], (len(genes), 1), rng), zoned, genes)
