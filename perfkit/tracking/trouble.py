"""Tells an outage, which passes, from a permanent error, which needs someone to act."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from perfkit.errors import PerfkitError
from perfkit.tracking.redaction import redact

_LOGIN = (
    "The login was refused. Correct the one in the tracking URI, or set MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
)
_DATABASE_LOGIN = "The login was refused. Correct the one in the tracking URI."
_DATABRICKS_LOGIN = "There is no login. Set DATABRICKS_HOST and DATABRICKS_TOKEN, or configure a profile."
_FORBIDDEN = "This user lacks the permission. Ask the server's admin for it."
_REJECTED = "The request was refused as invalid. Correct what that message names."
_TOO_LARGE = "The request is too large for the server or its proxy. Ask the admin to raise the limit."
_CERTIFICATE = "The server's certificate is not trusted. Name its CA in MLFLOW_TRACKING_SERVER_CERT_PATH."
_PACKAGE = "A package that MLflow needs is missing or does not suit it. Install a version that does."
_MALFORMED = (
    "The tracking URI is malformed. Correct it, and percent-encode any `/`, `?` or `#` in a password."
)
_BY_STATUS = {400: _REJECTED, 401: _LOGIN, 403: _FORBIDDEN, 413: _TOO_LARGE}
_BY_CLASS = {
    "InvalidUrlException": _MALFORMED,
    "SSLCertVerificationError": _CERTIFICATE,
    "NoCredentialsError": "The artifact store needs a login. Give this machine its credentials.",
}
# These come with no code that says what they are.
_BY_TEXT = {
    r"password authentication failed|no password supplied": _DATABASE_LOGIN,
    r"(Access denied|Login failed) for user": _DATABASE_LOGIN,
    r"Reading Databricks credential configuration": _DATABRICKS_LOGIN,
}


class Trouble(NamedTuple):
    """Why a store fails. Only a permanent error has a remedy."""

    cause: str
    remedy: str = ""


class PermanentError(PerfkitError):
    """A permanent error that perfkit finds itself."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.trouble = Trouble(cause, remedy)


def diagnose(error: BaseException, uri: str = "") -> Trouble:
    """Returns an error's cause, with a remedy if it is permanent."""
    if isinstance(error, PermanentError):
        return error.trouble
    remedies = (_remedy(link) for link in _chain(error))
    return Trouble(short_error(error, uri), next(filter(None, remedies), ""))


def short_error(error: BaseException, uri: str = "") -> str:
    """Returns an error's first cause on one line, without secrets such as those of the tracking URI `uri`."""
    *_, first = _chain(error)
    return redact(str(first), uri).strip().partition("\n")[0][:300] or type(first).__name__


def http_status(error: BaseException) -> int | None:
    """The status of an error from MLflow's client, or from the `requests` or boto3 beneath it."""
    if type(error.__cause__).__module__.startswith("sqlalchemy"):
        return None  # MLflow calls a database's faults a bad request.
    if hasattr(error, "get_http_status_code"):
        return int(error.get_http_status_code())
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def _remedy(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        return _PACKAGE
    by_text = (remedy for pattern, remedy in _BY_TEXT.items() if re.search(pattern, str(error)))
    return _BY_CLASS.get(type(error).__name__) or next(by_text, _BY_STATUS.get(http_status(error) or 0))


def _chain(error: BaseException) -> Iterator[BaseException]:
    yield error
    while (cause := error.__cause__ or error.__context__) is not None and not error.__suppress_context__:
        yield (error := cause)
