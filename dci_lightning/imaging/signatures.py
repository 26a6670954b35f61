"""Changes of appearance that imitate another site's scanner, and leave every answer true.

For an image of 224 pixels, `intensity` is a gamma of 0.6, `noise` is Gaussian noise of 12 gray levels, `blur` is a
Gaussian blur of 1.5 pixels, and `marker` is a white square of 20 pixels in a corner.
"""

from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Signature = Literal["intensity", "noise", "blur", "marker"]

# Part of the cache key. Increment it when a change here alters the pixels.
SIGNATURE_VERSION = 1
GAMMA = 0.6
NOISE_LEVELS = 12
# Lengths are in pixels of an image with this side, so that a signature survives resizing to the encoder's input.
REFERENCE_SIDE = 224
BLUR_RADIUS = 1.5
MARKER_BOX = (8, 8, 28, 28)


def apply_signature(image: Image.Image, signature: Signature, seed: int) -> Image.Image:
    """Return a copy of the RGB `image` with the signature. `seed` determines the noise."""
    scale = min(image.size) / REFERENCE_SIDE
    match signature:
        case "intensity":
            return image.point(lambda level: round(255 * (level / 255) ** GAMMA))
        case "blur":
            return image.filter(ImageFilter.GaussianBlur(BLUR_RADIUS * scale))
        case "marker":
            ImageDraw.Draw(marked := image.copy()).rectangle([scale * value for value in MARKER_BOX], "white")
            return marked
        case "noise":
            noise = np.random.default_rng(seed).normal(0, NOISE_LEVELS, (REFERENCE_SIDE, REFERENCE_SIDE))
            resized = Image.fromarray(noise.astype(np.float32)).resize(image.size, Image.Resampling.NEAREST)
            return Image.fromarray((np.asarray(image) + np.asarray(resized)[..., None]).clip(0, 255).astype(np.uint8))
