"""Cache files for the slices of a volume, so that it is decoded once."""

import io
import json
from contextlib import suppress
from pathlib import Path

from dci_lightning.imaging.embedded import store_embedded_image
from dci_lightning.imaging.loading import DECODER_VERSION, hash_image_file
from dci_lightning.imaging.volumes import list_volume_files, read_slices
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash, get_cache_directory, guard_cache_write, write_json

# Part of the cache key. Increment it when a change alters the selection, orientation or window of slices.
VOLUME_VERSION = 1


def store_slices(path: Path, slice_count: int) -> tuple[str, list[Path]]:
    """Return the hash of the volume's files, which does not depend on their names, and a PNG file for each slice."""
    volume_hash = compute_hash(sorted(map(hash_image_file, files := list_volume_files(path))))
    directory, key = get_cache_directory(), compute_hash([DECODER_VERSION, VOLUME_VERSION, volume_hash, slice_count])
    manifest_path = directory / "volumes" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError, UserError):
        paths = [directory / name for name in json.loads(manifest_path.read_bytes())]
        # A slice's file is named by its hash.
        if len(paths) == slice_count and all(hash_image_file(file) == file.name for file in paths):
            return volume_hash, paths
    paths = []
    for image in read_slices(files, slice_count, str(path)):
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        paths.append(store_embedded_image(buffer.getvalue()))
    with guard_cache_write():
        write_json(manifest_path, [file.relative_to(directory).as_posix() for file in paths])
    return volume_hash, paths
