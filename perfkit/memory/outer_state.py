"""What a step's code may write outside the module: lists, counters and the like in globals and closures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from types import CellType
from typing import Any

from torch import nn

from perfkit.core.rewinding import is_opaque_iterator
from perfkit.core.rng import generator_access
from perfkit.core.snapshot import container_restorer
from perfkit.trainer import user_code


class OuterState:
    """Found once, from the names in `training_step` and in the user's functions that it may call."""

    def __init__(self, module: Any) -> None:
        forwards = {type(inner).forward for inner in module.modules() if user_code.is_users(type(inner))}
        starts = [module.training_step, *(forwards - {nn.Module.forward})]
        self._functions = list(
            {f: None for start in starts for f in user_code.reachable_functions(start, module)}
        )
        self._globals = [
            (f.__globals__, name) for f in self._functions for name in user_code.assigned_globals(f)
        ]
        self._cells = [cell for function in self._functions for cell in function.__closure__ or ()]
        held = [(f, item) for f in self._functions for item in user_code.outer_objects(f)]
        self.takes_from_an_iterator = any(is_opaque_iterator(item) for _, item in held)
        self._generators = [access for _, item in held if (access := generator_access(item))]
        self._fillers = {
            f
            for f, item in held
            if isinstance(item, user_code.CONTAINERS) and user_code.may_fill_containers(f)
        }

    def restorers(self) -> list[Callable[[], Any]]:
        """Returns calls that put it back as it is now."""
        outer = (item for function in self._fillers for item in user_code.outer_objects(function))
        found = [container_restorer(item) for item in outer if isinstance(item, user_code.CONTAINERS)]
        found += [
            functools.partial(space.__setitem__, n, space[n]) for space, n in self._globals if n in space
        ]
        found += [functools.partial(set_state, get()) for get, set_state in self._generators]
        for cell in self._cells:
            with suppress(ValueError):  # It has no value yet.
                found.append(functools.partial(CellType.cell_contents.__set__, cell, cell.cell_contents))
        return found
