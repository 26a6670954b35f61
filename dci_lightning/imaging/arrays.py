"""Images given as NumPy arrays or torch tensors.

The shape is (H, W), (H, W, C) or (C, H, W), where C is 1 (gray), 3 (RGB) or 4 (RGBA). A batch, or an ambiguous shape
such as (3, 64, 3), is an error.

- `uint8`, and floats that are whole numbers from 0 to 255, are unchanged.
- `bool`, and floats from 0 to 1, are multiplied by 255. An overshoot of up to 0.1 is clipped.
- Other floats and integers get intensity scaling.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dci_lightning.imaging.intensity import compute_display_range, scale_linearly, scale_robustly, scale_samples
from dci_lightning.imaging.limits import check_dimensions
from dci_lightning.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor

CHANNEL_COUNTS = (1, 3, 4)
# Bicubic resampling of an image in 0..1 overshoots that interval.
UNIT_RANGE_TOLERANCE = 0.1


def convert_array(array: np.ndarray | Tensor) -> np.ndarray:
    """Return uint8 (H, W, C) with C in `CHANNEL_COUNTS`."""
    is_channels_first = _validate_shape(tuple(array.shape))
    if not isinstance(array, np.ndarray):
        # NumPy has no bfloat16.
        array = (array.float() if array.is_floating_point() and array.itemsize < 4 else array).numpy(force=True)
    require(array.dtype.kind in "buif", "must have a boolean, integer or floating-point dtype")
    values = np.atleast_3d(np.moveaxis(array, 0, -1) if is_channels_first else array)
    if values.shape[2] < 4:
        return _scale_channels(values)
    alpha = values[..., 3]
    # The dtype does not give the range of alpha, so the smallest usual one that holds it is taken.
    opaque = 255 if alpha.dtype == np.uint8 else next((top for top in (1, 255) if alpha.max() <= top), 65535)
    return np.dstack([_scale_channels(values[..., :3]), scale_linearly(alpha, 0, opaque)])


def _validate_shape(shape: tuple[int, ...]) -> bool:
    """Return whether the channel axis is the first."""
    is_channels_first = len(shape) == 3 and shape[0] in CHANNEL_COUNTS
    is_channels_last = len(shape) == 3 and shape[2] in CHANNEL_COUNTS
    require(
        len(shape) == 2 or is_channels_first or is_channels_last,
        "must be one image of shape (H, W), (H, W, C) or (C, H, W), with C = 1, 3 or 4",
    )
    require(
        not (is_channels_first and is_channels_last),
        "is ambiguous: the first or the last axis may hold the channels; pass a PIL image",
    )
    height, width = shape[1:] if is_channels_first else shape[:2]
    check_dimensions(width, height)
    return is_channels_first


def _scale_channels(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return scale_samples(values, 1 if values.dtype == bool else 8 * values.itemsize)
    low, high = compute_display_range(values)
    if low >= -UNIT_RANGE_TOLERANCE and high <= 1 + UNIT_RANGE_TOLERANCE:
        return scale_linearly(values, 0, 1)
    if low >= 0 and high <= 255 and np.array_equal(values, np.rint(values), equal_nan=True):
        return scale_linearly(values, 0, 255)  # An 8-bit image that was cast to float.
    return scale_robustly(values)
