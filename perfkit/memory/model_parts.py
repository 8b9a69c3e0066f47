"""Lists a model's layers, weights and hooks quickly enough for every step."""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from perfkit._torch.modules import buffers_of, children_of, hook_tables_of, parameters_of
from perfkit._torch.tensors import HOOK_TABLES
from perfkit.core.snapshot import are_the_same

_HOOKS_OF_A_WEIGHT = operator.attrgetter(*HOOK_TABLES)


def is_perfkits(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("perfkit.")  # A built-in method has None.


class ModelParts:
    """The model as it is when this is made. Walking its tree at every step would cost too much."""

    def __init__(self, model: nn.Module) -> None:
        self.modules, self.weights = dict(model.named_modules()), list(model.parameters())
        modules = self.modules.values()
        self.buffer_tables = list(map(buffers_of, modules))
        self._layers_hooks = list(chain.from_iterable(map(hook_tables_of, modules)))
        self._weights_hooks: list[dict[int, Any]] = []
        self._next_hook: int | None = None  # torch's number for it, when the weights were last looked at
        self._member_tables = [*map(children_of, modules), *map(parameters_of, modules)]
        self._members = gc.get_referents(*self._member_tables)  # the values of them all, in one call

    def have_changed(self) -> bool:
        """Whether a layer or a weight has been added, removed or replaced."""
        return not are_the_same(gc.get_referents(*self._member_tables), self._members)

    def _tables_with_hooks(self) -> list[dict[int, Any]]:
        if self._next_hook != RemovableHandle.next_id:  # A weight gets its table with its first hook.
            self._next_hook, tables = RemovableHandle.next_id, chain(*map(_HOOKS_OF_A_WEIGHT, self.weights))
            self._weights_hooks = [table for table in tables if table is not None]
        return [*filter(None, self._layers_hooks), *filter(None, self._weights_hooks)]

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
