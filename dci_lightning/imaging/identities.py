"""The sizes and pixel hashes of a set of image files. Once cached, they are read without importing torch."""

import gzip
import json
import zlib
from contextlib import suppress
from pathlib import Path

from dci_lightning.imaging.loading import DECODER_VERSION
from dci_lightning.utils.files import compute_hash, get_cache_directory, guard_cache_write, write_atomically


def load_identities(paths: dict[str, Path]) -> tuple[dict[str, tuple[int, int, str]], dict[str, str]]:
    """Return the width, height and pixel hash of each decodable image, and the errors of the others, by file hash."""
    path = get_cache_directory() / "thumbnails" / f"{compute_hash([DECODER_VERSION, sorted(paths)])}.json.gz"
    # gzip's checksum detects a damaged file.
    with suppress(OSError, EOFError, ValueError, zlib.error):
        return json.loads(gzip.decompress(path.read_bytes())), {}
    from dci_lightning.imaging.thumbnails import load_thumbnails

    entries, errors = load_thumbnails(paths)
    identities = {
        key: (int(entry["size"][0]), int(entry["size"][1]), entry["pixel_hash"].numpy().tobytes().hex())
        for key, entry in entries.items()
    }
    if not errors:
        with guard_cache_write(), write_atomically(path) as temporary_path:
            temporary_path.write_bytes(gzip.compress(json.dumps(identities).encode()))
    return identities, errors
