"""Read-only storage behind an http:// or https:// URL.

fsspec's client is not used. It reports a server that is down as a file that is absent, and
`missing_ok` would then start a run from scratch.
"""

from __future__ import annotations

import base64
import errno
import re
import ssl
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any, NoReturn, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener, urlopen

from polyaccel.checkpoint.storage.base import Blob, Storage, file_changed
from polyaccel.checkpoint.storage.redaction import has_password, redact, redacting
from polyaccel.checkpoint.storage.retries import PassingError, with_retries
from polyaccel.checkpoint.storage.spool import BLOCK, FetchedBlob, WholeBlob, spool
from polyaccel.errors import InvalidValueError, UnsupportedError

T = TypeVar("T")

TIMEOUT = 60.0
"""The seconds for which a server may stay silent."""

_ERRNO = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    410: errno.ENOENT,
    416: errno.ERANGE,
}
_PASSING = {408, 425, 429, 500, 502, 503, 504}
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class _KeepCredentials(HTTPRedirectHandler):
    """Sends the password along a redirect within one server, or from http to its https."""

    def redirect_request(self, old: Request, *details: Any) -> Request | None:
        new = super().redirect_request(old, *details)
        if new and (password := old.get_header("Authorization")):
            before, after = _server(old.full_url), _server(new.full_url)
            host = before[1]
            if after == before or (before, after) == (("http", host, 80), ("https", host, 443)):
                new.add_unredirected_header("Authorization", password)
        return new


def _server(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


class WebStorage(Storage):
    """A URL. Its password and its query, which may hold a signature, are kept out of messages."""

    can_list = False

    def __init__(self, url: str) -> None:
        self._given = url
        try:
            with redacting(url):
                self._parts = urlsplit(url)
        except ValueError as error:
            raise InvalidValueError(f"The checkpoint's URL is malformed: {error}.") from None
        if has_password(url) and self._parts.password is None:
            raise InvalidValueError(
                f"The password in {redact(url)} holds a /, a ? or a #. Write those as %2F, %3F "
                "and %23."
            )
        public = self._parts._replace(
            netloc=self._parts.netloc.rpartition("@")[2],
            path=quote(self._parts.path, safe="/%:@!$&'()*+,;="),
            query=quote(self._parts.query, safe=string.punctuation),
            fragment="",
        )
        self._url = public.geturl()
        self.location = redact(self._url)

    def child(self, name: str) -> WebStorage:
        path = f"{self._parts.path.rstrip('/')}/{quote(name)}"
        return WebStorage(self._parts._replace(path=path).geturl())

    def parent(self) -> WebStorage:
        path = self._parts.path.rstrip("/").rpartition("/")[0]
        return WebStorage(self._parts._replace(path=path).geturl())

    def _get(self, start: int, stop: int, read: Callable[[HTTPResponse], T]) -> T:
        """What `read` makes of the answer to a request for a range."""

        def attempt() -> T:
            with redacting(self._given):
                return self._get_once(start, stop, read)

        return with_retries(attempt)

    def _get_once(self, start: int, stop: int, read: Callable[[HTTPResponse], T]) -> T:
        request = Request(self._url)
        request.add_header("Range", f"bytes={start}-{stop - 1}")
        send: Callable[..., HTTPResponse] = urlopen
        if self._parts.username is not None:
            pair = f"{unquote(self._parts.username)}:{unquote(self._parts.password or '')}"
            token = base64.b64encode(pair.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
            send = build_opener(_KeepCredentials).open
        try:
            with send(request, timeout=TIMEOUT) as response:
                return read(response)
        except HTTPError as error:
            error.close()
            reason = f"HTTP {error.code} {error.reason}"
            if error.code in _PASSING:
                pause = error.headers.get("Retry-After", "")
                seconds = float(pause) if pause.isdecimal() else 0
                raise PassingError(reason, self.location, seconds) from None
            raise OSError(_ERRNO.get(error.code, errno.EIO), reason, self.location) from None
        except (HTTPException, OSError) as error:
            cause = getattr(error, "reason", None)
            reason = f"The download failed ({cause or repr(error)})"
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise OSError(errno.EIO, reason, self.location) from error
            raise PassingError(reason, self.location) from error

    def _answering_url(self) -> str | None:
        """The URL that answers after any redirects; None if nothing is there."""
        try:
            return self._get(0, 1, lambda response: response.url)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno == errno.ERANGE:  # An empty file has no first byte.
                return self._url
            raise

    def is_file(self) -> bool:
        url = self._answering_url()
        return url is not None and not urlsplit(url).path.endswith("/")  # A folder's index page.

    def names(self) -> list[str]:
        return []

    def check_reachable(self) -> None:
        if self._answering_url() is not None:
            raise OSError("it is a folder, and a web server lists no steps. Pass step=")

    def open(self) -> Blob:
        try:
            return self._get(0, BLOCK, self._open)
        except OSError as error:
            if error.errno == errno.ERANGE:
                return WholeBlob(b"")
            raise

    def _open(self, first: HTTPResponse) -> Blob:
        if first.status != 206:  # The server ignores ranges.
            return WholeBlob(spool(_body(first)))
        size, version = _describe(first, 0)

        def fetch(start: int, stop: int) -> bytes:
            def read(response: HTTPResponse) -> bytes | None:
                same = response.status == 206 and _describe(response, start) == (size, version)
                return _exactly(response, stop - start) if same else None

            with suppress(FileNotFoundError):
                if data := self._get(start, stop, read):
                    return data
            raise file_changed(self.location)

        head = _exactly(first, min(size, BLOCK))
        return WholeBlob(head) if size <= BLOCK else FetchedBlob(size, fetch, head)

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"Cannot save to {self}: a web address can only be loaded from. "
            "Save to a folder, or to storage such as s3:// or gs://."
        )

    def make_folder(self) -> NoReturn:
        self._refuse()

    def create(self) -> NoReturn:
        self._refuse()

    def replace(self, draft: Storage) -> NoReturn:
        self._refuse()

    def remove(self) -> NoReturn:
        self._refuse()


def _describe(response: HTTPResponse, start: int) -> tuple[int, str | None]:
    """The whole file's size and version, from the answer to a request for a range."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if match is None or int(match[1]) != start:
        raise HTTPException("the server sent another range than the one asked for")
    return int(match[2]), response.headers.get("ETag") or response.headers.get("Last-Modified")


def _exactly(response: HTTPResponse, length: int) -> bytes:
    if len(data := response.read(length)) < length:
        raise HTTPException("the connection closed early")
    return data


def _body(response: HTTPResponse) -> Iterator[bytes]:
    while piece := response.read(BLOCK):
        yield piece
    if response.length:
        raise HTTPException(f"the connection closed {response.length} bytes early")
