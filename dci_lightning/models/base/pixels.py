"""Images as one tensor."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dci_lightning.imaging.loading import ImageSource, create_decoding_pool, read_image, resize_to_square


def read_pixels(sources: Iterable[ImageSource], size: int) -> Tensor:
    """Return uint8 pixels (I, size, size, 3)."""
    with create_decoding_pool() as pool:
        pixels = pool.map(lambda source: torch.from_numpy(resize_to_square(read_image(source), size)), sources)
        return torch.stack(list(pixels))
