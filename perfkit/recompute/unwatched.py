"""Finds the modules that can run with no dispatch mode, which is most of what a plan costs the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfkit.formats.checkpoint_plan import OpKey

FEWEST_OPS = 10  # With fewer, lifting the mode costs more than it saves.


@dataclass
class ModuleCalls:
    """What checked steps have seen in each module's calls, including the modules that it calls."""

    ops: defaultdict[str, set[OpKey]] = field(default_factory=lambda: defaultdict(set))
    saves: Counter[str] = field(default_factory=Counter)  # the most tensors that one step saved there
    allow_copy_on_write: bool = True

    def note_op(self, running: Sequence[str], key: OpKey) -> None:
        name = key[1]
        # These would end copy-on-write at every step: custom ops often ask to write what they only read.
        if name == "record_stream" or ("." in name and not name.startswith("c10d.")):
            self.allow_copy_on_write = False
        for module in running:
            self.ops[module].add(key)

    def unwatched(self, dropping: Sequence[OpKey]) -> dict[str, int]:
        """Returns the outermost modules whose ops a tape need not see or count, and the saves of each."""
        counted = {key[:2] for key in dropping}
        found: dict[str, int] = {}
        covered: set[OpKey] = set()
        for module, keys in sorted(self.ops.items(), key=lambda item: -len(item[1])):
            if not self.allow_copy_on_write or len(keys) < FEWEST_OPS:
                break
            if not keys <= covered and not any(key[:2] in counted or "." in key[1] for key in keys):
                found[module] = self.saves[module]
                covered |= keys
        # What recipes read must first be made copy-on-write, which costs about as much as watching an op.
        return found if len(covered) > len(dropping) else {}
