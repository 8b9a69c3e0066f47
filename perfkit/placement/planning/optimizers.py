"""The optimizers, under Exprimo's names."""

from __future__ import annotations

from typing import Any

from perfkit.errors import PerfkitError
from perfkit.formats.run_config import SharedOptions, SimulatorOptions
from perfkit.placement.exprimo.annealing import DualAnnealing, SimulatedAnnealing
from perfkit.placement.exprimo.climbing import Exhaustive, HillClimber, RandomHillClimber
from perfkit.placement.exprimo.genetic import GeneticAlgorithm
from perfkit.placement.exprimo.run_config import read_options
from perfkit.placement.exprimo.swarm import ParticleSwarm
from perfkit.placement.planning.auto import Auto
from perfkit.placement.planning.map_elites import MapElites
from perfkit.placement.planning.search import Optimizer

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "auto": Auto,
    "linear_search": Exhaustive,
    "hill_climber": HillClimber,
    "random_hill_climber": RandomHillClimber,
    "simulated_annealing": SimulatedAnnealing,
    "scipy_simulated_annealing": DualAnnealing,
    "genetic_algorithm": GeneticAlgorithm,
    "particle_swarm": ParticleSwarm,
    "map_elites": MapElites,
}
_ALIASES = {
    "exhaustive": "linear_search",
    "sa": "simulated_annealing",
    "scipy_sa": "scipy_simulated_annealing",
    "ga": "genetic_algorithm",
    "pso": "particle_swarm",
}


def optimizer_name(typed: str, source: str) -> str:
    name = typed.strip().lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in OPTIMIZERS:
        raise PerfkitError(f"{source}: unknown optimizer {typed!r}. Use one of {', '.join(OPTIMIZERS)}.")
    return name


def make_optimizer(typed: str, options: dict[str, Any], source: str) -> Optimizer:
    name = optimizer_name(typed, source)
    where = f"{source}: optimizer_args of {name}"
    return read_options(OPTIMIZERS[name], options, where, SimulatorOptions, SharedOptions)
