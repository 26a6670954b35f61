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
    """

    has_boxes: bool = False
    example_questions: list[str] = field(default_factory=list)
    vocabulary: QuestionVocabulary | None = None

    @classmethod
    def from_training(cls, training: Sequence[Record]) -> Self:
        counts = count_patients(training, lambda record: [] if record.choices else [record.question])
        examples = sorted(select_common_keys(counts), key=lambda question: (-counts[question], question))
        has_boxes = any(map(find_supervised_boxes, training))
        return cls(has_boxes, examples[:EXAMPLE_COUNT], QuestionVocabulary.from_records(training))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        summary = cls(**values)
        return replace(summary, vocabulary=values["vocabulary"] and QuestionVocabulary(**values["vocabulary"]))
