"""An on-disk cache of tensors, keyed by a hash of their inputs."""

import logging
import time
import uuid
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any, NoReturn

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dci_lightning.utils.cache_limit import EVICTABLE_KINDS, free_space, protect_shard
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash, get_cache_directory, guard_cache_write, write_atomically
from dci_lightning.utils.leases import Lease, read_leased_names
from dci_lightning.utils.progress import report_progress

log = logging.getLogger(__name__)

CacheEntry = dict[str, Tensor]
SHARD_FORMAT_VERSION = 2
# An interrupted job loses at most this much.
SHARD_BYTES = 64 * 2**20
# A process claims this many batches at a time, so that others can compute the rest.
CLAIM_BATCH_COUNT = 16
POLL_INTERVAL_SECONDS = 0.1


class TensorCache:
    """Entries in safetensors shards, each with a checksum in the shard's metadata.

    The shards that an instance has read or written are not evicted while it exists.

    Args:
        kind: The name of the cache's subdirectory and progress bar.
        recipe: Everything besides its key that determines an entry, as JSON values. Each recipe has its own directory.
    """

    def __init__(self, kind: str, recipe: object) -> None:
        self.kind = kind
        self.directory = get_cache_directory() / kind / compute_hash([SHARD_FORMAT_VERSION, recipe])
        self.lease = Lease() if kind in EVICTABLE_KINDS else None

    def get_or_compute(
        self, keys: Iterable[str], compute: Callable[[Sequence[str]], Iterable[CacheEntry | None]], batch_size: int
    ) -> dict[str, CacheEntry]:
        """Return memory-mapped entries by key, computing those that are missing or damaged.

        Concurrent processes divide the missing keys, and each waits only for its own request's.

        Args:
            keys: The requested keys, which must not contain "/".
            compute: Returns one entry for each key of a batch, or None for a key that has no entry.
            batch_size: The maximum number of keys in one call to `compute`.
        """
        entries: dict[str, CacheEntry] = {}
        missing_keys, known_shards = dict.fromkeys(keys), set[Path]()

        def read_new_shards() -> None:
            for shard in sorted(set(self.directory.glob("*.safetensors")) - known_shards):
                known_shards.add(shard)
                for key, entry in self._read_entries(shard, missing_keys).items():
                    entries[key] = entry
                    del missing_keys[key]

        # Shards are written atomically, so a complete hit needs no lock.
        read_new_shards()
        with ExitStack() as stack:
            is_long, claim = len(missing_keys) > batch_size, Lease()
            stack.callback(claim.release)
            advance = (
                stack.enter_context(report_progress(f"Caching {self.kind}", len(missing_keys))) if is_long else int
            )
            while missing_count := len(missing_keys):
                with guard_cache_write(), FileLock(self.directory / "claims.lock"):
                    # In this order, as a claim is released only after its shard is written.
                    claimed_names = read_leased_names()
                    read_new_shards()
                    unclaimed = (key for key in missing_keys if self._get_claim_name(key) not in claimed_names)
                    if claimed_keys := [*islice(unclaimed, CLAIM_BATCH_COUNT * batch_size)]:
                        claim.add_names(map(self._get_claim_name, claimed_keys))
                advance(missing_count - len(missing_keys))
                if claimed_keys:
                    batches = [*batched(claimed_keys, batch_size, strict=False)]
                    entries |= self._compute_entries(batches, compute, len(missing_keys), advance)
                    claim.release()
                    for key in claimed_keys:
                        del missing_keys[key]
                elif missing_keys:
                    time.sleep(POLL_INTERVAL_SECONDS)
        return entries

    def _get_claim_name(self, key: str) -> str:
        return f"{self.kind}/{self.directory.name}/{key}"

    def _compute_entries(
        self,
        batches: Sequence[Sequence[str]],
        compute: Callable[[Sequence[str]], Iterable[CacheEntry | None]],
        remaining_count: int,
        advance: Callable[[int], object],
    ) -> dict[str, CacheEntry]:
        """Compute and store `batches`. `remaining_count` is the number of keys that the whole request still lacks."""
        entries: dict[str, CacheEntry] = {}
        pending: dict[str, CacheEntry] = {}
        pending_bytes = 0
        for index, batch_keys in enumerate(batches):
            for key, entry in zip(batch_keys, compute(batch_keys), strict=True):
                if entry:
                    pending[key] = {name: value.detach().cpu().contiguous().clone() for name, value in entry.items()}
                    pending_bytes += sum(value.nbytes for value in entry.values())
            advance(len(batch_keys))
            remaining_count -= len(batch_keys)
            is_shard_complete = pending_bytes >= SHARD_BYTES or index == len(batches) - 1
            # The first batch gives the size of the whole request, so one that cannot fit is refused early.
            if self.lease and pending and (index == 0 or is_shard_complete):
                free_space(pending_bytes + remaining_count * pending_bytes // len(pending))
            if pending and is_shard_complete:
                # The copies in memory remain in use if the shard is deleted before it is mapped.
                entries |= pending | _read_shard(self._write_shard(pending), pending)
                pending, pending_bytes = {}, 0
        return entries

    def _read_entries(self, shard: Path, keys: Container[str]) -> dict[str, CacheEntry]:
        if (entries := _read_shard(shard, keys)) and self.lease:
            protect_shard(self.lease, shard)
        # A shard that was evicted before its lease is a miss, as a worker process could not map it.
        return entries if shard.exists() else {}

    def _write_shard(self, entries: dict[str, CacheEntry]) -> Path:
        shard = self.directory / f"{uuid.uuid4().hex}.safetensors"
        if self.lease:
            protect_shard(self.lease, shard)
        tensors = {f"{key}/{name}": value for key, entry in entries.items() for name, value in entry.items()}
        checksums = {key: _compute_checksum(entry) for key, entry in entries.items()}
        with guard_cache_write(SafetensorError), write_atomically(shard, durable=True) as temporary_path:
            save_file(tensors, temporary_path, checksums)
        return shard


class CachedEntries:
    """Memory-mapped entries by name. A pickled copy maps them again, so a worker process shares their pages."""

    def __init__(
        self,
        cache: TensorCache,
        keys: dict[str, str],
        compute: Callable[[Sequence[str]], Iterable[CacheEntry]],
        batch_size: int,
    ) -> None:
        self.cache, self.keys = cache, keys
        self.entries = self._load(compute, batch_size)

    @cached_property
    def entries(self) -> dict[str, CacheEntry]:
        def raise_missing(keys: Sequence[str]) -> NoReturn:
            raise UserError("Cached features were deleted while the run was using them. Run the command again.")

        return self._load(raise_missing, 1)

    def _load(self, compute: Callable[[Sequence[str]], Iterable[CacheEntry]], batch_size: int) -> dict[str, CacheEntry]:
        entries = self.cache.get_or_compute(self.keys.values(), compute, batch_size)
        return {name: entries[key] for name, key in self.keys.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"cache": self.cache, "keys": self.keys}


def _read_shard(shard: Path, keys: Container[str]) -> dict[str, CacheEntry]:
    """Return the shard's entries for `keys`. If one is damaged, delete the shard and return none."""
    entries: dict[str, CacheEntry] = {}
    try:
        with suppress(SafetensorError), safe_open(shard, "pt") as file:
            checksums = file.metadata() or {}
            for tensor_name in file.offset_keys():
                key, _, name = tensor_name.partition("/")
                if key in keys:
                    entries.setdefault(key, {})[name] = file.get_tensor(tensor_name)
            if all(checksums.get(key) == _compute_checksum(entry) for key, entry in entries.items()):
                return entries
    except OSError:  # Deleted by another process, or unreadable: a cache miss.
        return {}
    log.warning("Cache shard %s is damaged; its entries will be recomputed.", shard)
    with guard_cache_write():
        shard.unlink(missing_ok=True)
    return {}


def _compute_checksum(entry: CacheEntry) -> str:
    checksum = xxhash.xxh3_64()
    for name, value in sorted(entry.items()):
        checksum.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
        checksum.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
