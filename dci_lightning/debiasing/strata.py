"""The strata of declared confounders, and whether they predict the answers at all."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.patients import get_patient_key
from dci_lightning.data.records import QUESTION_CONFOUNDER, Record

MIN_STRATUM_IMAGES = 8
POOLED_STRATUM = "other"
PERMUTATION_COUNT = 99
MAX_PERMUTED_RECORDS = 200_000


def get_declared_strata(training: Sequence[Record], others: Sequence[Record] = ()) -> dict[str, str]:
    """By id, name each record's combination of declared columns. The name is empty if there is none.

    Strata with too few training images are pooled. If they are still too few, they join the largest one.
    """
    names = {
        r.id: ", ".join(f"{column}={value}" for column, value in r.confounders.items() if column != QUESTION_CONFOUNDER)
        for r in (*training, *others)
    }
    sizes = Counter(name for name, _ in sorted({(names[r.id], r.image_hash or r.id) for r in training}))
    pooled_size = sum(size for size in sizes.values() if size < MIN_STRATUM_IMAGES)
    is_estimable = MIN_STRATUM_IMAGES <= pooled_size < sizes.total()
    replacement = POOLED_STRATUM if is_estimable else sizes.most_common(1)[0][0]
    return {key: name if sizes[name] >= MIN_STRATUM_IMAGES else replacement for key, name in names.items()}


def predicts_answers(training: Sequence[Record], strata: Mapping[str, str], questions: Sequence[str]) -> bool:
    """Whether the strata tell more about the answers, overall or given `questions`, than any permuted strata do.

    A patient's records in one stratum move together. Unrelated strata pass about one time in fifty.
    """

    def encode(values: Sequence[str]) -> np.ndarray:
        return np.unique(values, return_inverse=True)[1][:MAX_PERMUTED_RECORDS]

    names = [strata[record.id] for record in training]
    units = encode([f"{get_patient_key(r)} {name}" for r, name in zip(training, names, strict=True)])
    units, stratum_indices = np.unique(units, return_inverse=True)[1], encode(names)
    unit_strata = stratum_indices[np.unique(units, return_index=True)[1]]
    answers, question_indices = encode([normalize_text(r.answer) for r in training]), encode(questions)
    pairs = np.unique(question_indices * (answers.max() + 1) + answers, return_inverse=True)[1]

    def compute_statistics(indices: np.ndarray) -> np.ndarray:
        """The two mutual informations, less the terms that permutation does not change."""
        joint_counts = (
            np.unique(values * (unit_strata.max() + 1) + indices, return_counts=True)[1]
            for values in (np.zeros_like(answers), answers, question_indices, pairs)
        )
        return np.diff([(counts * np.log(counts)).sum() for counts in joint_counts])[::2]

    generator = np.random.default_rng(0)
    permuted = [compute_statistics(generator.permutation(unit_strata)[units]) for _ in range(PERMUTATION_COUNT)]
    return bool((compute_statistics(stratum_indices) > np.max(permuted, 0) + 1e-9).any())
