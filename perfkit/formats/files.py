"""Reading and writing perfkit's JSON files, with one message for each way a file can be wrong."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from perfkit.errors import PerfkitError
from perfkit.formats.sizes import MIB, format_size

MAX_FILE_BYTES = 256 * MIB
MAX_NESTING = 64
Model = TypeVar("Model", bound=BaseModel)


class Record(BaseModel):
    """A part of a stored file. An unknown field is refused, because it is most often a typo."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Record):
    """A stored file. Subclasses give `format` and `version` their current values as defaults."""

    format: str
    version: int

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json().encode())

    @classmethod
    def format_name(cls) -> str:
        return str(cls.model_fields["format"].default)

    @classmethod
    def from_data(cls, data: Any, source: str) -> Self:
        """The document in parsed JSON; `source` names it in messages."""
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
            raise PerfkitError(f'{source}: "version" is {version}, and versions begin at 1. Correct it.')
        return validate(cls, {**data, "format": found}, source)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_data(read_json(path), str(path))


class _Versioned(BaseModel):
    version: int


def format_of(data: Any) -> str | None:
    """The `format` field of parsed JSON, where it has one."""
    found = data.get("format") if isinstance(data, dict) else None
    return found.strip().lower() if isinstance(found, str) else None


def validate(model: type[Model], data: Any, source: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the top level"
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        found = "" if isinstance(first["input"], dict | list) else f" (found {first['input']!r:.60})"
        raise PerfkitError(f"{source}: {field}: {cause}{found}. Correct that field.") from None


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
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
        nested = (item for item in level if isinstance(item, dict | list))
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise too_deep
    return data


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """A reader, or a kill, sees the old file or the whole new one."""
    target = Path(path).expanduser()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PerfkitError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
