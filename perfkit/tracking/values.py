"""What is logged, in the forms that a spool and a store can hold."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePosixPath

from perfkit.errors import PerfkitError
from perfkit.tracking.keys import clean_key, digest
from perfkit.tracking.redaction import redact_value
from perfkit.tracking.store import Store

_MAX_PARAM_LENGTH = 6000


def artifact_path(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or not parsed.parts or ".." in parsed.parts:
        raise PerfkitError(
            f"{path!r} is not a relative path inside the run. Give one such as 'plans/checkpoint.json'."
        )
    return str(parsed)


def as_bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def whole_characters(value: object) -> str:
    """Returns the text with `?` for lone surrogates, as in a non-UTF-8 file name. JSON cannot hold them."""
    return str(value).encode(errors="replace").decode()


def as_texts(values: Mapping[str, object], store: Store) -> dict[str, str]:
    """Returns parameters or tags as text, without the store's login."""
    return {whole_characters(k): whole_characters(redact_value(str(v), store.uri)) for k, v in values.items()}


def long_params(params: Mapping[str, str]) -> dict[str, str]:
    """Returns the parameters that MLflow would cut short, by the path of an artifact for each."""
    return {
        f"params/{clean_key(key.replace('/', '_'), colons=False)[:50]}-{digest(key, 8)}.txt": text
        for key, text in params.items()
        if len(text) > _MAX_PARAM_LENGTH
    }
