"""A loopback server that answers as the Hub's and OSF's file endpoints do."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0].replace(COMMIT, "main")
        body = self.server.files.get(path)
        status = self.server.pending_statuses.pop((self.command, path), 404 if body is None else 200)
        is_redirect = status == 200 and path in self.server.redirected_paths and not self.path.endswith("?storage")
        self.send_response(302 if is_redirect else status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", etag := hashlib.sha256(path.encode()).hexdigest())
        if is_redirect:
            self.send_header("Location", f"{self.server.url}{path}?storage")
            self.send_header("X-Linked-Etag", etag)
            self.send_header("X-Linked-Size", len(body))
        body = body if status == 200 and not is_redirect else b""
        if not self.path.endswith("?zip="):
            # OSF streams a directory's archive, so its size is unknown.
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
        self.redirected_paths = set()  # as for the Hub's large files, and OSF's short addresses

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
