"""Intensity scaling: map samples of any bit depth to uint8.

The 0.5th percentile becomes black and the 99.5th white, so hot pixels and small burned-in markers saturate without
darkening the rest. Each percentile ignores the samples at the opposite end of the range, so a small lesion on a uniform
background keeps its contrast. In a region too small for 0.5% to cover them, up to 5 pixels saturate at each end. Color
channels share one range. Padding, fully transparent pixels and non-finite values do not count.
"""

import numpy as np

# The share of samples that may saturate at each end of the display range.
CLIPPED_FRACTION = 0.005
# In a small region that share rounds to zero, so up to this many samples (at most a tenth) saturate.
OUTLIER_COUNT = 5


def scale_robustly(values: np.ndarray, is_valid: np.ndarray | None = None) -> np.ndarray:
    """Map the display range of `values` to 0..255. Color channels share one range, which preserves hue."""
    return scale_linearly(values, *compute_display_range(values, is_valid))


def compute_display_range(values: np.ndarray, is_valid: np.ndarray | None = None) -> tuple[float, float]:
    """Return the 0.5th and 99.5th percentiles of the finite samples where the (H, W) mask `is_valid` is true.

    Each percentile excludes the samples at the opposite end, so a uniform background does not count, however large.
    """
    samples = (values if is_valid is None else values[is_valid]).ravel()
    if samples.dtype.kind == "f":
        samples = samples[np.isfinite(samples)]
    if not samples.size:
        return 0, 0
    channel_count = values.shape[2] if values.ndim == 3 else 1

    def get_trimmed_range(subset: np.ndarray) -> np.ndarray:
        count = max(int(subset.size * CLIPPED_FRACTION), min(OUTLIER_COUNT * channel_count, subset.size // 10))
        indices = [count, subset.size - 1 - count]
        return np.partition(subset, indices)[indices]

    low, high = get_trimmed_range(samples)
    darker, brighter = samples[samples < high], samples[samples > low]
    # Isolated outliers on one side of a uniform background must not turn it gray.
    min_size = min(OUTLIER_COUNT * channel_count + 1, max(darker.size, brighter.size, 1))
    return (
        float(get_trimmed_range(darker)[0] if darker.size >= min_size else low),
        float(get_trimmed_range(brighter)[1] if brighter.size >= min_size else high),
    )


def scale_linearly(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `black` to 0 and `white` to 255, clipping outside them. NaN, and an empty range, give 0."""
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    scaled -= black
    scaled /= white - black or np.inf
    np.nan_to_num(np.clip(scaled, 0, 1, out=scaled), copy=False)
    scaled *= 255
    return np.rint(scaled, out=scaled).astype(np.uint8)


def scale_samples(values: np.ndarray, bit_depth: int, is_valid: np.ndarray | None = None) -> np.ndarray:
    """Scale unsigned samples of up to 8 bits by their nominal range, and all others by their display range."""
    if bit_depth > 8 or values.dtype.kind not in "bu":
        return scale_robustly(values, is_valid)
    return values if bit_depth == 8 and values.dtype == np.uint8 else scale_linearly(values, 0, 2**bit_depth - 1)


def scale_with_alpha(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Apply `scale_samples` to (H, W, C). With C = 2 or 4 the last channel is alpha, which keeps its nominal range."""
    if values.shape[2] in (1, 3):
        return scale_samples(values, bit_depth)
    alpha = values[..., -1]
    opaque = 1 if alpha.dtype.kind == "f" else 2**bit_depth - 1
    return np.dstack([scale_samples(values[..., :-1], bit_depth, alpha > 0), scale_linearly(alpha, 0, opaque)])
