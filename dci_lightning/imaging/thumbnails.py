"""Cached thumbnails, sizes and pixel hashes of image files."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dci_lightning.imaging.loading import DECODER_VERSION, create_decoding_pool, read_image
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.tensor_cache import CacheEntry, TensorCache

THUMBNAIL_SIDE = 32
THUMBNAIL_BATCH_SIZE = 64


def load_thumbnails(paths: dict[str, Path]) -> tuple[dict[str, CacheEntry], dict[str, str]]:
    """Return the `size`, `pixel_hash` and `grey` thumbnail of each decodable image, and the errors of the others.

    Both are keyed like `paths`, by file hash. A cached entry proves that the file decodes.
    """
    decoding_errors = {}

    def create_entry(key: str) -> CacheEntry | None:
        try:
            image = read_image(paths[key])
        except UserError as error:
            decoding_errors[key] = str(error)
            return None
        thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX).convert("L")
        pixel_hash = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:16]
        return {
            "size": torch.tensor(image.size),
            "grey": torch.from_numpy(np.array(thumbnail)),
            "pixel_hash": torch.tensor(list(pixel_hash), dtype=torch.uint8),
        }

    with create_decoding_pool() as pool:
        cache = TensorCache("thumbnails", [THUMBNAIL_SIDE, DECODER_VERSION])
        entries = cache.get_or_compute(paths, lambda keys: pool.map(create_entry, keys), THUMBNAIL_BATCH_SIZE)
    return entries, decoding_errors
