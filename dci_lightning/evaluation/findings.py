"""Metrics of each finding, which prevalence and the site's prior cannot inflate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.evaluation.groups import collect_indices, get_column_prefix, sort_group_names
from dci_lightning.evaluation.intervals import compute_interval
from dci_lightning.evaluation.labels import BinaryLabels, get_finding_indices, split_by_column_groups
from dci_lightning.evaluation.statistics import (
    Estimate,
    average_estimates,
    estimate_auprc,
    estimate_auroc,
    estimate_mean,
)

PRESENT, ABSENT = "present", "absent"
# Accuracy by group name and then by label.
LabelAccuracies = dict[str, dict[str, Estimate]]


def score_findings(
    records: Sequence[Record], correctness: np.ndarray, labels: BinaryLabels, clusters: np.ndarray
) -> dict[str, Any]:
    """Return `findings`, `finding_means` and `label_groups` of metrics.json, or nothing if no record has a finding."""
    findings: dict[str, dict[str, Any]] = defaultdict(dict)
    accuracies: dict[str, LabelAccuracies] = defaultdict(dict)
    group_estimates: dict[str, dict[str, list[Estimate]]] = defaultdict(lambda: defaultdict(list))
    for finding, finding_indices in get_finding_indices(records).items():
        is_binary = labels.is_binary(finding_indices)
        for group, indices in split_by_column_groups(records, finding_indices).items():
            cells = _split_by_label(records, labels, indices, is_binary)
            by_label = {label: estimate_mean(correctness[cell], clusters[cell]) for label, cell in cells.items()}
            accuracies[finding][group] = by_label
            counts, estimates = {"questions": len(indices)}, {}
            if is_binary:
                counts["probability_questions"] = len(labels.select_scored(indices))
                estimates = _estimate_binary_metrics(indices, labels, clusters, by_label)
            # With one label, a constant answer would score 100.
            if len(by_label) > 1:
                estimates["balanced_accuracy"] = average_estimates(list(by_label.values()))
            details = {label: _describe_accuracy(estimate) for label, estimate in by_label.items()}
            findings[finding][group] = counts | _describe_estimates(estimates) | {"labels": details}
            for metric, estimate in estimates.items():
                group_estimates[group][metric].append(estimate)
    if not findings:
        return {}
    means = {
        group: _describe_estimates(
            {metric: average_estimates(parts) for metric, parts in group_estimates[group].items()}
        )
        | {"finding_counts": {metric: len(parts) for metric, parts in group_estimates[group].items()}}
        for group in sort_group_names(group_estimates)
    }
    columns = sorted({column for record in records if record.finding for column in record.metadata})
    label_groups = {column: _score_label_groups(accuracies, column) for column in columns}
    return {"findings": dict(findings), "finding_means": means, "label_groups": label_groups}


def estimate_compared_metrics(
    records: Sequence[Record], correctness: np.ndarray, labels: BinaryLabels, clusters: np.ndarray
) -> dict[tuple[str, str], Estimate]:
    """Return `balanced_accuracy` and `auroc` for the groups `finding/NAME`, and their means as `overall`.

    AUROC requires a probability for every yes/no finding's question, so that any two models' values are paired.
    """
    findings = {f"finding/{name}": indices for name, indices in get_finding_indices(records).items()}
    balanced: dict[str, Estimate] = {}
    ranked: dict[str, np.ndarray] = {}
    for group, indices in findings.items():
        is_binary = labels.is_binary(indices)
        if len(cells := _split_by_label(records, labels, indices, is_binary).values()) > 1:
            balanced[group] = average_estimates([estimate_mean(correctness[cell], clusters[cell]) for cell in cells])
            if is_binary:
                ranked[group] = indices
    if any(np.isnan(labels.scores[indices]).any() for indices in ranked.values()):
        ranked = {}
    aurocs = {g: estimate_auroc(labels.scores[i], labels.is_positive[i], clusters[i]) for g, i in ranked.items()}
    return {
        (metric, group): estimate
        for metric, estimates in (("balanced_accuracy", balanced), ("auroc", aurocs))
        if estimates
        for group, estimate in ({"overall": average_estimates([*estimates.values()])} | estimates).items()
    }


def _split_by_label(
    records: Sequence[Record], labels: BinaryLabels, indices: np.ndarray, is_binary: bool
) -> dict[str, np.ndarray]:
    return collect_indices((_get_label(records, labels, index, is_binary), index) for index in indices.tolist())


def _get_label(records: Sequence[Record], labels: BinaryLabels, index: int, is_binary: bool) -> str:
    if is_binary or records[index].is_negated:
        return PRESENT if labels.is_positive[index] else ABSENT
    return normalize_text(records[index].answer)


def _estimate_binary_metrics(
    indices: np.ndarray, labels: BinaryLabels, clusters: np.ndarray, by_label: Mapping[str, Estimate]
) -> dict[str, Estimate]:
    estimates = {"prevalence": estimate_mean(labels.is_positive[indices], clusters[indices])}
    if labels.has_both_classes(scored := labels.select_scored(indices)):
        arrays = labels.scores[scored], labels.is_positive[scored], clusters[scored]
        estimates |= {"auroc": estimate_auroc(*arrays), "auprc": estimate_auprc(*arrays)}
    metric_labels = {"sensitivity": PRESENT, "specificity": ABSENT}
    return estimates | {metric: by_label[label] for metric, label in metric_labels.items() if label in by_label}


def _score_label_groups(accuracies: Mapping[str, LabelAccuracies], column: str) -> dict[str, Any]:
    """Return the accuracy balanced over the values of `column` and the labels, and the worst such group."""
    findings, balanced_estimates = {}, []
    for finding, groups in accuracies.items():
        by_label, cells = defaultdict(list), []
        for group in (group for group in groups if group.startswith(get_column_prefix(column))):
            for label, estimate in groups[group].items():
                by_label[label].append(estimate)
                cells.append({"finding": finding, "group": group, "label": label, **_describe_accuracy(estimate)})
        if not cells:
            continue
        findings[finding] = {"worst_group": min(cells, key=_get_worst_group_key)}
        if len(by_label) > 1:
            # Within each label first, so that a label that some sites lack keeps its weight.
            balanced_estimates.append(average_estimates([average_estimates(parts) for parts in by_label.values()]))
            findings[finding] |= _describe_estimates({"balanced_accuracy": balanced_estimates[-1]})
    return {
        **_describe_estimates(
            {"balanced_accuracy": average_estimates(balanced_estimates)} if balanced_estimates else {}
        ),
        "finding_count": len(balanced_estimates),
        "worst_group": min((entry["worst_group"] for entry in findings.values()), key=_get_worst_group_key),
        "findings": findings,
    }


def _get_worst_group_key(cell: Mapping[str, Any]) -> tuple[float, int]:
    return cell["accuracy"], -cell["questions"]


def _describe_accuracy(estimate: Estimate) -> dict[str, Any]:
    return {"questions": len(estimate.clusters), **_describe_estimates({"accuracy": estimate})}


def _describe_estimates(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    intervals = {metric: compute_interval(estimate) for metric, estimate in estimates.items()}
    return {metric: 100 * estimate.value for metric, estimate in estimates.items()} | {"intervals": intervals}
