"""Names that a process holds in the cache, such as the shards that it maps and the keys that it is computing."""

import os
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dci_lightning.utils.files import get_cache_directory


class Lease:
    """Holds names until it is released or garbage-collected, or its process ends.

    It is a file of names with a lock, which the operating system releases if the process is killed.
    """

    def __init__(self) -> None:
        self.path: Path | None = None
        self.finalizer: weakref.finalize | None = None

    def add_names(self, names: Iterable[str]) -> None:
        if self.path is None:
            path = get_lease_directory() / f"{uuid.uuid4().hex}.lease"
            lock = FileLock(path.with_suffix(".lock"), thread_local=False)
            lock.acquire()
            self.path, self.finalizer = path, weakref.finalize(self, _release_lease, path, lock, os.getpid())
        with self.path.open("a") as file:
            file.writelines(f"{name}\n" for name in names)

    def release(self) -> None:
        if self.finalizer:
            self.finalizer()
        self.path = self.finalizer = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lease, ()


def _release_lease(path: Path, lock: BaseFileLock, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked worker must not release its parent's lease.
        with suppress(OSError):
            lock.release()
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)


def read_leased_names() -> set[str]:
    """The names in all active leases. Leases of terminated processes are deleted."""
    names: set[str] = set()
    for path in get_lease_directory().glob("*.lease"):
        lock = FileLock(path.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            with suppress(FileNotFoundError):
                names.update(path.read_text().splitlines())
        else:
            _release_lease(path, lock, os.getpid())
    return names


def get_lease_directory() -> Path:
    return get_cache_directory() / "leases"
