"""Limits on an input image, checked from its metadata before any pixel is decoded."""

from dci_lightning.utils.errors import require

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 500_000_000
MAX_SERIES_BYTES = 2_000_000_000
MAX_VOLUME_SLICES = 4096
# For one question, counting each slice that is read from a volume.
MAX_IMAGE_COUNT = 64
DEFAULT_SLICE_COUNT = 8


def check_dimensions(width: int, height: int) -> None:
    require(width > 0 and height > 0, f"is {width}×{height} and has no pixels")
    require(width * height <= MAX_PIXELS, f"is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels")


def check_volume(depth: int, width: int, height: int, slice_count: int) -> None:
    require(depth <= MAX_VOLUME_SLICES, f"has {depth:,} slices, over the limit of {MAX_VOLUME_SLICES:,}")
    check_dimensions(width, height)
    require(
        slice_count * width * height <= MAX_PIXELS,
        f"is {width}×{height}, so slice_count ({slice_count}) slices are over the limit of {MAX_PIXELS:,} pixels",
    )


def check_image_count(count: int) -> None:
    require(0 < count <= MAX_IMAGE_COUNT, f"a question must have 1 to {MAX_IMAGE_COUNT} images, not {count:,}")


def check_frame_count(frame_count: int) -> None:
    require(frame_count <= 1, f"has several frames or pages ({frame_count}); export one as a separate file")
