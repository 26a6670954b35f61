"""Downloads, from a server on loopback."""

import hashlib
import io
import json
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import generated
import pytest
from helpers import find_free_port

from dci_lightning.datamodules import SLAKE, SLAKECP, VQARAD, PathVQA
from dci_lightning.utils.errors import UserError

SLAKE_LISTING = "/api/datasets/BoKelvin/SLAKE/tree/main"
SLAKE_ARCHIVE = "/datasets/BoKelvin/SLAKE/resolve/main/imgs.zip"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        self.server.authorizations[path] = self.headers.get("Authorization")
        failures = self.server.failures.get((self.command, path))
        status = failures.pop() if failures else 200 if path in self.server.files else 404
        body = self.server.files[path] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{compute_sha256(body)}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        if status == 429:
            self.send_header("Retry-After", 7)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if path in self.server.interrupted else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def create_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def read_files(directory, pattern):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def create_hub_routes(repository, files):
    tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
    for entry in tree:
        if not entry["path"].endswith("json"):
            entry["lfs"] = {"oid": compute_sha256(files[entry["path"]]), "size": entry["size"], "pointerSize": 130}
    served = {f"/datasets/{repository}/resolve/main/{name}": data for name, data in files.items()}
    return served | {f"/api/datasets/{repository}/tree/main": json.dumps(tree).encode()}


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Record retry delays without sleeping."""
    monkeypatch.setattr(time, "sleep", (recorded := []).append)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    return recorded


@pytest.fixture
def server(tmp_path, monkeypatch, empty_cache):
    rad, slake = (
        generated.write_vqarad(tmp_path / "rad"),
        generated.write_slake(tmp_path / "slake", validation="validation.json"),
    )
    cp = read_files(generated.write_slake(tmp_path / "cp", images=slake), "*.json")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.interrupted, server.failures, server.authorizations = [], set(), {}, {}
    server.files = {
        "/questions": (rad / "VQA_RAD Dataset Public.json").read_bytes(),
        "/images": create_zip(read_files(rad / "VQA_RAD Image Folder", "*")),
        **create_hub_routes(
            "BoKelvin/SLAKE", read_files(slake, "*.json") | {"imgs.zip": create_zip(read_files(slake, "imgs/*/*"))}
        ),
        **create_hub_routes(
            "flaviagiammarino/path-vqa", read_files(generated.write_pathvqa_parquet(tmp_path / "path"), "data/*")
        ),
        **{f"/cp/{name}": data for name, data in cp.items()},
    }
    url, sizes = f"http://127.0.0.1:{server.server_port}", {"train": 32, "val": 8, "test": 12}
    for datamodule_class, values in {
        VQARAD: {
            "questions_url": f"{url}/questions",
            "questions_sha256": compute_sha256(server.files["/questions"]),
            "images_url": f"{url}/images",
            "published": {"train": 99, "test": 24},
        },
        SLAKE: {"hub": url, "published": sizes},
        SLAKECP: {
            "files_url": f"{url}/cp",
            "sha256": {name: compute_sha256(data) for name, data in cp.items()},
            "published": sizes,
        },
        PathVQA: {"hub": url, "published": sizes},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(datamodule_class, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("datamodule_class", [VQARAD, SLAKE, SLAKECP, PathVQA])
def test_concurrent_callers_download_each_file_once(server, datamodule_class):
    with ThreadPoolExecutor(2) as pool:
        counts = set(pool.map(lambda _: len(datamodule_class().get_records("test")), range(3)))
    assert counts == {datamodule_class().published["test"]}
    assert len(server.requests) == len(set(server.requests)) > 0


@pytest.mark.parametrize("fault", ["interrupted", "altered", "image missing", "image damaged", "escapes"])
def test_invalid_download_is_not_cached(server, empty_cache, tmp_path, fault):
    original_files = dict(server.files)
    images = read_files(tmp_path / "rad" / "VQA_RAD Image Folder", "*")
    if fault == "interrupted":
        server.interrupted.add("/images")
    elif fault == "altered":
        server.files["/questions"] += b" "
    elif fault == "image missing":
        server.files["/images"] = create_zip(dict(list(images.items())[1:]))
    else:
        server.files["/images"] = create_zip(images | {"../../escaped" if fault == "escapes" else "synpic0.jpg": b"x"})
    with pytest.raises(UserError, match="could not be downloaded"):
        VQARAD().get_records("test")
    assert not (empty_cache / "data" / "vqa-rad").exists() and not list(tmp_path.rglob("escaped"))
    server.files, server.interrupted = original_files, set()
    assert len(VQARAD().get_records("test")) == 24


def test_a_hub_file_is_checked_against_its_listed_hash(server):
    original = server.files[SLAKE_ARCHIVE]
    server.files[SLAKE_ARCHIVE] = original[::-1]
    with pytest.raises(UserError, match="SHA256"):
        SLAKE().get_records("test")
    server.files[SLAKE_ARCHIVE] = original
    assert len(SLAKE().get_records("test")) == 12


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("datamodule_class", "method", "path"),
    [
        (SLAKE, "GET", SLAKE_LISTING),
        (SLAKE, "HEAD", SLAKE_ARCHIVE),
        (SLAKE, "GET", SLAKE_ARCHIVE),
        (VQARAD, "GET", "/images"),
    ],
)
def test_transient_errors_are_retried(server, delays, datamodule_class, method, path, status):
    server.failures[method, path] = [status, status]
    assert len(datamodule_class().get_records("test")) == datamodule_class().published["test"]
    assert server.requests.count((method, path)) >= 3
    assert status != 429 or max(delays) >= 7


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize(
    ("datamodule_class", "method", "path"), [(SLAKE, "HEAD", SLAKE_ARCHIVE), (VQARAD, "GET", "/images")]
)
def test_persistent_error_shows_its_status(server, datamodule_class, method, path, status):
    server.failures[method, path] = [status] * 100
    with pytest.raises(UserError, match=rf"\b{status}\b"):
        datamodule_class().get_records("test")
    assert (server.requests.count((method, path)) == 1) == (status == 403)


def test_token_is_sent_to_the_hub_only(server):
    SLAKECP().get_records("test")
    assert server.authorizations[SLAKE_LISTING] == server.authorizations[SLAKE_ARCHIVE] == "Bearer hf_test"
    assert server.authorizations["/cp/test.json"] is None


def test_connection_error_names_the_address_and_the_directory(monkeypatch, empty_cache):
    monkeypatch.setattr(VQARAD, "questions_url", f"http://127.0.0.1:{find_free_port()}/")
    with pytest.raises(UserError) as error:
        VQARAD().get_records("test")
    assert VQARAD.address in str(error.value) and str(empty_cache / "data" / "vqa-rad") in str(error.value)
    generated.write_vqarad(empty_cache / "data" / "vqa-rad")
    assert len(VQARAD().get_records("test")) == 24
