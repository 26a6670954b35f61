"""Training augmentation that leaves answers true: no mirroring, no cropping and no change of hue.

Three views of four are rotated by up to 5°, scaled to between 85% and 100%, and translated within the frame. Boxes are
transformed with the image. Each pixel's HSV value gets a gamma of 0.8 to 1.25 and a gain of 0.9 to 1.

View 0 is the original. The others depend only on the image's bytes and the view's index, so all runs share their cache
entries. A batch's views are derived from the seed, the epoch and the batch's index, so a resumed run gets the same ones
with any number of devices or loader workers.
"""

import math
import random
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

# Part of the cache key. Increment it when a change here alters the views.
AUGMENTATION_VERSION = 1
MAX_ROTATION_DEGREES = 5.0
MIN_SCALE = 0.92
# An affine transform without cropping always shrinks the image, so some views omit it and keep the evaluation scale.
AFFINE_PROBABILITY = 0.75
MAX_GAMMA = 1.25
MIN_GAIN = 0.9


@dataclass(frozen=True)
class Augmentation:
    """One view of an image.

    Attributes:
        matrix: The affine transform (3, 3) of (x, y, 1), in fractions of the image's size.
        gamma: The exponent on each pixel's HSV value, from 0 to 1.
        gain: The factor on the result. It is at most 1, so no intensity is clipped.
    """

    matrix: np.ndarray
    gamma: float
    gain: float

    @classmethod
    def from_view(cls, image_hash: str, view: int) -> Self:
        """The same arguments give the same view in every run."""
        generator = random.Random(f"{image_hash} {view}")
        gamma, gain = MAX_GAMMA ** generator.uniform(-1, 1), generator.uniform(MIN_GAIN, 1)
        matrix = np.eye(3)
        if generator.random() < AFFINE_PROBABILITY:
            angle = math.radians(generator.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES))
            cos, sin = math.cos(angle), math.sin(angle)
            # The rotated image's bounding box has the side `extent`, and is translated within the frame.
            extent = generator.uniform(MIN_SCALE, 1)
            matrix[:2, :2] = np.array([[cos, -sin], [sin, cos]]) * extent / (cos + abs(sin))
            center = np.array([generator.uniform(extent / 2, 1 - extent / 2) for _ in range(2)])
            matrix[:2, 2] = center - matrix[:2, :2] @ (0.5, 0.5)
        return cls(matrix, gamma, gain)

    def transform_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Transform uint8 pixels (side, side, 3). The margin gets the median color of the image's border."""
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        inverse = np.linalg.inv(self.matrix)[:2] * (1, 1, len(pixels))
        image = Image.fromarray(pixels).transform(
            pixels.shape[:2],
            Image.Transform.AFFINE,
            inverse.flatten().tolist(),
            Image.Resampling.BICUBIC,
            fillcolor=tuple(np.median(border, 0).astype(int).tolist()),
        )
        # One factor for a pixel's three channels keeps its hue and saturation.
        transformed = np.asarray(image)
        factors = self.gain * (np.arange(256).clip(1) / 255) ** (self.gamma - 1)
        return (transformed * factors[transformed.max(2, keepdims=True)]).round().astype(np.uint8)

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """The bounding boxes of transformed `boxes` (R, 4), in fractions of the image. All-zero rows stay zero."""
        corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ self.matrix[:2, :2].T + self.matrix[:2, 2]
        transformed = np.concatenate([corners.min(1), corners.max(1)], 1).clip(0, 1)
        return (transformed * boxes.any(1, keepdims=True)).astype(boxes.dtype)
