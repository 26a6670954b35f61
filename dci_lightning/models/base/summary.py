"""Facts about the training data that inference shows or depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dci_lightning.data.boxes import find_supervised_boxes
from dci_lightning.data.patients import count_patients, select_common_keys
from dci_lightning.data.records import Record
from dci_lightning.data.vocabulary import QuestionVocabulary

EXAMPLE_COUNT = 6


@dataclass(frozen=True)
class TrainingSummary:
    """The defaults describe a format-1 checkpoint.

    Attributes:
        has_boxes: Whether any training question or answer names a box.
        example_questions: The questions that were asked about the most patients, and at least `MIN_PATIENT_COUNT`.
        vocabulary: None before format 3.
        image_counts: The numbers of images that training questions have, ascending. Empty for a zero-shot model.
        slice_count: The number of slices that were read from a volume. None if training had no volume.
    """

    has_boxes: bool = False
    example_questions: list[str] = field(default_factory=list)
    vocabulary: QuestionVocabulary | None = None
    image_counts: list[int] = field(default_factory=lambda: [1])
    slice_count: int | None = None

    @classmethod
    def from_training(cls, training: Sequence[Record]) -> Self:
        counts = count_patients(training, lambda record: [] if record.choices else [record.question])
        examples = sorted(select_common_keys(counts), key=lambda question: (-counts[question], question))
        has_boxes = any(map(find_supervised_boxes, training))
        image_counts = sorted({record.image_count for record in training}) or [1]
        slice_count = max((len(source.slices) for r in training for source in r.references), default=0) or None
        vocabulary = QuestionVocabulary.from_records(training)
        return cls(has_boxes, examples[:EXAMPLE_COUNT], vocabulary, image_counts, slice_count)

    @property
    def max_image_count(self) -> int:
        return max(self.image_counts, default=1)

    def find_image_count_problem(self, image_count: int) -> str | None:
        if image_count in self.image_counts or not self.image_counts:
            return None
        counts = " or ".join(map(str, self.image_counts))
        volumes = f", with a slice_count of {self.slice_count} for a volume" if self.slice_count else ""
        return f"The model was trained on {counts} image(s) for each question{volumes}, not {image_count}."

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        summary = cls(**values)
        return replace(summary, vocabulary=values["vocabulary"] and QuestionVocabulary(**values["vocabulary"]))
