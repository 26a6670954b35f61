"""Questions as labels: whether a finding is present, whatever the polarity of the question."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.evaluation.groups import collect_indices, get_column_group_names
from dci_lightning.evaluation.statistics import compute_weighted_auroc


class BinaryLabels(NamedTuple):
    """One entry for each record. A negated question's answer and probability are inverted.

    Attributes:
        is_positive: Whether the reference answer is yes. With `is_negative`, false for any other answer than yes or no.
        scores: The probability of the positive class. NaN without one, or for any other answer than yes or no.
    """

    is_positive: np.ndarray
    is_negative: np.ndarray
    scores: np.ndarray

    def select_scored(self, indices: np.ndarray) -> np.ndarray:
        """Return those of `indices` that have a score."""
        return indices[~np.isnan(self.scores[indices])]

    def is_binary(self, indices: np.ndarray) -> bool:
        return bool((self.is_positive[indices] | self.is_negative[indices]).all())

    def has_both_classes(self, indices: np.ndarray) -> bool:
        return bool(self.is_positive[indices].any() and self.is_negative[indices].any())


def get_binary_labels(records: Sequence[Record], yes_probabilities: Sequence[float | None] | None) -> BinaryLabels:
    normalized = {answer: normalize_text(answer) for answer in {record.answer for record in records}}
    is_yes, is_no = (np.array([normalized[r.answer] == text for r in records], bool) for text in ("yes", "no"))
    is_negated = np.array([record.is_negated for record in records], bool)
    scores = np.full(len(records), np.nan) if yes_probabilities is None else np.array(yes_probabilities, float)
    if len(scores) != len(records):
        raise ValueError(f"yes_probabilities has {len(scores)} entries, but records has {len(records)}.")
    # Rounded, so that 1 - 0.7 ties with 0.3.
    scores = np.where(is_negated, (1 - scores).round(15), scores)
    return BinaryLabels(
        np.where(is_negated, is_no, is_yes),
        np.where(is_negated, is_yes, is_no),
        np.where(is_yes | is_no, scores, np.nan),
    )


def get_finding_indices(records: Sequence[Record]) -> dict[str, np.ndarray]:
    """Return the indices of each finding's records, by sorted finding."""
    return collect_indices((record.finding, index) for index, record in enumerate(records) if record.finding)


def split_by_column_groups(records: Sequence[Record], indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return `indices` as the group `overall`, followed by their part in each value of each group column."""
    pairs = ((name, index) for index in indices.tolist() for name in get_column_group_names(records[index]))
    return {"overall": indices} | collect_indices(pairs)


def compute_mean_auroc(
    records: Sequence[Record], yes_probabilities: Sequence[float | None], weights: Sequence[float] | None = None
) -> float | None:
    """Return the mean over findings of the weighted AUROC, in percent, or None if no finding has both labels.

    Args:
        records: The questions. Those without a `finding`, or with another answer than yes or no, are ignored.
        yes_probabilities: Each record's probability of the answer yes. A record with None or NaN is ignored.
        weights: Each record's non-negative weight. None means equal weights.
    """
    labels = get_binary_labels(records, yes_probabilities)
    record_weights = np.ones(len(records)) if weights is None else np.array(weights, float)
    values = [
        compute_weighted_auroc(labels.scores[indices], labels.is_positive[indices], record_weights[indices])
        for indices in map(labels.select_scored, get_finding_indices(records).values())
    ]
    defined_values = [value for value in values if value is not None]
    return 100 * fmean(defined_values) if defined_values else None
