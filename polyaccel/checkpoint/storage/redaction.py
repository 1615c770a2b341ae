"""Keeps the secrets of a URL, its password and its query, out of every message."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

# A password may hold / and @, so it runs to the last @. Digits and a slash are a port.
_PASSWORD = re.compile(r"://[^/:\[]*(:(?!\d{1,5}[/?]).*)@", re.DOTALL)
# In a bucket, ? may be a part of a name, unless it starts a parameter.
_QUERY = re.compile(r"(\?[\w.-]+=.*)", re.DOTALL)
# On the web, the user's name may be a token, and so may a query of any form.
_WEB_USER = re.compile(r"(?i)^https?://([^/]*@)")
_WEB_QUERY = re.compile(r"(?is)^https?://[^?#]*([?#].*)")
_PIECE = re.compile(r"[\w%+~-]{6,}")


def _secret_spans(url: str) -> list[tuple[int, int]]:
    matches = (pattern.search(url) for pattern in (_PASSWORD, _QUERY, _WEB_USER, _WEB_QUERY))
    return [match.span(1) for match in matches if match]


def has_password(url: str) -> bool:
    return _PASSWORD.search(url) is not None


def redact(url: str) -> str:
    """The URL without its secrets."""
    hidden = {at for span in _secret_spans(url) for at in range(*span)}
    return "".join(character for at, character in enumerate(url) if at not in hidden)


@contextmanager
def redacting(url: str) -> Iterator[None]:
    """Remove the URL's secrets from any error of the block, and from the errors behind it."""
    try:
        yield
    except Exception as error:
        whole = [url[start:end] for start, end in _secret_spans(url)]
        # A client may quote a secret decoded, or only the part of it that it took for a host.
        values = re.sub(r"[?&][\w.-]+=", " ", " ".join(whole))
        pieces = [text for text in whole if len(text) > 1]
        pieces += _PIECE.findall(f"{values} {unquote(values)}")
        if pieces:
            secrets = re.compile("|".join(map(re.escape, sorted(pieces, key=len, reverse=True))))
            if not _scrub(error, secrets, set()):
                # It keeps its text in its own way, and so cannot be passed on.
                plain = OSError(f"{type(error).__name__}: {secrets.sub('***', str(error))}")
                try:
                    raise plain from None
                finally:
                    plain.__context__ = None
        raise


def _scrub(error: BaseException, secrets: re.Pattern[str], seen: set[int]) -> bool:
    """Rewrite an error in place, and return whether it is now free of secrets."""
    if id(error) in seen:
        return True
    seen.add(id(error))

    def clean(value: object) -> object:
        return secrets.sub("***", repr(value)) if secrets.search(repr(value)) else value

    error.args = tuple(secrets.sub("***", a) if type(a) is str else clean(a) for a in error.args)
    for name in ("filename", "filename2", "strerror", *vars(error)):
        if isinstance(text := getattr(error, name, None), str):
            with suppress(AttributeError):
                setattr(error, name, secrets.sub("***", text))
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(error, link)) and not _scrub(earlier, secrets, seen):
            setattr(error, link, None)
    if secrets.search(f"{error} {error!r}"):
        seen.remove(id(error))
        return False
    return True
