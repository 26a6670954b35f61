"""Tests of whether the true answers, or a model's predictions, depend on a column.

Each compares one value of a column with the others, on one binary outcome. A Bonferroni correction over all columns,
values and outcomes bounds the probability of any false alarm.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from dci_lightning.audit.contrast import Contrast, estimate_contrast
from dci_lightning.audit.rows import Rows, encode_categories
from dci_lightning.evaluation.differences import Difference

SIGNIFICANCE_LEVEL = 0.05
# Of a column's values and of the answers, only the most frequent are tested, as each contrast costs power.
MAX_VALUE_COUNT, MAX_ANSWER_COUNT = 32, 24
# An answer's sum of squares within strata, which is about its count if it is rare.
MIN_ANSWER_VARIATION = 2


class Outcome(NamedTuple):
    """A binary outcome.

    Attributes:
        kind: Giving `answer`; giving the answer that the column's value favors in the reference rows; or being correct.
        task: The task that it is limited to, if any.
    """

    kind: Literal["answer", "favored_answer", "correct"]
    answer: str | None = None
    task: str | None = None


class Dependence(NamedTuple):
    """The rate of `outcome`, in percent, where a column has `value` and elsewhere.

    `p_value` and the interval of `difference` are corrected for the number of contrasts.
    """

    value: str
    outcome: Outcome
    rate: float
    other_rate: float
    difference: Difference
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"outcome": self.outcome._asdict(), "difference": self.difference._asdict()}


# An outcome, the indices of the rows that it applies to, and whether each of those has it.
type Measurement = tuple[Outcome, np.ndarray, np.ndarray]
type ColumnContrast = tuple[str, str, Outcome, Contrast | None]


def measure_answer_dependence(rows: Rows) -> dict[str, Dependence]:
    """By testable column, the strongest dependence of the true answer on it, given the question."""
    strata = encode_categories(rows.questions)[1]
    measurements = _select_answers(rows.tasks, rows.labels, strata)
    return _select_strongest(
        (column, value, outcome, estimate_contrast(in_group[indices], values, strata[indices], rows.clusters[indices]))
        for column in rows.columns
        for value, in_group in _iterate_groups(rows.columns[column])
        for outcome, indices, values in measurements
    )


def measure_prediction_dependence(
    rows: Rows, predictions: Sequence[str], is_correct: np.ndarray, reference: Rows
) -> dict[str, Dependence]:
    """By testable column, the strongest dependence of `predictions` on it, given the question and the true answer.

    Args:
        rows: The questions.
        predictions: Each row's predicted answer, from `get_label`.
        is_correct: Whether each prediction is correct.
        reference: The rows in which a model would have learned the shortcut. They may be `rows`, as the test
            conditions on their answers.
    """
    strata = encode_categories(zip(rows.questions, rows.labels, strict=True))[1]
    shared = [
        (Outcome("correct"), np.arange(len(strata)), is_correct),
        *_select_answers(rows.tasks, predictions, strata),
    ]
    (tasks, task_indices), (answers, answer_indices) = encode_categories(rows.tasks), encode_categories(predictions)

    def iterate_contrasts(column: str) -> Iterator[ColumnContrast]:
        labels = _find_favored_answers(reference, column) if len(tasks) > 1 and column in reference.columns else {}
        favored = {key: answers.get(label, -1) for key, label in labels.items()}
        for value, in_group in _iterate_groups(rows.columns[column]):
            # Pooled over tasks, this finds a shortcut whose answer differs between questions.
            targets = np.array([favored.get((task, value), -1) for task in tasks], int)[task_indices]
            indices = np.flatnonzero(targets >= 0)
            pooled = Outcome("favored_answer"), indices, (answer_indices == targets)[indices]
            for outcome, indices, values in [*shared, pooled]:
                contrast = estimate_contrast(in_group[indices], values, strata[indices], rows.clusters[indices])
                yield column, value, outcome, contrast

    return _select_strongest(contrast for column in rows.columns for contrast in iterate_contrasts(column))


def _iterate_groups(values: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the frequent values, each with its mask. Two values give one contrast."""
    counts, (categories, indices) = Counter(values), encode_categories(values)
    for value, _ in counts.most_common(MAX_VALUE_COUNT if len(counts) > 2 else len(counts) - 1):
        yield value, indices == categories[value]


def _select_answers(tasks: Sequence[str], labels: Sequence[str], strata: np.ndarray) -> list[Measurement]:
    """Return the answers that vary most within `strata`, for one task or pooled. No column affects the selection."""
    sizes = np.bincount(strata).tolist()
    variations: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    tasks_by_label = defaultdict(set)
    for (task, stratum, label), count in Counter(zip(tasks, strata.tolist(), labels, strict=True)).items():
        tasks_by_label[label].add(task)
        for scope in (task, None):
            variations[scope][label] += count * (1 - count / sizes[stratum])
    candidates = []
    for scope, by_label in variations.items():
        selected = [label for label, variation in by_label.items() if variation >= MIN_ANSWER_VARIATION]
        # One of two answers determines the other.
        selected = [max(selected)] if len(selected) == 2 else selected
        candidates += [(by_label[label], label, scope) for label in selected if scope or len(tasks_by_label[label]) > 1]
    (task_codes, task_indices), (label_codes, label_indices) = encode_categories(tasks), encode_categories(labels)
    measurements = []
    for _, label, scope in sorted(candidates, key=lambda candidate: -candidate[0])[:MAX_ANSWER_COUNT]:
        codes = [task_codes[task] for task in ([scope] if scope else tasks_by_label[label])]
        indices = np.flatnonzero(np.isin(task_indices, codes))
        measurements.append((Outcome("answer", label, scope), indices, label_indices[indices] == label_codes[label]))
    return measurements


def _find_favored_answers(rows: Rows, column: str) -> dict[tuple[str, str], str]:
    """By task and value, the answer whose count most exceeds its expectation without the column."""
    values, task_counts = rows.columns[column], Counter(rows.tasks)
    label_counts, value_counts = (Counter(zip(rows.tasks, other, strict=True)) for other in (rows.labels, values))
    excesses = {
        (task, value, label): count - value_counts[task, value] * label_counts[task, label] / task_counts[task]
        for (task, value, label), count in Counter(zip(rows.tasks, values, rows.labels, strict=True)).items()
    }
    return {key[:2]: key[2] for key in sorted(excesses, key=excesses.__getitem__) if excesses[key] > 0}


def _select_strongest(candidates: Iterable[ColumnContrast]) -> dict[str, Dependence]:
    contrasts = [(column, value, outcome, contrast) for column, value, outcome, contrast in candidates if contrast]

    def get_rank(entry: tuple[str, str, Outcome, Contrast]) -> tuple[bool, float]:
        # A shortcut also changes accuracy, and is the more specific explanation.
        *_, outcome, contrast = entry
        is_significant = contrast.p_value * len(contrasts) < SIGNIFICANCE_LEVEL
        return outcome.kind == "correct" or not is_significant, contrast.p_value

    strongest: dict[str, Dependence] = {}
    for column, value, outcome, contrast in sorted(contrasts, key=get_rank):
        if column not in strongest:
            difference = contrast.compute_difference(SIGNIFICANCE_LEVEL / len(contrasts))
            rates, p_value = (100 * contrast.group_rate, 100 * contrast.other_rate), contrast.p_value * len(contrasts)
            strongest[column] = Dependence(value, outcome, *rates, difference, min(1.0, p_value))
    return strongest
