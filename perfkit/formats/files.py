"""Reading and writing perfkit's JSON files, with one message for each way a file can be wrong."""

from __future__ import annotations

import itertools
import json
import os
import uuid
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, RootModel, ValidationError

from perfkit import _exports
from perfkit.errors import PerfkitError
from perfkit.formats.limits import MAX_FILE_BYTES, MAX_INTEGER, MAX_NESTING
from perfkit.formats.sizes import format_size

_TELLTALES = {"format": str, "layers": dict}  # The fields that tell the kinds of file apart.
Model = TypeVar("Model", bound=BaseModel)


class Record(BaseModel):
    """A part of a stored file. An unknown field is refused, because it is most often a typo."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Record):
    """A stored file. Subclasses give `format` and `version` their current values as defaults."""

    format: str
    version: int

    @property
    def _has_own_text(self) -> bool:
        return type(self).__str__ is not BaseModel.__str__

    def __repr__(self) -> str:
        return str(self) if self._has_own_text else super().__repr__()

    def _repr_html_(self) -> str | None:
        return _exports.html_of(self) if self._has_own_text else None

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json().encode())

    @classmethod
    def format_name(cls) -> str:
        return str(cls.model_fields["format"].default)

    @classmethod
    def from_data(cls, data: Any, source: str) -> Self:
        """Validates parsed JSON, and returns the document. Errors name the file as `source`."""
        found = format_of(data)
        if found != cls.format_name():
            raise PerfkitError(
                f'{source}: "format" is {found!r}, not {cls.format_name()!r}. Give a file of that format.'
            )
        newest = cls.model_fields["version"].default
        version = validate(_Versioned, data, source).version
        if version > newest:
            raise PerfkitError(
                f"{source}: {found} version {version} is newer than this perfkit reads "
                f"(up to {newest}). Upgrade perfkit."
            )
        if version < 1:
            raise PerfkitError(f'{source}: "version" is {version}, but versions begin at 1. Correct it.')
        return validate(cls, {**data, "format": found}, source)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_data(read_json(path), str(path))


class _Versioned(BaseModel):
    version: int


def format_of(data: Any) -> str | None:
    """Returns the `format` field of parsed JSON, where it has one."""
    found = data.get("format") if isinstance(data, dict) else None
    return found.strip().lower() if isinstance(found, str) else None


def validate(model: type[Model], data: Any, source: str) -> Model:
    if isinstance(data, dict) and not issubclass(model, RootModel):
        _check_spelling(data, model.model_fields, source)
    try:
        read = model.model_validate(data)
    except ValidationError as error:
        faults = error.errors()
        # A mistyped field is also a missing one, and the typo is the cause.
        fault = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
        raise _refusal(source, fault["loc"], _cause_of(fault)) from None
    _check_numbers(data, read, source, ())
    return read


def _check_spelling(given: Iterable[str], known: Container[str], source: str) -> None:
    """Refuses a known field in the wrong case, such as `Stride`, which a reader might otherwise ignore."""
    for field in given:
        if field not in known and (meant := str(field).strip().lower()) in known:
            raise PerfkitError(f"{source}: unknown field {field!r}. Write {meant!r}.")


def _refusal(source: str, place: Sequence[object], cause: str) -> PerfkitError:
    field = ".".join(map(str, place)) or "the top level"
    return PerfkitError(f"{source}: {field:.200}: {cause}. Correct that field.")


def _cause_of(fault: Any) -> str:
    if fault["type"] == "extra_forbidden":
        name = str(fault["loc"][-1])
        untidy = name != name.strip().lower()
        return "unknown field" + ("; names are in lower case, without spaces" if untidy else "")
    if fault["type"] == "too_long":
        return f"it has more entries than the limit of {fault['ctx']['max_length']:,}"
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return cause if isinstance(fault["input"], dict | list) else f"{cause} (found {fault['input']!r:.60})"


def _check_numbers(given: Any, read: Any, source: str, place: tuple[object, ...]) -> None:
    """Refuses `true` as a number, and integers beyond 64 bits. pydantic accepts both."""
    if isinstance(read, BaseModel):
        read = read.root if isinstance(read, RootModel) else vars(read)
    if isinstance(given, dict) and isinstance(read, dict):
        parts: Any = ((key, item, read.get(key)) for key, item in given.items())
    elif isinstance(given, list) and isinstance(read, list | tuple):
        parts = zip(itertools.count(), given, read)
    else:
        return
    for key, item, value in parts:
        if type(value) not in (int, float):
            if value and value is not item:  # What no field describes is passed on as it came.
                _check_numbers(item, value, source, (*place, key))
        elif isinstance(item, bool):
            raise _refusal(source, (*place, key), f"{str(item).lower()} is not a number")
        elif isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise _refusal(source, (*place, key), f"it is larger than the limit of {MAX_INTEGER:,}")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:  # The last is for an unknown `~user`.
        cause = getattr(error, "strerror", None) or error
        raise PerfkitError(f"{path}: cannot be read ({cause}). Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise PerfkitError(f"{path}: larger than the limit of {format_size(MAX_FILE_BYTES)}. Check the path.")
    return content


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_bytes(path), str(path))


def parse_json(content: bytes, source: str) -> Any:
    too_deep = PerfkitError(f"{source}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise PerfkitError(f"{source}: {key!r} is given twice, with different values. Keep one.")
            fields[key] = value
        return fields

    try:
        data = json.loads(content, object_pairs_hook=without_repeats)
    except UnicodeDecodeError as error:
        raise PerfkitError(f"{source}: not Unicode text (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise PerfkitError(f"{source}: not valid JSON ({error}). Correct the file.") from None
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        keys = (key for item in nested if isinstance(item, dict) for key in item)
        _check_text("".join([*keys, *(item for item in level if isinstance(item, str))]), source)
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise too_deep
    for name, kind in _TELLTALES.items() if isinstance(data, dict) else ():
        _check_spelling([key for key, item in data.items() if isinstance(item, kind)], [name], source)
    return data


def _check_text(text: str, source: str) -> None:
    """Refuses a lone surrogate, which JSON allows, but which can be neither printed nor saved again."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PerfkitError(
            f"{source}: {text[error.start]!r} is not a Unicode character. Remove it."
        ) from None


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes a file so that a reader, or a process that is killed, sees the old one or the whole new one."""
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # Replacing would destroy a pipe or a device.
            target.write_bytes(content)
            return
        target = Path(os.path.realpath(target))  # Write through a symbolic link, and keep it.
        partial = target.parent / f".{uuid.uuid4().hex}.partial"
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PerfkitError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
