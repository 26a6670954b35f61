"""The size limit of the feature cache, enforced by evicting the least recently used shards."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import get_cache_directory, guard_cache_write
from dci_lightning.utils.leases import Lease, get_lease_directory, read_leased_names

LIMIT_VARIABLE = "DCI_CACHE_LIMIT_GB"
DEFAULT_LIMIT_GB = 50
BYTES_PER_GB = 10**9
# Only these subdirectories count toward the limit. Runs refer to downloaded and embedded images by path.
EVICTABLE_KINDS = ("image-features", "pixels", "question-features")


def get_limit_bytes() -> float:
    value = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(value) > 0:
            return float(value) * BYTES_PER_GB
    raise UserError(f"{LIMIT_VARIABLE} must be a positive number of gigabytes, or inf, not {value!r}.")


def require_capacity(required_bytes: int, leased_bytes: int = 0) -> None:
    """Raise a UserError if `required_bytes` exceed what the limit leaves beside `leased_bytes`."""
    limit = get_limit_bytes()
    in_use = f", running jobs use {_format_size(leased_bytes)}" if leased_bytes else ""
    require(
        required_bytes + leased_bytes <= limit,
        f"The features need {_format_size(required_bytes)} of cache{in_use}, and the limit is {_format_size(limit)}. "
        f"Set {LIMIT_VARIABLE} to at least {math.ceil((required_bytes + leased_bytes) / BYTES_PER_GB)}, "
        "or reduce the encoders' views, image_size or grid.",
    )


def free_space(required_bytes: int) -> None:
    """Evict shards until `required_bytes` more fit. If they cannot fit the limit, raise a UserError and evict none."""
    directory = get_cache_directory()
    with guard_cache_write(), _create_eviction_lock():
        statuses = {}
        for shard in (shard for kind in EVICTABLE_KINDS for shard in directory.glob(f"{kind}/*/*.safetensors")):
            with suppress(FileNotFoundError):  # A reader deletes a damaged shard without this lock.
                statuses[shard] = shard.stat()
        leased_names = read_leased_names()
        require_capacity(required_bytes, sum(s.st_size for shard, s in statuses.items() if shard.name in leased_names))
        excess_bytes = required_bytes + sum(status.st_size for status in statuses.values()) - get_limit_bytes()
        for shard in sorted(statuses, key=lambda shard: statuses[shard].st_mtime_ns):
            if excess_bytes > 0 and shard.name not in leased_names:
                shard.unlink(missing_ok=True)
                excess_bytes -= statuses[shard].st_size
        free_bytes = shutil.disk_usage(directory).free
    require(
        required_bytes <= free_bytes,
        f"The features need {_format_size(required_bytes)} of cache, and {directory} has {_format_size(free_bytes)} "
        f"free. Free disk space, lower {LIMIT_VARIABLE}, or set XDG_CACHE_HOME to a larger disk.",
    )


def protect_shard(lease: Lease, shard: Path) -> None:
    """Protect `shard`, which need not exist yet, from eviction while `lease` lasts, and mark it as recently used."""
    # A read-only cache is usable without a lease.
    with suppress(OSError), _create_eviction_lock():
        lease.add_names([shard.name])
        os.utime(shard)


def _create_eviction_lock() -> BaseFileLock:
    return FileLock(get_lease_directory() / "eviction")


def _format_size(byte_count: float) -> str:
    return f"{byte_count / BYTES_PER_GB:.3g} GB"
