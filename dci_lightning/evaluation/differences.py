"""Metrics over several seeds, and paired differences between two models, with 95% intervals."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dci_lightning.evaluation.intervals import compute_interval, compute_t_quantile
from dci_lightning.evaluation.statistics import Estimate, estimate_mean


class Difference(NamedTuple):
    """A value or a difference in percentage points, and its 95% interval."""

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
    return average_seeds([estimate_mean(row, cluster_indices) for row in gains], minimum=-1.0)


def subtract_seeds(estimates: Sequence[Estimate], references: Sequence[Estimate]) -> Difference:
    """Return the paired difference. Seeds are paired in order, and a single run is paired with every seed."""
    count = min(len(estimates), len(references))
    count = max(len(estimates), len(references)) if count == 1 else count
    pairs = ((estimates[index % len(estimates)], references[index % len(references)]) for index in range(count))
    return average_seeds([_subtract_estimate(*pair) for pair in pairs], minimum=-1.0)


def average_seeds(estimates: Sequence[Estimate], minimum: float = 0.0) -> Difference:
    """Return the mean of one metric, from `minimum` to 1, over seeds that were scored on the same questions."""
    mean = estimates[0]._replace(
        value=fmean(e.value for e in estimates), influences=np.mean([e.influences for e in estimates], axis=0)
    )
    points, (low, high) = 100 * mean.value, compute_interval(mean, minimum)
    seed_margin = 100 * _compute_seed_margin([_subtract_estimate(estimate, mean) for estimate in estimates])
    low, high = points - math.hypot(points - low, seed_margin), points + math.hypot(high - points, seed_margin)
    return Difference(points, max(100 * minimum, low), min(100.0, high))


def _subtract_estimate(estimate: Estimate, other: Estimate) -> Estimate:
    return estimate._replace(value=estimate.value - other.value, influences=estimate.influences - other.influences)


def _compute_seed_margin(deviations: Sequence[Estimate]) -> float:
    """Return the margin for the seeds' main effect. The variance between clusters already has the interaction."""
    if (seed_count := len(deviations)) == 1:
        return 0.0
    variance = sum(e.value**2 - np.square(np.bincount(e.clusters, e.influences)).sum() for e in deviations)
    return compute_t_quantile(seed_count - 1) * math.sqrt(max(0, variance) / (seed_count * (seed_count - 1)))
