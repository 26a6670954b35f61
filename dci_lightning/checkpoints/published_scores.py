"""The scores of a predictions file that a model card may show."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dci_lightning.checkpoints.disclosure import DisclosureControl
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.patients import get_patient_key
from dci_lightning.evaluation.groups import get_column_group_name, get_group_indices
from dci_lightning.evaluation.labels import get_binary_labels, get_finding_indices
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.evaluation.scoring import score_predictions

QUESTION_GROUPS = ("overall", "closed", "open", "no_rewording")
# Of each column, and of each finding's labels.
MAX_VALUE_COUNT = 20


class Score(NamedTuple):
    """In percent. `interval` is the 95% interval, or empty."""

    value: float
    interval: list[float]


class ScoreRow(NamedTuple):
    """`scores` is by metric. `question_count` is None unless it has `accuracy`."""

    question_count: int | None
    scores: dict[str, Score]


def get_score(scores: Mapping[str, Any], metric: str) -> Score:
    """Return an overall score of `score_predictions`."""
    intervals = scores["intervals"] if metric == "accuracy" else scores["metric_intervals"][metric]
    return Score(scores[metric]["overall"], intervals["overall"])


def select_public_scores(predictions: Predictions) -> dict[str, dict[str, ScoreRow]]:
    """Return the rows of `questions`, `finding` and `subgroup`, by name. Where two conflict, the earlier one stays."""
    records = predictions.records
    control = DisclosureControl([*map(get_patient_key, records)])
    labels = get_binary_labels(records, predictions.yes_probabilities)
    has_score = ~np.isnan(labels.scores)

    def create_row(indices: np.ndarray) -> ScoreRow:
        mask = np.isin(np.arange(len(records)), indices)
        positive, negative = mask & labels.is_positive, mask & labels.is_negative
        required_sets = {
            "accuracy": [mask],
            "sensitivity": [positive],
            "specificity": [negative],
            "auroc": [positive & has_score, negative & has_score],
        }
        if not (metrics := [name for name, masks in required_sets.items() if all(map(control.admit_set, masks))]):
            return ScoreRow(None, {})
        # Without their groups, which would all be scored again for each row.
        subset = [replace(records[index], metadata={}, finding="", question_type="") for index in indices]
        texts = [predictions.texts[index] for index in indices]
        probabilities = [predictions.yes_probabilities[index] for index in indices]
        scores = score_predictions(subset, texts, intervals=True, yes_probabilities=probabilities)
        question_count = len(indices) if "accuracy" in metrics else None
        return ScoreRow(question_count, {metric: get_score(scores, metric) for metric in metrics})

    groups, findings = get_group_indices(records), get_finding_indices(records)
    for finding, indices in list(findings.items()):
        if not labels.is_binary(indices):
            # The accuracy on one label is its sensitivity.
            answers = [normalize_text(records[index].answer) for index in indices]
            for label in _list_frequent_values(answers):
                findings[f"{finding}: {label}"] = indices[np.array(answers) == label]
    subgroups = [
        get_column_group_name(column, value)
        for column in sorted({column for record in records for column in record.metadata})
        for value in _list_frequent_values([record.metadata[column] for record in records if column in record.metadata])
    ]
    tables = {
        "questions": {name: groups[name] for name in QUESTION_GROUPS if name in groups},
        "finding": findings,
        "subgroup": {name: groups[name] for name in subgroups},
    }
    return {
        title: {name: row for name, indices in table.items() if (row := create_row(indices)).scores}
        for title, table in tables.items()
    }


def _list_frequent_values(values: list[str]) -> list[str]:
    return [value for value, _ in Counter(values).most_common(MAX_VALUE_COUNT)]
