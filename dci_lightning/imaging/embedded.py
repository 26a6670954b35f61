"""Cache files for images that a table holds as bytes."""

import io
from pathlib import Path

from PIL import Image

from dci_lightning.imaging.loading import DECODER_VERSION, decode_image, is_dicom
from dci_lightning.utils.files import compute_hash, get_cache_directory, guard_cache_write, write_atomically


def store_embedded_image(data: bytes) -> Path:
    """Return a cache file that holds the image `data`, writing it if it is missing or damaged.

    Checkpoints identify rows by this file's name and splits depend on its bytes, so neither may change.
    """
    directory, name = get_cache_directory() / "embedded", compute_hash(data)
    if is_dicom(data):
        path = directory / f"decoder-{DECODER_VERSION}" / f"{name}-1.png"
        if _is_valid_png(path):
            return path
        # Only the pixels are stored, so that no header value reaches the cache.
        decode_image(io.BytesIO(data)).save(buffer := io.BytesIO(), "PNG")
        data = buffer.getvalue()
    elif _has_contents(path := directory / name, data):
        return path
    with guard_cache_write(), write_atomically(path, durable=True) as temporary_path:
        temporary_path.write_bytes(data)
    return path


def _has_contents(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False


def _is_valid_png(path: Path) -> bool:
    """Verify the checksum of every chunk, without decoding."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
    except (OSError, SyntaxError, ValueError, IndexError):
        return False
    return True
