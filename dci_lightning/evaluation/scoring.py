"""The scoring function of validation, test, audit and reports."""

from collections import defaultdict
from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.choices import resolve_choice
from dci_lightning.data.records import Record
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.differences import Difference, compute_paired_difference
from dci_lightning.evaluation.extraction import Extraction, extract_answers
from dci_lightning.evaluation.findings import score_findings
from dci_lightning.evaluation.groups import get_column_group_name, get_group_indices, sort_group_names
from dci_lightning.evaluation.intervals import compute_interval
from dci_lightning.evaluation.labels import BinaryLabels, get_binary_labels
from dci_lightning.evaluation.mentions import get_answer_key
from dci_lightning.evaluation.statistics import estimate_auroc, estimate_mean
from dci_lightning.evaluation.tokens import compute_token_overlap, is_normalized_match

MAX_EXAMPLES, MAX_EXAMPLE_CHARACTERS = 3, 120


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


def compute_extracted_correctness(records: Sequence[Record], extractions: Sequence[Extraction]) -> np.ndarray:
    """Return 1.0 for each extracted answer that is an accepted answer in any spelling, and 0.0 for each other."""
    values = [
        is_extracted and get_answer_key(text) in map(get_answer_key, record.accepted_answers)
        for record, (text, is_extracted) in zip(records, extractions, strict=True)
    ]
    return np.array(values, dtype=float)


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
        intervals: Whether to add the other metrics, a 95% interval for each, the worst groups and the findings.
            docs/evaluation.md lists the fields.
        yes_probabilities: For AUROC, each record's score for the answer yes, or None where it has none.
    """
    correctness, groups = compute_correctness(records, predictions), get_group_indices(records)
    scores: dict[str, Any] = {
        "accuracy": {name: 100 * float(correctness[indices].sum()) / len(indices) for name, indices in groups.items()},
        "questions": {name: len(indices) for name, indices in groups.items()},
    }
    if intervals and records:
        labels, clusters = get_binary_labels(records, yes_probabilities), get_cluster_indices(records)
        extractions = extract_answers(records, predictions)
        values = {"accuracy": correctness} | _compute_question_values(records, predictions, extractions, labels)
        scores = _estimate_metrics(groups, values, labels, clusters) | scores
        scores["worst_groups"] = _find_worst_groups(records, scores)
        scores["unextracted"] = _describe_unextracted(records, predictions, extractions)
        scores |= score_findings(records, values["extracted_accuracy"], labels, clusters)
    return scores


def compute_group_differences(records: Sequence[Record], gains: np.ndarray) -> dict[str, Difference]:
    """Return the paired difference of each group, in display order.

    Args:
        records: The questions.
        gains: One model's correctness minus the other's, with shape (seeds, questions).
    """
    clusters, groups = get_cluster_indices(records), get_group_indices(records)
    return {
        name: compute_paired_difference(gains[:, groups[name]], clusters[groups[name]])
        for name in sort_group_names(groups)
    }


def get_cluster_indices(records: Sequence[Record]) -> np.ndarray:
    return np.unique(get_cluster_names(records), return_inverse=True)[1]


def _compute_question_values(
    records: Sequence[Record], predictions: Sequence[str], extractions: Sequence[Extraction], labels: BinaryLabels
) -> dict[str, np.ndarray]:
    """Return each metric's value for each question, with NaN where the metric does not apply."""
    correctness = compute_extracted_correctness(records, extractions)
    matches, overlaps = np.zeros(len(records)), np.full((len(records), 2), np.nan)
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        text, answers = extractions[index].text, record.accepted_answers
        matches[index] = is_normalized_match(resolve_prediction(record, prediction), answers)
        if record.answer_type == "open":
            f1_scores, recalls = zip(*(compute_token_overlap(text, answer) for answer in answers), strict=True)
            overlaps[index] = max(f1_scores), max(recalls)
    return {
        "normalized_accuracy": matches,
        "extracted_accuracy": correctness,
        "token_f1": overlaps[:, 0],
        "token_recall": overlaps[:, 1],
        "sensitivity": np.where(labels.is_positive, correctness, np.nan),
        "specificity": np.where(labels.is_negative, correctness, np.nan),
        "auroc": labels.scores,
    }


def _estimate_metrics(
    groups: dict[str, np.ndarray], values: dict[str, np.ndarray], labels: BinaryLabels, clusters: np.ndarray
) -> dict[str, Any]:
    metrics, bounds, counts = (dict[str, dict[str, Any]]({metric: {} for metric in values}) for _ in range(3))
    for metric, question_values in values.items():
        for name, group_indices in groups.items():
            indices = group_indices[~np.isnan(question_values[group_indices])]
            if metric != "auroc" and len(indices):
                estimate = estimate_mean(question_values[indices], clusters[indices])
            elif metric == "auroc" and labels.has_both_classes(indices):
                estimate = estimate_auroc(question_values[indices], labels.is_positive[indices], clusters[indices])
            else:
                continue
            metrics[metric][name], bounds[metric][name] = 100 * estimate.value, compute_interval(estimate)
            counts[metric][name] = len(indices)
    return {
        "accuracy": metrics.pop("accuracy"),
        "questions": counts.pop("accuracy"),
        "clusters": {name: len(np.unique(clusters[indices])) for name, indices in groups.items()},
        "intervals": bounds.pop("accuracy"),
        **metrics,
        "metric_intervals": bounds,
        "metric_questions": counts,
    }


def _describe_unextracted(
    records: Sequence[Record], predictions: Sequence[str], extractions: Sequence[Extraction]
) -> dict[str, Any]:
    indices = [i for i, extraction in enumerate(extractions) if not extraction.is_extracted and predictions[i].strip()]
    ids_by_text: dict[str, str] = {}
    for index in indices:
        text = " ".join(predictions[index].split()).encode("utf-8", "backslashreplace").decode()
        is_long = len(text) > MAX_EXAMPLE_CHARACTERS
        ids_by_text.setdefault(f"{text[:MAX_EXAMPLE_CHARACTERS]}..." if is_long else text, records[index].id)
        if len(ids_by_text) == MAX_EXAMPLES:
            break
    examples = [{"id": identifier, "prediction": text} for text, identifier in ids_by_text.items()]
    return {"questions": len(indices), "examples": examples}


def _find_worst_groups(records: Sequence[Record], scores: dict[str, Any]) -> dict[str, dict[str, Any]]:
    names_by_column = defaultdict(list)
    for column, value in sorted({item for record in records for item in record.metadata.items()}):
        names_by_column[column].append(get_column_group_name(column, value))
    worst_names = {column: min(names, key=scores["accuracy"].get) for column, names in names_by_column.items()}
    return {
        column: {"group": name, "accuracy": scores["accuracy"][name], "questions": scores["questions"][name]}
        for column, name in worst_names.items()
    }
