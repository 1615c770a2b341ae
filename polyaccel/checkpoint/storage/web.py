"""Read-only storage behind an http:// or https:// URL.

fsspec's client is not used. It reports a server that is down as a file that is absent, and
`missing_ok` would then start a run from scratch.
"""

from __future__ import annotations

import base64
import errno
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import NoReturn
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from polyaccel.checkpoint.storage.base import Blob, Storage
from polyaccel.checkpoint.storage.spool import BLOCK, FetchedBlob, WholeBlob, spool
from polyaccel.errors import InvalidValueError, UnsupportedError

TIMEOUT = 60.0
"""The seconds for which a server may stay silent."""

_ERRNO = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    410: errno.ENOENT,
    416: errno.ERANGE,
}
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class WebStorage(Storage):
    """A URL. Its password and its query, which may hold a signature, are kept out of messages."""

    def __init__(self, url: str) -> None:
        try:
            self._parts = urlsplit(url)
        except ValueError as error:
            raise InvalidValueError(f"The checkpoint's URL is malformed: {error}.") from None
        public = self._parts._replace(
            netloc=self._parts.netloc.rpartition("@")[2],
            path=quote(self._parts.path, safe="/%:@!$&'()*+,;="),
            query=quote(self._parts.query, safe=string.punctuation),
            fragment="",
        )
        self._url = public.geturl()
        self.location = public._replace(query="").geturl()

    def child(self, name: str) -> WebStorage:
        path = f"{self._parts.path.rstrip('/')}/{quote(name)}"
        return WebStorage(self._parts._replace(path=path).geturl())

    @contextmanager
    def _get(self, start: int, stop: int | None) -> Iterator[HTTPResponse]:
        request = Request(self._url)
        if stop is not None:
            request.add_header("Range", f"bytes={start}-{stop - 1}")
        if self._parts.username is not None:
            pair = f"{unquote(self._parts.username)}:{unquote(self._parts.password or '')}"
            token = base64.b64encode(pair.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        try:
            with urlopen(request, timeout=TIMEOUT) as response:
                yield response
        except HTTPError as error:
            error.close()
            reason = f"HTTP {error.code} {error.reason}"
            raise OSError(_ERRNO.get(error.code, errno.EIO), reason, self.location) from None
        except (HTTPException, OSError) as error:
            reason = f"The download failed ({getattr(error, 'reason', None) or repr(error)})"
            raise OSError(errno.EIO, reason, self.location) from error

    def is_file(self) -> bool:
        try:
            with self._get(0, 1) as response:
                # A server redirects a folder to its listing.
                return not urlsplit(response.url).path.endswith("/")
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno == errno.ERANGE:  # An empty file has no first byte.
                return True
            raise

    def names(self) -> list[str]:
        return []

    def open(self) -> Blob:
        try:
            with self._get(0, BLOCK) as response:
                if response.status != 206:  # The server ignores ranges.
                    return WholeBlob(spool(_body(response)))
                size, version = _describe(response, 0)
                head = response.read(BLOCK)
        except OSError as error:
            if error.errno == errno.ERANGE:
                return WholeBlob(b"")
            raise

        def fetch(start: int, stop: int) -> bytes:
            with self._get(start, stop) as response:
                if response.status == 206 and _describe(response, start) == (size, version):
                    data = response.read(stop - start)
                    if len(data) < stop - start:
                        raise HTTPException("the connection closed early")
                    return data
            raise OSError(errno.ESTALE, "The file changed while it was being read", self.location)

        if len(head) < min(size, BLOCK):
            raise OSError(errno.EIO, "The download was cut short", self.location)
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


def _body(response: HTTPResponse) -> Iterator[bytes]:
    while piece := response.read(BLOCK):
        yield piece
    if response.length:
        raise HTTPException(f"the connection closed {response.length} bytes early")
