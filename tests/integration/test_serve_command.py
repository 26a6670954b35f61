"""The options, the output and the shutdown of `lightning serve`."""

import signal
import socket
from pathlib import Path

import pytest
import requests
from helpers import run_cli_expecting_error, start_process
from serving import API_KEY


@pytest.fixture(autouse=True)
def isolate_process(monkeypatch):
    monkeypatch.delenv("DCI_API_KEY", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_port_in_use_is_reported_before_the_checkpoint_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        message = run_cli_expecting_error("serve", "--ckpt_path=absent", "--port", listener.getsockname()[1])
    assert "is in use. Choose another with --port" in message


@pytest.mark.parametrize(
    ("option", "api_key", "expected"),
    [
        ("--host=0.0.0.0", "", "export DCI_API_KEY="),
        ("--host=::", "", "export DCI_API_KEY="),
        ("--host=127.0.0.1", "secret", "16 or more"),
        ("--port=65536", "", "from 0 to 65535"),
    ],
)
def test_invalid_settings_bind_no_socket(option, api_key, expected, monkeypatch):
    monkeypatch.setenv("DCI_API_KEY", api_key)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("create_server was called"))
    message = run_cli_expecting_error("serve", "--ckpt_path=absent", option)
    assert expected in message and "secret" not in message


def test_server_hides_its_key_and_deletes_its_uploads(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("DCI_API_KEY", API_KEY)
    server = start_process("serve", "--ckpt_path", trained / "best.ckpt", "--port=0")
    try:
        url = next(line for line in server.stdout if line.startswith("Page: ")).split()[1]
        assert url.startswith("http://127.0.0.1:") and requests.get(url).status_code == 401
        assert requests.get(f"{url}/v1/models", auth=("", API_KEY)).json()["data"][0]["id"] == trained.name
        requests.post(f"{url}/gradio_api/upload", files={"files": ("scan.png", b"pixels")}, auth=("", API_KEY))
        assert list(Path().glob("dci-uploads-*/*/scan.png"))
    finally:
        server.terminate()
        output = server.stdout.read()
        server.communicate(timeout=60)
    assert not any(text in output for text in (API_KEY, "scan.png", "Traceback"))
    assert not list(Path().glob("dci-uploads-*"))
