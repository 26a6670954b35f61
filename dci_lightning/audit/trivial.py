"""What the questions' wording alone achieves, without a trained model."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from dci_lightning.audit.rows import Rows, get_label
from dci_lightning.data.records import Record
from dci_lightning.evaluation.mentions import get_answer_key

# Without training data, a rarer question's most frequent answer would be a lookup of the true one.
MIN_IN_SAMPLE_COUNT = 10


def predict_majority(records: Sequence[Record], rows: Rows, training: Rows | None) -> list[str]:
    """Answer each record with its task's most frequent answer in `training`, or without that, in `rows`."""
    reference, min_count = (training, 1) if training else (rows, MIN_IN_SAMPLE_COUNT)
    task_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for task, label in zip(reference.tasks, reference.labels, strict=True):
        task_counts[task][label] += 1
    totals = Counter(reference.labels)
    majorities = {task: c.most_common(1)[0][0] for task, c in task_counts.items() if c.total() >= min_count}
    fallback, predictions = totals.most_common(1)[0][0], []
    for record, task in zip(records, rows.tasks, strict=True):
        if record.choices:
            counts = task_counts[task] if task in majorities else totals
            predictions.append(max(record.choices, key=lambda choice: counts[get_label(record, choice)]))
        else:
            predictions.append(get_label(record, majorities.get(task, fallback)))
    return predictions


def compute_permutation_gains(
    records: Sequence[Record], rows: Rows, answers: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the questions whose true answer varies, and each one's gain over shuffled images.

    Giving a question another row's image gives it that row's answer, so no model is needed. The mean of the gains is
    the accuracy minus that over all such pairs. Each gain is centered on both members of a pair, for its variance.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, question in enumerate(rows.questions):
        groups[question].append(index)
    keys = {text: get_answer_key(text) for text in {*answers, *(a for r in records for a in r.accepted_answers)}}
    indices, gains = [], []
    for group in (group for group in groups.values() if len({rows.labels[index] for index in group}) > 1):
        predicted = [keys[answers[index]] for index in group]
        accepted = [{keys[answer] for answer in records[index].accepted_answers} for index in group]
        predicted_counts, accepted_counts = Counter(predicted), Counter(key for row in accepted for key in row)
        is_correct = np.array([key in row for key, row in zip(predicted, accepted, strict=True)])
        row_rates = np.array([sum(predicted_counts[key] for key in row) for row in accepted]) / len(group)
        column_rates = np.array([accepted_counts[key] for key in predicted]) / len(group)
        indices += group
        gains += ((is_correct - row_rates - column_rates + row_rates.mean()) * len(group) / (len(group) - 1)).tolist()
    return np.array(indices, int), np.array(gains)
