"""Facts about the training data that inference shows or depends on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from dci_lightning.data.boxes import find_supervised_boxes
from dci_lightning.data.records import Record

EXAMPLE_COUNT = 6
# A question about fewer images than this may describe one patient, and is never stored.
MIN_EXAMPLE_IMAGES = 5


@dataclass(frozen=True)
class TrainingSummary:
    """The defaults describe a format-1 checkpoint.

    Attributes:
        has_boxes: Whether any training question or answer names a box.
        example_questions: The questions that were asked about the most images.
    """

    has_boxes: bool = False
    example_questions: list[str] = field(default_factory=list)

    @classmethod
    def from_training(cls, training: Sequence[Record]) -> Self:
        counts = Counter(question for question, _ in {(r.question, r.image_hash) for r in training if not r.choices})
        frequent = sorted((q for q in counts if counts[q] >= MIN_EXAMPLE_IMAGES), key=lambda q: (-counts[q], q))
        return cls(any(map(find_supervised_boxes, training)), frequent[:EXAMPLE_COUNT])
