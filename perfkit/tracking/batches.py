"""Sends a run's metrics, parameters and tags, so that none is merged, overwritten or held back by another."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils import validation as limits

from perfkit.tracking.keys import CHANGED_PREFIX, KeyNames, prefixed
from perfkit.tracking.store import find_run
from perfkit.tracking.trouble import http_status, short_error

EARLIER_PREFIX = "perfkit.earlier."
Item = tuple[Any, ...]  # the key as typed, and the other arguments of MLflow's entity
_ENTITIES: dict[str, Any] = {"metrics": Metric, "params": Param, "tags": RunTag}
_OUT_OF_RANGE = r"(?i)too large to convert|out of range"


class BatchSender:
    """Sends one run's metrics, parameters and tags through MLflow's `log_batch`."""

    def __init__(
        self,
        client: MlflowClient,
        run: Run,
        notice: Callable[[str], None],
        alone: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """`alone()` keeps this machine's other writers from naming the run's keys meanwhile."""
        self._client, self._notice, self._alone = client, notice, alone
        self._run_id = run.info.run_id
        self._params, self._tags = dict(run.data.params), dict(run.data.tags)
        self._names: dict[str, dict[str, str]] = {kind: {} for kind in _ENTITIES}
        self._takes_colons: bool | None = None  # Unknown until one is refused.

    def send_metrics(self, points: Sequence[Item]) -> None:
        """Sends points, each of which is a key, a value, a time and a step."""

        def send(names: Mapping[str, str]) -> None:
            self._send("metrics", [(names[key], *rest) for key, *rest in points])

        self._with_names("metrics", {point[0] for point in points}, send)

    def send_params(self, given: Mapping[str, str]) -> None:
        def send(names: Mapping[str, str]) -> None:
            self.keep_params({names[key]: value for key, value in given.items()})

        self._with_names("params", given, send)

    def send_tags(self, given: Mapping[str, str]) -> None:
        def send(names: Mapping[str, str]) -> None:
            self.keep_tags({names[key]: value for key, value in given.items()})

        self._with_names("tags", given, send)

    def keep_params(self, named: Mapping[str, str]) -> None:
        """Logs parameters under these very names. A later value goes in a tag."""
        params = {name: clean_text(value, limits.MAX_PARAM_VAL_LENGTH) for name, value in named.items()}
        self._send("params", [(name, value) for name, value in params.items() if name not in self._params])
        self._params = params | self._params
        changed = {}
        for name, value in params.items():
            if (tag := prefixed(CHANGED_PREFIX, name)) in self._tags or value != self._params[name]:
                changed[tag] = value
        self.keep_tags(changed)

    def keep_tags(self, named: Mapping[str, str]) -> None:
        """Sets tags under these very names. A value that one replaces moves to a numbered tag."""
        tags = {name: clean_text(value, limits.MAX_TAG_VAL_LENGTH) for name, value in named.items()}
        new = {name: value for name, value in tags.items() if self._tags.get(name) != value}
        earlier = {self._earlier(name): self._tags[name] for name in new if name in self._tags}
        for group in (earlier, new):
            self._send("tags", list(group.items()))
            self._tags |= group

    def _earlier(self, name: str) -> str:
        numbered = (prefixed(f"{EARLIER_PREFIX}{number}.", name) for number in itertools.count(1))
        return next(tag for tag in numbered if tag not in self._tags)

    def _with_names(self, kind: str, keys: Iterable[str], send: Callable[[Mapping[str, str]], None]) -> None:
        try:
            with self._named(kind, keys) as names:
                send(names)
        except _RefusesColons:
            self._notice("This MLflow store refuses `:` in a key, so it becomes `_`.")
            self._names = {kind: {} for kind in _ENTITIES}
            with self._named(kind, keys) as names:
                send(names)

    @contextlib.contextmanager
    def _named(self, kind: str, keys: Iterable[str]) -> Iterator[Mapping[str, str]]:
        names = self._names[kind]
        if not (new := set(keys) - names.keys()):
            yield names
            return
        with self._alone():
            run = self._client.get_run(self._run_id)
            self._params, self._tags = self._params | run.data.params, self._tags | run.data.tags
            assigned, records = KeyNames(run, kind).assign(new, colons=self._takes_colons is not False)
            if any(":" in assigned[key] != key for key in new) and not self._finds_colons_taken():
                raise _RefusesColons  # Before a name is recorded that cannot be used.
            self._send("tags", list(records.items()))
            yield names | assigned
        names |= assigned

    def _send(self, kind: str, items: list[Item]) -> None:
        """Sends items. One bad item makes MLflow drop its whole batch, so a refused batch is halved."""
        error = self._log_batch(kind, items) if items else None
        if error is None or (len(items) == 1 and _is_duplicate(error)):
            return
        if len(items) > 1:
            self._send(kind, items[: len(items) // 2])
            self._send(kind, items[len(items) // 2 :])
            return
        key, value, *when = items[0]
        if ":" in key and self._takes_colons is None and not self._finds_colons_taken():
            raise _RefusesColons
        what = f"{key!r} = {value!r:.60}" + (f" at step {when[1]}" if when else "")
        self._notice(f"MLflow refused {what}: {short_error(error, self._client.tracking_uri)}")

    def _finds_colons_taken(self) -> bool:
        if self._takes_colons is None:
            self._takes_colons = self._log_batch("tags", [("perfkit.takes:colons", "true")]) is None
        return self._takes_colons

    def _log_batch(self, kind: str, items: list[Item]) -> Exception | None:
        """Returns the error if the store refuses an item, and raises any other."""
        try:
            entities = [_ENTITIES[kind](*item) for item in items]
            self._client.log_batch(self._run_id, **{kind: entities}, synchronous=True)
        except (MlflowException, OverflowError, ValueError) as error:
            if kind == "metrics" and (_is_duplicate(error) or re.search(_OUT_OF_RANGE, str(error))):
                return error
            if http_status(error) == 413 and len(items) > 1:
                return error
            is_invalid = getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
            if not is_invalid or not active_run(self._client, self._run_id):
                raise
            return error
        return None


class _RefusesColons(Exception):
    """The store is on Windows, or is as strict."""


def active_run(client: MlflowClient, run_id: str) -> Run | None:
    run = find_run(client, run_id)
    return run if run and run.info.lifecycle_stage == "active" else None


def clean_text(text: str, length: int) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")[:length]


def _is_duplicate(error: Exception) -> bool:
    """Whether the store has the point already. Older stores fail on a NaN that is sent again."""
    pattern = r"UNIQUE constraint failed: metrics\.|(Duplicate entry|duplicate key).*INSERT INTO metrics "
    return re.search(pattern, str(error), re.DOTALL) is not None
