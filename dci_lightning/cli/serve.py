"""`lightning serve`. Its options are checked and its port is bound before the slow imports."""

import errno
import os
import re
import signal
import socket
import tempfile
from pathlib import Path

from dci_lightning.inference.access import is_loopback
from dci_lightning.utils.errors import UserError, require

# An option's value would be visible in the process list.
API_KEY_VARIABLE = "DCI_API_KEY"
MIN_API_KEY_LENGTH = 16


def serve(ckpt_path: str, host: str, port: int, abstain: bool) -> None:
    api_key = _read_api_key()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Gradio would keep uploads in a directory that every user of the machine can read.
    with _create_listener(host, port, api_key) as listener, tempfile.TemporaryDirectory(prefix="dci-uploads-") as path:
        os.environ["GRADIO_TEMP_DIR"] = path
        from dci_lightning.inference.predictor import Predictor
        from dci_lightning.inference.server import create_server

        server = create_server(Predictor(ckpt_path, abstain=abstain), _get_model_name(ckpt_path), api_key)
        print(_describe_address(listener, api_key), flush=True)
        server.run([listener])


def _read_api_key() -> str:
    api_key = os.environ.get(API_KEY_VARIABLE, "")
    require(
        not api_key or re.fullmatch(rf"[!-~]{{{MIN_API_KEY_LENGTH},}}", api_key),
        f"{API_KEY_VARIABLE} must be {MIN_API_KEY_LENGTH} or more printable ASCII characters, without spaces.",
    )
    return api_key


def _create_listener(host: str, port: int, api_key: str) -> socket.socket:
    require(0 <= port <= 65535, f"--port ({port}) must be from 0 to 65535.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        require(
            api_key or is_loopback(str(address[0])),
            f"--host {host} is reachable from other machines, so it requires an API key. Set one first:\n"
            f"  export {API_KEY_VARIABLE}=$(openssl rand -hex 16)",
        )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Choose another with --port, or any free one with --port 0."
            ) from None
        raise UserError(f"Cannot listen on --host {host!r} and --port {port}: {error}") from None
    # Connections inherit it. Nagle's algorithm would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _get_model_name(ckpt_path: str) -> str:
    path = Path(ckpt_path).expanduser().resolve()
    return path.parent.name if path.name == "best.ckpt" else path.name.removesuffix(".ckpt")


def _describe_address(listener: socket.socket, api_key: str) -> str:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
    lines = [f"Page: {url}", f"API:  {url}/v1"]
    if api_key:
        lines.append(f"Both require {API_KEY_VARIABLE}. In a browser, it is the password, with any user name.")
    if not is_loopback(host):
        lines.append("HTTP does not encrypt the key or the images. On an untrusted network, use a TLS proxy.")
    return "\n".join(lines)
