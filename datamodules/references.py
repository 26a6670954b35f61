"""Validate image files and volumes, and compute their hashes and sizes."""

from collections.abc import Iterable
from pathlib import Path

from dci_lightning.data.records import ImageReference
from dci_lightning.imaging.identities import load_identities
from dci_lightning.imaging.loading import hash_image_file
from dci_lightning.imaging.slice_cache import store_slices
from dci_lightning.imaging.volumes import is_volume
from dci_lightning.utils.errors import UserError


def load_references(paths: Iterable[Path], slice_count: int) -> tuple[dict[Path, ImageReference], dict[Path, str]]:
    """Return a reference for each valid path, and the errors of the others."""
    file_hashes: dict[Path, str] = {}
    volumes, errors = {}, {}
    for path in dict.fromkeys(paths):
        try:
            if is_volume(path):
                volumes[path] = _, slice_paths = store_slices(path, slice_count)
                file_hashes |= {file: file.name for file in slice_paths}
            else:
                file_hashes[path] = hash_image_file(path)
        except UserError as error:
            errors[path] = str(error)
    identities, decoding_errors = load_identities({key: path for path, key in file_hashes.items()})
    references = {}
    for path, key in file_hashes.items():
        if key in decoding_errors:
            errors[path] = decoding_errors[key]
        else:
            width, height, pixel_hash = identities[key]
            references[path] = ImageReference(path, key, pixel_hash, (width, height))
    for path, (key, slice_paths) in volumes.items():
        references[path] = ImageReference.from_slices(path, key, [references[file] for file in slice_paths])
    return references, errors
