"""A loopback server that answers as the Hub's file endpoints do."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0].replace(COMMIT, "main")
        body = self.server.files.get(path)
        status = self.server.pending_statuses.pop((self.command, path), 404 if body is None else 200)
        body = body if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(path.encode()).hexdigest())
        self.send_header("Content-Length", len(body))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class MirrorServer(ThreadingHTTPServer):
    """Serves `files`, which maps paths to bytes, inside a `with` block."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}"
        self.pending_statuses = {}  # (method, path): the status of the next response

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
