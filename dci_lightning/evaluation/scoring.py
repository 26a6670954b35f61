"""The scoring function of validation, test, audit and reports. It compares whole answers as strings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.choices import resolve_choice
from dci_lightning.data.records import Record
from dci_lightning.evaluation.bootstrap import Difference, compute_paired_difference, estimate_intervals
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.statistics import GroupAUROC, GroupMean, Memberships, Statistic
from dci_lightning.evaluation.tokens import compute_token_overlap, tokenize_answer

# With fewer, even the same sign in every cluster is likely by chance, which percentiles do not reflect.
MIN_DIFFERENCE_CLUSTERS = 6


def resolve_prediction(record: Record, prediction: str) -> str:
    """Return the text of the choice that `prediction` names, as "B" or "B: left" do, or else `prediction`."""
    if not record.choices:
        return prediction
    choices = dict(zip(ascii_lowercase, record.choices, strict=False))
    is_choice_text = normalize_text(prediction) in map(normalize_text, record.choices)
    return prediction if is_choice_text else resolve_choice(prediction.strip(), choices, False) or prediction


def is_correct(record: Record, prediction: str) -> bool:
    text = normalize_text(resolve_prediction(record, prediction))
    return bool(text) and text in map(normalize_text, record.accepted_answers)


def compute_correctness(records: Sequence[Record], predictions: Sequence[str]) -> np.ndarray:
    """Return 1.0 for each correct prediction, and 0.0 for each other."""
    return np.array([is_correct(*pair) for pair in zip(records, predictions, strict=True)], dtype=float)


def get_column_group_name(column: str, value: str) -> str:
    # `type/` is the prefix of question types. A normalized column name has no spaces.
    return f"{'type (column)' if column == 'type' else column}/{value}"


def get_group_names(record: Record) -> list[str]:
    question_type = record.question_type and f"type/{record.question_type}"
    declared = (get_column_group_name(*item) for item in record.metadata.items())
    return [*filter(None, ("overall", record.answer_type, record.subset, question_type)), *declared]


def sort_group_names(names: Iterable[str]) -> list[str]:
    """Return the order for display: `overall`, the answer types and subsets, and then the rest."""
    return sorted(names, key=lambda name: ("/" in name, name != "overall", name))


def get_group_indices(records: Sequence[Record]) -> dict[str, np.ndarray]:
    """Return the indices of each group's records, by sorted group name."""
    indices = defaultdict(list)
    for index, record in enumerate(records):
        for name in get_group_names(record):
            indices[name].append(index)
    return {name: np.array(indices[name]) for name in sorted(indices)}


def score_predictions(
    records: Sequence[Record],
    predictions: Sequence[str],
    *,
    intervals: bool = False,
    yes_probabilities: Sequence[float | None] | None = None,
) -> dict[str, Any]:
    """Return `accuracy` (percent) and `questions` (count), each by group name.

    Args:
        records: The questions, with their reference answers.
        predictions: One answer for each record.
        intervals: Whether to add the other metrics, a 95% interval for each, and the worst groups.
            docs/evaluation.md lists the fields.
        yes_probabilities: For AUROC, each record's score for the answer yes, or None where it has none.
    """
    correctness, groups = compute_correctness(records, predictions), get_group_indices(records)
    scores: dict[str, Any] = {
        "accuracy": {name: 100 * float(correctness[indices].sum()) / len(indices) for name, indices in groups.items()},
        "questions": {name: len(indices) for name, indices in groups.items()},
    }
    if intervals and records:
        values = _compute_question_values(records, predictions, correctness, yes_probabilities)
        scores = _estimate_metrics(records, groups, values) | scores
        scores["worst_groups"] = _find_worst_groups(records, scores)
    return scores


def compute_group_differences(records: Sequence[Record], gains: np.ndarray) -> dict[str, Difference]:
    """Return the paired difference of each group, in display order.

    Args:
        records: The questions.
        gains: One model's correctness minus the other's, with shape (seeds, questions).
    """
    clusters, groups = np.unique(get_cluster_names(records), return_inverse=True)[1], get_group_indices(records)
    differences = {}
    for name in sort_group_names(groups):
        group_gains, group_clusters = gains[:, groups[name]], clusters[groups[name]]
        if len(np.unique(group_clusters)) < MIN_DIFFERENCE_CLUSTERS:
            differences[name] = Difference(100 * float(group_gains.mean()), -100.0, 100.0)
        else:
            differences[name] = compute_paired_difference(group_gains, group_clusters)
    return differences


def _compute_question_values(
    records: Sequence[Record],
    predictions: Sequence[str],
    correctness: np.ndarray,
    yes_probabilities: Sequence[float | None] | None,
) -> dict[str, np.ndarray]:
    """Return each metric's value for each question, with NaN where the metric does not apply."""
    is_normalized_match, overlaps = np.zeros(len(records)), np.full((len(records), 2), np.nan)
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        text, answers = resolve_prediction(record, prediction), record.accepted_answers
        tokens = tokenize_answer(text)
        is_normalized_match[index] = bool(tokens) and tokens in map(tokenize_answer, answers)
        if record.answer_type == "open":
            f1_scores, recalls = zip(*(compute_token_overlap(text, answer) for answer in answers), strict=True)
            overlaps[index] = max(f1_scores), max(recalls)
    targets = [normalize_text(record.answer) for record in records]
    is_yes, is_no = (np.array([target == text for target in targets]) for text in ("yes", "no"))
    yes_scores = np.nan if yes_probabilities is None else np.array(yes_probabilities, dtype=float)
    return {
        "accuracy": correctness,
        "normalized_accuracy": is_normalized_match,
        "token_f1": overlaps[:, 0],
        "token_recall": overlaps[:, 1],
        "sensitivity": np.where(is_yes, correctness, np.nan),
        "specificity": np.where(is_no, correctness, np.nan),
        "auroc": np.where(is_yes | is_no, yes_scores, np.nan),
    }


def _estimate_metrics(
    records: Sequence[Record], groups: dict[str, np.ndarray], values: dict[str, np.ndarray]
) -> dict[str, Any]:
    cluster_names, clusters = np.unique(get_cluster_names(records), return_inverse=True)
    questions = np.concatenate(list(groups.values()))
    group_indices = np.repeat(np.arange(len(groups)), [len(indices) for indices in groups.values()])
    memberships = Memberships(questions, group_indices, clusters[questions], len(groups), len(cluster_names))
    selections = {metric: memberships.select(~np.isnan(value)) for metric, value in values.items()}
    is_yes = ~np.isnan(values["sensitivity"])
    statistics: dict[str, Statistic] = {
        metric: GroupAUROC(selected, values[metric], is_yes)
        if metric == "auroc"
        else GroupMean(selected, values[metric])
        for metric, selected in selections.items()
    }
    metrics, bounds, counts = {}, {}, {}
    for metric, estimates in estimate_intervals(statistics, len(cluster_names)).items():
        question_counts = np.bincount(selections[metric].groups, minlength=len(groups)).tolist()
        defined = [(index, name) for index, name in enumerate(groups) if not np.isnan(estimates[index, 0])]
        percentages = (100 * estimates).tolist()
        metrics[metric] = {name: percentages[index][0] for index, name in defined}
        bounds[metric] = {name: percentages[index][1:] for index, name in defined}
        counts[metric] = {name: question_counts[index] for index, name in defined}
    return {
        "accuracy": metrics.pop("accuracy"),
        "questions": counts.pop("accuracy"),
        "clusters": dict(zip(groups, memberships.count_clusters().tolist(), strict=True)),
        "intervals": bounds.pop("accuracy"),
        **metrics,
        "metric_intervals": bounds,
        "metric_questions": counts,
    }


def _find_worst_groups(records: Sequence[Record], scores: dict[str, Any]) -> dict[str, dict[str, Any]]:
    names_by_column = defaultdict(list)
    for column, value in sorted({item for record in records for item in record.metadata.items()}):
        names_by_column[column].append(get_column_group_name(column, value))
    worst_names = {column: min(names, key=scores["accuracy"].get) for column, names in names_by_column.items()}
    return {
        column: {"group": name, "accuracy": scores["accuracy"][name], "questions": scores["questions"][name]}
        for column, name in worst_names.items()
    }
