"""Limits on an input image, checked from its metadata before any pixel is decoded."""

from dci_lightning.utils.errors import require

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 500_000_000


def check_dimensions(width: int, height: int) -> None:
    require(width > 0 and height > 0, f"is {width}×{height} and has no pixels")
    require(width * height <= MAX_PIXELS, f"is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels")


def check_frame_count(frame_count: int) -> None:
    require(frame_count <= 1, f"has several frames or pages ({frame_count}); export one as a separate file")
