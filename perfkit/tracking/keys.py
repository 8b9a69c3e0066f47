"""The names under which a run holds keys that MLflow would refuse. Distinct keys get distinct names.

A tag records each key that is held under another name, so that any later writer or reader finds it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow.entities import Run

KEY_TAG = "perfkit.run_key"
# A run that perfkit made without this tag does not record its renamed keys.
FORMAT_TAG, FORMAT = "perfkit.run_format", "2"
SOURCE_PREFIX = "perfkit.source_"
SOURCE_RUN_TAG, SOURCE_EXPERIMENT_TAG = f"{SOURCE_PREFIX}run", f"{SOURCE_PREFIX}experiment"
# MLflow's parameters cannot change, so the latest value goes in a tag with this prefix.
CHANGED_PREFIX = "perfkit.changed."
RENAMED_PREFIX = "perfkit.renamed."
CHECKPOINT_TAGS = {"latest": "perfkit.latest_checkpoint", "best": "perfkit.best_checkpoint"}  # by alias
BEST_SCORE_TAG, CHECKPOINT_DIR_TAG = "perfkit.best_score", "perfkit.checkpoint_dir"
MODEL_TAG = "perfkit.model_uri"
EARLIER_FOLDER = "earlier"  # for the artifacts that were replaced
MAX_KEY_LENGTH = 250
_RECORDED_LENGTH = 2000  # of a key, so that its record fits in a tag


def clean_key(key: str, colons: bool = True) -> str:
    """Returns the nearest key that MLflow accepts."""
    refused = r"[^/\w.\- :]" if colons else r"[^/\w.\- ]"
    parts = re.sub(refused, "_", key)[:MAX_KEY_LENGTH].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:MAX_KEY_LENGTH]


def digest(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def prefixed(prefix: str, name: str) -> str:
    """Returns the key of a tag about `name`. One that would be too long ends in a hash."""
    key = prefix + name
    return key if len(key) <= MAX_KEY_LENGTH else _with_hash(key, key)


def earlier_name(path: PurePath, taken: Container[str]) -> str:
    """Returns the name for a replaced artifact: `a.1.json`, or the next number that is not taken."""
    names = (f"{path.stem}.{number}{path.suffix}" for number in itertools.count(1))
    return next(name for name in names if name not in taken)


def _with_hash(name: str, key: str) -> str:
    return f"{name[: MAX_KEY_LENGTH - 9]}-{digest(key, 8)}"


class KeyNames:
    """Maps one kind of a run's keys ("metrics", "params" or "tags") to their names in the store."""

    def __init__(self, run: Run, kind: str) -> None:
        self._kind = kind
        self._held = set(getattr(run.data, kind))
        self.is_recorded = FORMAT_TAG in run.data.tags or KEY_TAG not in run.data.tags
        self._names: dict[str, str] = {}  # by the key of the tag that records each
        self.typed: dict[str, str] = {}  # by name
        for tag, text in run.data.tags.items():
            if tag.startswith(f"{RENAMED_PREFIX}{kind}."):
                with contextlib.suppress(ValueError):
                    key, _, name = text.rpartition(" as ")
                    self._names[tag], self.typed[name] = name, str(json.loads(key))

    def assign(self, keys: Iterable[str], colons: bool) -> tuple[dict[str, str], dict[str, str]]:
        """Returns each key's name, and the tags that record the new ones. Valid keys are named first."""
        names: dict[str, str] = {}
        records = {}
        for key in sorted(keys, key=lambda key: (clean_key(key, colons) != key, key)):
            tag = f"{RENAMED_PREFIX}{self._kind}.{digest(key)}"
            name = self._names.get(tag)
            if name is None:
                name = clean_key(key, colons)
                is_anothers = name != key and (name in names.values() or self._is_held_as_typed(name))
                if name in self.typed or is_anothers:
                    name = _with_hash(name, key)
                if name != key:
                    shown = key.encode(errors="replace").decode()[:_RECORDED_LENGTH]
                    records[tag] = f"{json.dumps(shown, ensure_ascii=False)} as {name}"
                    self._names[tag], self.typed[name] = name, key
            names[key] = name
        return names, records

    def _is_held_as_typed(self, name: str) -> bool:
        return self.is_recorded and name in self._held

    def as_typed(self, likely: Iterable[str] = ()) -> Mapping[str, str]:
        """Returns the key of each name. Where the run did not record them, the `likely` keys stand in."""
        guessed = {} if self.is_recorded else {clean_key(key): key for key in likely if key not in self._held}
        return {name: (self.typed.get(name) or guessed.get(name, name)) for name in self._held}
