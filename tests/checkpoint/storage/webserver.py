"""A static web server on loopback, with the habits of real ones as options."""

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
    absent: int = 404
    status: int | None = None  # The answer to every request.
    cut: bool = False  # Close the connection halfway through a long body.
    query: str = ""  # What a signed URL must carry.
    after_request: object = None
    sent: list = field(default_factory=list)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, target = self.server.site, urlsplit(self.path)
        if target.path.startswith("/moved/"):
            return self.answer(302, b"", Location=self.path.removeprefix("/moved"))
        file = site.root / unquote(target.path).lstrip("/")
        if site.status or target.query != site.query:
            return self.answer(site.status or 403, b"")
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
        try:
            self.wfile.write(body[: len(body) // 2] if site.cut and len(body) > 1 else body)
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
