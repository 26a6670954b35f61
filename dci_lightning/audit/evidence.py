"""The statistical tests behind the audit's findings. They need only predictions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dci_lightning.audit.dependence import Dependence, measure_answer_dependence, measure_prediction_dependence
from dci_lightning.audit.rows import Rows, get_label
from dci_lightning.audit.trivial import compute_permutation_gains, predict_majority
from dci_lightning.data.records import Record
from dci_lightning.evaluation.differences import Difference, compute_paired_difference
from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.intervals import compute_interval
from dci_lightning.evaluation.labels import get_binary_labels
from dci_lightning.evaluation.scoring import compute_extracted_correctness
from dci_lightning.evaluation.statistics import estimate_mean

# With fewer, no model would show a gain over shuffled images.
MIN_IMAGE_TEST_CLUSTERS = 10


class Comparison(NamedTuple):
    """An accuracy against that of `rival`, in percent, on the same `questions`."""

    rival: str
    questions: int
    accuracy: float
    rival_accuracy: float
    difference: Difference

    @property
    def is_better(self) -> bool:
        return self.difference.low > 0

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"difference": self.difference._asdict()}


class Evidence(NamedTuple):
    """The results of the tests, on extracted answers.

    Attributes:
        image_use: None if it cannot be tested.
        baseline: Against the most accurate trivial baseline.
        rates: `sensitivity` and `specificity`, where defined, each with its interval.
        columns: All columns. One that cannot be tested is absent from the next two.
        answer_dependence: Measured on the training data if `has_training`, and otherwise on the audited questions.
    """

    image_use: Comparison | None
    baseline: Comparison
    rates: dict[str, tuple[float, list[float]]]
    columns: list[str]
    answer_dependence: dict[str, Dependence]
    prediction_dependence: dict[str, Dependence]
    has_training: bool
    unextracted_count: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "image_use": self.image_use and self.image_use.to_dict(),
            "baseline": self.baseline.to_dict(),
            "answer_dependence": {column: result.to_dict() for column, result in self.answer_dependence.items()},
            "prediction_dependence": {
                column: result.to_dict() for column, result in self.prediction_dependence.items()
            },
            "unextracted_predictions": self.unextracted_count,
        }


def collect_evidence(
    records: Sequence[Record],
    predictions: Sequence[str],
    train: Sequence[Record] = (),
    shuffled_predictions: Sequence[str] | None = None,
    question_only_predictions: Sequence[str] | None = None,
) -> Evidence:
    """Run every test.

    Args:
        records: The audited questions.
        predictions: The model's text for each record.
        train: The training records, if known.
        shuffled_predictions: The model's texts with shuffled images. By default, `predictions` are permuted among
            the records that share a question.
        question_only_predictions: The question-only baseline's answers, if it was fitted.
    """
    rows, training = Rows.from_records(records), Rows.from_records(train) if train else None
    extractions = extract_answers(records, predictions)
    correctness, answers = compute_extracted_correctness(records, extractions), [text for text, _ in extractions]

    def compare(rival: str, indices: np.ndarray, gains: np.ndarray) -> Comparison:
        accuracy = 100 * float(correctness[indices].mean())
        difference = compute_paired_difference(gains[None], rows.clusters[indices])
        return Comparison(rival, len(indices), accuracy, max(0.0, accuracy - difference.points), difference)

    def compute_gains(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(records)), correctness - measure_correctness(records, texts)

    if shuffled_predictions is None:
        indices, gains = compute_permutation_gains(records, rows, answers)
    else:
        indices, gains = compute_gains(shuffled_predictions)
    is_testable = len(np.unique(rows.clusters[indices])) >= MIN_IMAGE_TEST_CLUSTERS
    rivals: Mapping[str, Sequence[str] | None] = {
        "majority": predict_majority(records, rows, training),
        "question_only": question_only_predictions,
    }
    baselines = [compare(name, *compute_gains(texts)) for name, texts in rivals.items() if texts]
    labels = [*map(get_label, records, answers)]
    return Evidence(
        compare("images_shuffled", indices, gains) if is_testable else None,
        max(baselines, key=lambda comparison: comparison.rival_accuracy),
        _estimate_rates(records, correctness, rows.clusters),
        list(rows.columns),
        measure_answer_dependence(training or rows),
        measure_prediction_dependence(rows, labels, correctness > 0, training or rows),
        bool(train),
        sum(not is_extracted for _, is_extracted in extractions),
    )


def measure_correctness(records: Sequence[Record], predictions: Sequence[str]) -> np.ndarray:
    """Return 1.0 where the answer that is extracted from a prediction is correct, and 0.0 elsewhere."""
    return compute_extracted_correctness(records, extract_answers(records, predictions))


def _estimate_rates(
    records: Sequence[Record], correctness: np.ndarray, clusters: np.ndarray
) -> dict[str, tuple[float, list[float]]]:
    labels = get_binary_labels(records, None)
    masks = {"sensitivity": labels.is_positive, "specificity": labels.is_negative}
    estimates = {name: estimate_mean(correctness[mask], clusters[mask]) for name, mask in masks.items() if mask.any()}
    return {name: (100 * estimate.value, compute_interval(estimate)) for name, estimate in estimates.items()}
