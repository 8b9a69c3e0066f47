"""Keeps passwords and tokens out of what is shown or stored.

People paste them into URIs without escaping them, so a URI is not parsed: all that could be its login is
taken for one.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus

MASK = "***"
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_SCHEME = r"[a-z][a-z\d+.-]*://"
_PATH = re.compile(r"sqlite:///|file:|[/\\.~]|[a-z]:[/\\]", re.IGNORECASE)
_SECRET_NAME = r"pass|pwd|token|secret|key|sig|credential|auth|odbc_connect"
_SECRET_OPTION = re.compile(
    rf"[^=]*({_SECRET_NAME})[^=]*=|([^=]*=)?[\w+~-][\w+/=~. -]{{15,}}$", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS|AWS|AZURE|PG).*(PASSWORD|TOKEN|SECRET|_KEY|_STRING)")
_LONG = 8  # A shorter secret is masked only as a whole word, and in parameters only within a URI.
_SHORTEST_TOKEN = 16


class _Parts(NamedTuple):
    """A URI is `scheme` + `login` + "@" + `place` + `options`. The options begin at the first secret one."""

    scheme: str
    login: str
    place: str
    options: str


def _split(uri: str) -> _Parts:
    scheme = match[0] if (match := re.match(_SCHEME, uri, re.IGNORECASE)) else ""
    rest, is_path = uri[len(scheme) :], _PATH.match(uri)
    options = re.finditer(r"[?&;#]([^?&;#]*)", rest)
    secret = (option.start() for option in options if _SECRET_OPTION.match(unquote_plus(option[1])))
    end = len(rest) if is_path and "?" not in rest else next(secret, len(rest))
    at = -1 if is_path else rest.rfind("@")
    login = rest[: max(at, 0)]
    if at < 0 or (scheme.lower().startswith(DATABASE_SCHEMES) and not re.search(r"[:/?]", login)):
        return _Parts(scheme, "", rest[:end], rest[end:])  # A database's user name is no secret.
    return _Parts(scheme, login, rest[at + 1 : end], rest[end:])


def masked(uri: str) -> str:
    """Returns a tracking URI as it may be shown: with `***` for its login, and for any token in its path."""
    uri = with_masked_login(uri)
    for token in _path_tokens(uri):
        uri = re.sub(rf"(?<=[^/]/){re.escape(token)}(?=[/?#]|$)", MASK, uri)
    return uri


def _path_tokens(uri: str) -> list[str]:
    """Returns the segments of a server's path that could be tokens. Only their length can tell."""
    scheme, _, place, _ = _split(uri)
    segments = re.split(r"[?#]", place)[0].split("/")[1:] if scheme.lower().startswith("http") else []
    return [segment for segment in segments if len(segment) >= _SHORTEST_TOKEN]


def with_masked_login(uri: str) -> str:
    """Returns any URI with `***` for its login and its secret options."""
    scheme, login, place, options = _split(uri)
    return scheme + (login and f"{MASK}@") + place + (options and options[0] + MASK)


def without_secrets(uri: str) -> str:
    """Returns the same store's URI with no login. It ends in `//***` if the two cannot be told apart."""
    scheme, login, place, options = _split(uri)
    if not (login or options):
        return uri
    return (
        scheme + place if place.strip("/") and not re.search(r"[/?#]", login) else f"{scheme or '//'}{MASK}"
    )


def redact(text: str, uri: str = "") -> str:
    """Another library's message, without the secrets of `uri`, of the environment or of any URI in it.

    Libraries also quote pieces of a password, such as the one that they took for a port.
    """
    text = text.replace(uri, masked(uri)) if uri else text
    text = re.sub(rf"\b{_SCHEME}\S+", lambda found: with_masked_login(found[0]), text, flags=re.IGNORECASE)
    text = re.sub(rf"(?i)([?&;][\w-]*({_SECRET_NAME})[\w-]*=)[^\s&;]+", rf"\1{MASK}", text)
    text = re.sub(r"\b(Bearer|Basic) [\w+/=.~-]{12,}", rf"\1 {MASK}", text)
    own = _secrets_of(uri)
    own |= {piece for secret in own for piece in re.split(r"[/@?#&;:\[\]\s]", secret)}
    spellings = {
        spelling
        for secret in own | _secrets_of_environment() | set(_path_tokens(uri))
        for spelling in (secret, unquote(secret), quote(secret, safe=""))
    }
    for secret in sorted(filter(None, spellings), key=len, reverse=True):
        pattern = re.escape(secret) if len(secret) >= _LONG else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, MASK, text, flags=re.IGNORECASE)
    return text


def redact_value(value: str, uri: str) -> str:
    """A parameter or a tag, without the store's login or any URI's password.

    Scripts log all their arguments, the tracking URI among them. The rest must stay as it is, and
    `abfss://container@account` holds no secret.
    """
    if len(value) < _LONG:
        return value
    if value in _secrets_of(uri) | _secrets_of_environment():
        return MASK
    value = value.replace(uri, masked(uri))
    with_password = rf"(?i)\b{_SCHEME}([^\s/:]*:(?!\d+/)\S*@|\S*[?&;](password|pwd)=)[^\s'\"]*"
    return re.sub(with_password, lambda found: with_masked_login(found[0]), value)


def _secrets_of(uri: str) -> set[str]:
    _, login, _, options = _split(uri)
    user, _, password = login.partition(":")
    secrets = {password, *re.findall(r"[?&;#](?:[^&;=]*=)?([^&;]*)", unquote(options))}
    if not password or len(user) >= _SHORTEST_TOKEN:  # A token can take the user's place.
        secrets.add(user)
    return secrets - {""}


def _secrets_of_environment() -> set[str]:
    return {os.environ[name].strip() for name in os.environ if _SECRET_VARIABLE.fullmatch(name)} - {""}
