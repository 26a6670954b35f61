"""Generated scans of one lesion in one organ, with two planted confounders that reverse at test time.

    site     visible: a corner marker, and the wording of the questions.  Correlates with the lesion's shape.
    scanner  hidden: a faint stripe texture, never named.                 Correlates with the lesion's size.

The lesion's side is not confounded.
"""

import io
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.readers.metadata import select_metadata, validate_columns
from dci_lightning.imaging.embedded import store_embedded_image
from dci_lightning.utils.errors import require

IMAGE_SIZE = 64
FINDING_VALUES = {"shape": ("round", "square"), "size": ("small", "large"), "side": ("left", "right")}
NOUNS = ("nodule", "mass")
METADATA_COLUMNS = ("site", "scanner", "question_type")
OPEN_QUESTIONS = {
    "shape": "What shape is the {noun}?",
    "size": "What size is the {noun}?",
    "side": "Which side of the liver is the {noun} on?",
}


class Phantom(VQADataModule):
    """A generated data set that needs no download.

    Each 64-pixel scan has one lesion, and questions on its shape, size and side. The confounder `site` correlates with
    the shape, and shows as a corner marker and as "nodule" or "mass" in the question. The confounder `scanner`
    correlates with the size, and shows only as faint stripes. Both are group columns, like `question_type`.

    The `reversed_validation` overlay sets `validation` to reversed, which has images of its own.

    Args:
        images: Training images. Validation has a quarter as many, and test half.
        agreement: How often a confounder agrees with its finding in training. At test, 1 minus this.
        validation: Whether its confounders agree as in training, or are reversed as at test.
        leak: Share of the test images that are copies of training images, to test the audit.
    """

    has_intended_overlap = True

    def __init__(
        self,
        images: int = 600,
        agreement: float = 0.9,
        validation: Literal["like_training", "reversed"] = "like_training",
        leak: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(images >= 4, f"images ({images}) must be at least 4.")
        require(
            0 <= agreement <= 1 and 0 <= leak <= 1, f"agreement ({agreement}) and leak ({leak}) must be from 0 to 1."
        )
        validate_columns("Phantom", self.group_columns, METADATA_COLUMNS)
        validate_columns("Phantom", self.stratum_columns, METADATA_COLUMNS, "confounder_columns")
        self.images, self.agreement, self.validation, self.leak = images, agreement, validation, leak

    @property
    def variant(self) -> str:
        return "phantom" if self.validation == "like_training" else "phantom, validation reversed"

    def read_splits(self) -> Splits:
        leaked_count = round(self.leak * (self.images // 2))
        validation_agreement = self.agreement if self.validation == "like_training" else 1 - self.agreement
        cases_by_split = {
            "train": [(0, i, self.agreement) for i in range(self.images)],
            "val": [(1, i, validation_agreement) for i in range(self.images // 4)],
            "test": [
                (0, i, self.agreement) if i < leaked_count else (2, i, 1 - self.agreement)
                for i in range(self.images // 2)
            ],
        }
        splits = {
            split: [
                record
                for stream, index, agreement in cases
                for record in _create_case(
                    f"{split}-{index}", np.random.default_rng([self.split_seed, stream, index]), agreement
                )
            ]
            for split, cases in cases_by_split.items()
        }
        select_metadata(
            [record for records in splits.values() for record in records], self.group_columns, self.stratum_columns
        )
        return splits


def _create_case(name: str, generator: np.random.Generator, agreement: float) -> list[Record]:
    labels = {finding: int(generator.integers(2)) for finding in FINDING_VALUES}
    site, scanner = (labels[finding] ^ (generator.random() >= agreement) for finding in ("shape", "size"))
    image = _store_image(_draw_scan(generator, labels, site, scanner))
    records = []
    for finding, values in FINDING_VALUES.items():
        queried_index = int(generator.integers(2))
        closed_question = f"Is the {NOUNS[site]} {'on the ' * (finding == 'side')}{values[queried_index]}?"
        for answer_type, question, answer in (
            ("open", OPEN_QUESTIONS[finding].format(noun=NOUNS[site]), values[labels[finding]]),
            ("closed", closed_question, "yes" if queried_index == labels[finding] else "no"),
        ):
            metadata = {"site": "AB"[site], "scanner": "AB"[scanner], "question_type": finding}
            identifier = f"{name}-{finding}-{answer_type}"
            records.append(
                Record(identifier, image, question, answer, answer_type, finding, origin=name, metadata=metadata)
            )
    return records


def _draw_scan(generator: np.random.Generator, labels: dict[str, int], site: int, scanner: int) -> np.ndarray:
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] - IMAGE_SIZE / 2
    organ_radius_x, organ_radius_y = generator.uniform(24, 29), generator.uniform(19, 24)
    pixels = generator.uniform(0.3, 0.45) * ((x / organ_radius_x) ** 2 + (y / organ_radius_y) ** 2 < 1) + 0.1
    dx = x - (2 * labels["side"] - 1) * generator.uniform(8, 14)
    dy = y - generator.uniform(-7, 7)
    radius = generator.uniform(4.5, 6.5) + 2 * labels["size"]
    # A square of the same area as the disc, so that shape says nothing about size.
    distance = np.maximum(abs(dx), abs(dy)) / 0.886 if labels["shape"] else np.hypot(dx, dy)
    pixels += 0.3 * np.clip(radius - distance + 0.5, 0, 1)
    pixels += 0.04 * np.sin((x if scanner else y) * 1.6 + generator.uniform(0, 6.3))
    pixels += generator.normal(0, 0.04, pixels.shape)
    if site:
        pixels[2:8, 2:8] = 1
    return np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)


def _store_image(pixels: np.ndarray) -> Path:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return store_embedded_image(file.getvalue())
