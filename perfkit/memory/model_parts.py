"""Lists a model's layers, weights and hooks quickly enough for every step."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import nn

from perfkit._torch.modules import buffers_of, children_of, hook_tables_of, parameters_of
from perfkit._torch.tensors import HOOK_TABLES

_VALUES = operator.methodcaller("values")
_HOOKS_OF_A_WEIGHT = operator.attrgetter(*HOOK_TABLES)


def is_perfkits(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("perfkit.")  # A built-in method has None.


class ModelParts:
    """The model as it is when this is made. Walking its tree at every step would cost too much."""

    def __init__(self, model: nn.Module) -> None:
        self.modules, self.weights = dict(model.named_modules()), list(model.parameters())
        modules = self.modules.values()
        self.buffer_tables = list(map(buffers_of, modules))
        self._hook_tables = list(chain.from_iterable(map(hook_tables_of, modules)))
        self._member_tables = [*map(children_of, modules), *map(parameters_of, modules)]
        self._members = self._members_now()

    def _members_now(self) -> list[Any]:
        return list(chain.from_iterable(map(_VALUES, filter(None, self._member_tables))))

    def have_changed(self) -> bool:
        """Whether a layer or a weight has been added, removed or replaced."""
        now = self._members_now()
        return len(now) != len(self._members) or not all(map(operator.is_, now, self._members))

    def _tables_with_hooks(self) -> list[dict[int, Any]]:
        return list(filter(None, chain(self._hook_tables, *map(_HOOKS_OF_A_WEIGHT, self.weights))))

    def hooks_restorer(self) -> Callable[[], None]:
        """Returns a call that gives the layers and the weights the user's hooks that they have now."""
        before = {id(table): (table, list(table.items())) for table in self._tables_with_hooks()}

        def restore() -> None:
            for table, hooks in ({id(t): (t, []) for t in self._tables_with_hooks()} | before).values():
                own = {key: hook for key, hook in table.items() if is_perfkits(hook)}
                kept = [(key, hook) for key, hook in hooks if key in own or not is_perfkits(hook)]
                table.clear()
                table.update(dict(kept) | own)

        return restore
