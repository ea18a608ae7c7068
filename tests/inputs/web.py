"""A web server on 127.0.0.1 whose faults can be scripted, and the record of its requests."""

import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

DROP, HANG = "drop", "hang"


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


class Traffic:
    """``answer`` gives a request's fault: a status, DROP, HANG, or None to serve it."""

    def __init__(self):
        self.reset()

    def reset(self, gather=1):
        """Hold the next requests until ``gather`` of them are in flight, which ``gathered`` then tells."""
        self.log, self.answer, self.gathered = [], lambda request: None, False
        self._barrier = threading.Barrier(gather, action=lambda: setattr(self, "gathered", True), timeout=10)

    def admit(self, *request):
        self.log.append(Request(*request))
        if not self.gathered:
            with suppress(threading.BrokenBarrierError):
                self._barrier.wait()
        return self.answer(Request(*request))


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, file, wanted = self.server, Path(self.translate_path(self.path)), self.headers["Range"]
        fault = server.traffic.admit(self.command, self.path, wanted)
        if fault == HANG:
            server.closing.wait()
        if fault in (DROP, HANG):
            return
        status = fault or (200 if file.is_file() else 404)
        content = file.read_bytes() if status == 200 else b""
        if status == 200 and wanted and server.ranges:
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            status = 206
            content = content[int(first) : int(last or len(content)) + 1] if first else content[-int(last) :]
        self.send_response(status)
        if server.lengths:
            self.send_header("Content-Length", str(len(content)))
        if fault and server.retry_after:
            self.send_header("Retry-After", str(server.retry_after))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    ranges = lengths = True
    retry_after = None


@contextmanager
def serving(folder):
    with Server(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.traffic, server.closing = Traffic(), threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
