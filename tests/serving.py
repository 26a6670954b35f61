"""Run the server of `lightning serve` in this process, where a test can replace the model's methods."""

import base64
import contextlib
import socket
import threading
from pathlib import Path

import pytest

from dci_lightning.inference.server import create_server

API_KEY = "0123456789:abcdef"


@contextlib.contextmanager
def run_server(predictor, upload_directory, api_key=""):
    """Yield the URL. The socket already listens, so a client need not wait for the server."""
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setenv("GRADIO_TEMP_DIR", str(upload_directory))
        server = create_server(predictor, "phantom", api_key)
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def create_image_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def create_messages(question, *paths):
    urls = [f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}" for path in paths]
    return [{"role": "user", "content": [*map(create_image_part, urls), {"type": "text", "text": question}]}]
