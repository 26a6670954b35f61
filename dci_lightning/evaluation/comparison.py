"""Paired comparisons of several models' predictions for the same questions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dci_lightning.data.records import Record
from dci_lightning.evaluation.differences import Difference, average_seeds, subtract_seeds
from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.findings import estimate_compared_metrics
from dci_lightning.evaluation.groups import get_group_indices, sort_group_names
from dci_lightning.evaluation.labels import get_binary_labels
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.evaluation.scoring import compute_correctness, compute_extracted_correctness, get_cluster_indices
from dci_lightning.evaluation.statistics import Estimate, estimate_mean

COMPARED_METRIC = "extracted_accuracy"
# By metric, and then by group.
Values = dict[str, dict[str, Difference]]


class Model(NamedTuple):
    """`runs` has the predictions of each seed."""

    name: str
    runs: list[Predictions]


class ComparedModel(NamedTuple):
    """`values` are means over `runs`. `differences` are from the first model, and so are empty for that one."""

    name: str
    runs: list[Predictions]
    values: Values
    differences: Values


class Comparison(NamedTuple):
    """The models on one data set. `question_counts` is by group, in display order."""

    title: str
    question_counts: dict[str, int]
    cluster_count: int
    models: list[ComparedModel]


def compare_models(title: str, records: Sequence[Record], models: Sequence[Model]) -> Comparison:
    """Compare each of `models` with the first. Every run must answer `records`, in their order."""
    clusters, indices = get_cluster_indices(records), get_group_indices(records)
    groups = {name: indices[name] for name in sort_group_names(indices)}
    compared: list[ComparedModel] = []
    references: dict[tuple[str, str], list[Estimate]] = {}
    for name, runs in models:
        runs, estimates = [run._replace(records=list(records)) for run in runs], defaultdict(list)
        for run in runs:
            for key, estimate in _estimate_run(run, groups, clusters).items():
                estimates[key].append(estimate)
        model = ComparedModel(name, runs, {}, {})
        for (metric, group), parts in estimates.items():
            model.values.setdefault(metric, {})[group] = average_seeds(parts)
            if reference := references.get((metric, group)):
                model.differences.setdefault(metric, {})[group] = subtract_seeds(parts, reference)
        references = references or estimates
        compared.append(model)
    return Comparison(title, {name: len(part) for name, part in groups.items()}, len(np.unique(clusters)), compared)


def _estimate_run(
    run: Predictions, groups: dict[str, np.ndarray], clusters: np.ndarray
) -> dict[tuple[str, str], Estimate]:
    records, texts, yes_probabilities = run
    correctness = compute_extracted_correctness(records, extract_answers(records, texts))
    estimates = {
        (metric, group): estimate_mean(values[indices], clusters[indices])
        for metric, values in ((COMPARED_METRIC, correctness), ("accuracy", compute_correctness(records, texts)))
        for group, indices in groups.items()
    }
    labels = get_binary_labels(records, yes_probabilities)
    return estimates | estimate_compared_metrics(records, correctness, labels, clusters)
