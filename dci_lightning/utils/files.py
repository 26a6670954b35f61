"""The cache directory, content hashes and atomic file writes."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from dci_lightning.utils.errors import UserError, get_first_line


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("dci-lightning")


@contextmanager
def guard_cache_write(*error_types: type[Exception]) -> Iterator[None]:
    """Create the cache directory, and convert an OSError or one of `error_types` in the block to a UserError."""
    directory = get_cache_directory()
    caught_types: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        # Owner-only, because the cache holds copies of medical images.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except caught_types as error:
        raise UserError(
            f"Cannot write to the cache directory {directory}: {get_first_line(error)}. "
            "Free disk space, or set XDG_CACHE_HOME to a writable directory."
        ) from None


def compute_hash(value: object) -> str:
    """Return a stable 128-bit hex digest of bytes or of a JSON-serializable value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds. `durable` adds an fsync."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def create_numbered_directory(parent: Path, prefix: str) -> Path:
    """Create the next numbered directory. Concurrent processes get distinct numbers."""
    parent.mkdir(parents=True, exist_ok=True)
    suffixes = (path.name.removeprefix(prefix) for path in parent.glob(f"{prefix}*"))
    number = max((int(suffix) + 1 for suffix in suffixes if suffix.isdecimal()), default=0)
    while True:
        try:
            (directory := parent / f"{prefix}{number}").mkdir()
            return directory
        except FileExistsError:
            number += 1


def list_files(path: Path, patterns: Sequence[str] = ("[!.]*",)) -> list[Path]:
    """Return `path` itself, or if it is a directory, its files that match `patterns`."""
    return sorted(p for pattern in patterns for p in path.glob(pattern) if p.is_file()) if path.is_dir() else [path]
