"""Metrics, each with the influence of every question on it, from which `intervals` derives its variance."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

# The largest standard deviation of a value from 0 to 1.
MAX_DEVIATION = 0.5


class Estimate(NamedTuple):
    """A metric's `value`. Each array has one entry for each question that the metric uses.

    Attributes:
        clusters: The question's cluster index.
        weights: The question's share of the sample that limits the precision. They sum to 1.
        influences: The question's first-order contribution to the error of `value`.
    """

    value: float
    clusters: np.ndarray
    weights: np.ndarray
    influences: np.ndarray


def estimate_mean(values: np.ndarray, clusters: np.ndarray) -> Estimate:
    mean, weights = float(values.mean()), np.full(len(values), 1 / len(values))
    return Estimate(mean, clusters, weights, _correct_leverage((values - mean) * weights, clusters))


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the unweighted mean of `estimates`, which may share clusters."""
    values, *arrays = zip(*estimates, strict=True)
    clusters, weights, influences = map(np.concatenate, arrays)
    return Estimate(fmean(values), clusters, weights / len(values), influences / len(values))


def estimate_auroc(scores: np.ndarray, is_positive: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Return the AUROC, with the influences of DeLong's method. Both classes must occur."""
    ranks, positive_counts, negative_counts = count_by_score(scores, is_positive)
    # For each question, the share of the other class that it is ordered correctly with.
    placements = np.where(
        is_positive, _compute_midranks(negative_counts)[ranks], 1 - _compute_midranks(positive_counts)[ranks]
    )
    value = float(placements[is_positive].mean())
    influences = (placements - value) / np.where(is_positive, positive_counts.sum(), negative_counts.sum())
    return _create_two_class_estimate(value, influences, is_positive, clusters)


def estimate_auprc(scores: np.ndarray, is_positive: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Return the average precision. Both classes must occur."""
    ranks, positive_counts, negative_counts = count_by_score(scores, is_positive)
    retrieved_counts = (positive_counts + negative_counts)[::-1].cumsum()[::-1]
    precisions = positive_counts[::-1].cumsum()[::-1] / retrieved_counts
    value, slopes = float(precisions[ranks[is_positive]].mean()), positive_counts / retrieved_counts
    # A question also changes the precision at every threshold up to its score.
    influences = is_positive * (precisions - value + slopes.cumsum())[ranks] - (slopes * precisions).cumsum()[ranks]
    return _create_two_class_estimate(value, influences / positive_counts.sum(), is_positive, clusters)


def compute_weighted_auroc(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | float = 1.0
) -> float | None:
    """Return the AUROC from 0 to 1, or None if a class has no weight."""
    _, positive_weights, negative_weights = count_by_score(scores, is_positive, weights)
    if not (positive_weights.any() and negative_weights.any()):
        return None
    return float(np.average(_compute_midranks(negative_weights), weights=positive_weights))


def count_by_score(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each question's rank among the distinct scores, and the positive and negative weight at each rank."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return ranks, np.bincount(ranks, is_positive * weights), np.bincount(ranks, ~is_positive * weights)


def _compute_midranks(counts: np.ndarray) -> np.ndarray:
    """Return the share of `counts` below each rank. A tie counts half."""
    return (counts.cumsum() - counts / 2) / counts.sum()


def _create_two_class_estimate(
    value: float, influences: np.ndarray, is_positive: np.ndarray, clusters: np.ndarray
) -> Estimate:
    masks = (is_positive, ~is_positive)
    for mask in masks:
        influences[mask] = _correct_leverage(influences[mask], clusters[mask])
    # The class with fewer effective clusters limits the precision.
    limiting_mask = max(masks, key=lambda mask: _compute_cluster_shares(clusters[mask]).mean())
    return Estimate(value, clusters, limiting_mask / limiting_mask.sum(), influences)


def _compute_cluster_shares(clusters: np.ndarray) -> np.ndarray:
    """Return, for each question, the share of the questions that are in its cluster."""
    _, indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return sizes[indices] / len(clusters)


def _correct_leverage(influences: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Apply the CR2 correction, as a large cluster biases its own residual toward 0. One cluster has no residual."""
    shares = _compute_cluster_shares(clusters)
    return np.full(len(clusters), MAX_DEVIATION / len(clusters)) if shares[0] == 1 else influences / np.sqrt(1 - shares)
