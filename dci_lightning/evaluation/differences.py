"""The paired difference between two models' accuracies, with its 95% interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dci_lightning.evaluation.intervals import compute_interval, compute_t_quantile
from dci_lightning.evaluation.statistics import estimate_mean


class Difference(NamedTuple):
    """A difference in percentage points, and its 95% interval."""

    points: float
    low: float
    high: float

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high


def compute_paired_difference(gains: np.ndarray, clusters: Sequence[str] | np.ndarray) -> Difference:
    """Return the mean gain, with an interval for the variation between clusters and between seeds.

    Args:
        gains: One model's correctness minus the other's, from -1 to 1, with shape (seeds, questions).
        clusters: Each question's cluster. A single cluster gives the interval from -100 to 100.
    """
    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    estimate = estimate_mean(gains.mean(0), cluster_indices)
    points, (low, high) = 100 * estimate.value, compute_interval(estimate, minimum=-1.0)
    seed_margin = 100 * _compute_seed_margin(gains, cluster_indices)
    low, high = points - math.hypot(points - low, seed_margin), points + math.hypot(high - points, seed_margin)
    return Difference(points, max(-100.0, low), min(100.0, high))


def _compute_seed_margin(gains: np.ndarray, cluster_indices: np.ndarray) -> float:
    """Return the margin for the seeds' main effect. The variance between clusters already has the interaction."""
    if (seed_count := len(gains)) == 1:
        return 0.0
    estimates = [estimate_mean(row, cluster_indices) for row in gains - gains.mean(0)]
    variance = sum(e.value**2 - np.square(np.bincount(cluster_indices, e.influences)).sum() for e in estimates)
    return compute_t_quantile(seed_count - 1) * math.sqrt(max(0, variance) / (seed_count * (seed_count - 1)))
