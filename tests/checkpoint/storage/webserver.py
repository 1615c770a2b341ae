"""A static web server on loopback, with the habits of real ones as options."""

import base64
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Site:
    root: Path
    url: str = ""
    ranges: bool = True
    indexes: bool = False  # A folder has a page of its own.
    absent: int = 404
    status: int | None = None  # The answer to every request.
    cut: bool = False  # Close the connection halfway through a long body.
    query: str = ""  # What a signed URL must carry.
    password: str = ""  # As "user:secret", for Basic authentication.
    moved_to: str = ""  # The server that /moved/ leads to, if not this one.
    faults: list = field(default_factory=list)  # For the next requests: None, a status or "cut".
    passwords_seen: list = field(default_factory=list)
    after_request: object = None
    sent: list = field(default_factory=list)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, target = self.server.site, urlsplit(self.path)
        site.passwords_seen.append(given := self.headers.get("Authorization"))
        self.fault = site.faults.pop(0) if site.faults else None
        if isinstance(self.fault, int):
            return self.answer(self.fault, b"", **{"Retry-After": 7} if self.fault == 429 else {})
        if site.password and given != f"Basic {base64.b64encode(site.password.encode()).decode()}":
            return self.answer(401, b"")
        if target.path.startswith("/moved/"):
            return self.answer(302, b"", Location=site.moved_to + self.path.removeprefix("/moved"))
        file = site.root / unquote(target.path).lstrip("/")
        if site.status or target.query != site.query:
            return self.answer(site.status or 403, b"")
        if site.indexes and file.is_dir():
            slash = target.path.endswith("/")
            return self.answer(200 if slash else 301, b"<html>", Location=f"{target.path}/")
        if not file.is_file():
            return self.answer(site.absent, b"")
        data, tag = file.read_bytes(), f'"{file.stat().st_ino}"'
        if site.after_request:
            site.after_request(self.headers.get("Range"))
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and site.ranges):
            return self.answer(200, data, ETag=tag)
        start, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        if start > last:
            return self.answer(416, b"")
        span = {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
        self.answer(206, data[start : last + 1], ETag=tag, **span)

    def answer(self, status, body, **headers):
        site = self.server.site
        site.sent.append(len(body))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        cut = (site.cut or self.fault == "cut") and len(body) > 1
        try:
            self.wfile.write(body[: len(body) // 2] if cut else body)
        except ConnectionError:  # A client that only looks for the file hangs up early.
            self.close_connection = True

    def log_message(self, *args):
        pass


@contextmanager
def serve(root, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.site = Site(root, f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.site
        finally:
            server.shutdown()
            thread.join()
