"""Seeded 95% intervals that resample whole clusters, because the questions of one cluster are correlated."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dci_lightning.evaluation.statistics import Statistic

METRIC_RESAMPLE_COUNT = 1000
DIFFERENCE_RESAMPLE_COUNT = 4000
# Bounds the size of each array in a batch of resamples.
MAX_BATCH_ELEMENTS = 2**20
# A smaller variance is rounding error.
MIN_VARIANCE = 1e-20


class Difference(NamedTuple):
    """A difference in percentage points, and its 95% interval."""

    points: float
    low: float
    high: float

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high


def estimate_intervals(statistics: Mapping[str, Statistic], cluster_count: int) -> dict[str, np.ndarray]:
    """Return each statistic's rows of (value, low, high), one for each group, from 0 to 1. NaN where undefined."""
    generator = np.random.default_rng(0)
    values = {name: statistic.compute_values(np.ones((cluster_count, 1))) for name, statistic in statistics.items()}
    squared_errors = {name: np.zeros(len(value)) for name, value in values.items()}
    defined_counts = {name: np.zeros(len(value)) for name, value in values.items()}
    batch_size = max(1, MAX_BATCH_ELEMENTS // max(cluster_count, *(s.row_count for s in statistics.values())))
    for start in range(0, METRIC_RESAMPLE_COUNT, batch_size):
        weights = np.empty((cluster_count, min(batch_size, METRIC_RESAMPLE_COUNT - start)))
        for column in weights.T:
            column[:] = _resample_clusters(generator, cluster_count)
        for name, statistic in statistics.items():
            errors = statistic.compute_values(weights) - values[name]
            squared_errors[name] += np.nansum(errors**2, axis=1)
            defined_counts[name] += np.isfinite(errors).sum(1)
    return {
        name: _compute_wilson_intervals(
            values[name][:, 0], squared_errors[name] / defined_counts[name].clip(1), statistic.cluster_counts
        )
        for name, statistic in statistics.items()
    }


def _compute_wilson_intervals(values: np.ndarray, variances: np.ndarray, cluster_counts: np.ndarray) -> np.ndarray:
    """Wilson's interval at the sample size that the bootstrap variance implies, with Student's t for few clusters.

    Percentiles of the resamples would be too narrow in a small group, and have no width if every answer is correct.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        unbiased_variances = variances * cluster_counts / (cluster_counts - 1)
        sample_sizes = np.where(variances > MIN_VARIANCE, values * (1 - values) / unbiased_variances, cluster_counts)
        ratios = stdtrit(cluster_counts - 1, 0.975) ** 2 / sample_sizes
        centers = (values + ratios / 2) / (1 + ratios)
        margins = np.sqrt(ratios * values * (1 - values) + ratios**2 / 4) / (1 + ratios)
    has_variance = cluster_counts > 1
    low, high = np.where(has_variance, centers - margins, 0), np.where(has_variance, centers + margins, 1)
    return np.stack([values, low.clip(0, values), high.clip(values, 1)], axis=1)


def compute_paired_difference(gains: np.ndarray, clusters: Sequence[str] | np.ndarray) -> Difference:
    """Return the mean gain, with a percentile interval that resamples clusters and seeds.

    Args:
        gains: One model's correctness minus the other's, from -1 to 1, with shape (seeds, questions).
        clusters: Each question's cluster. A single cluster gives the interval from -100 to 100.
    """
    generator = np.random.default_rng(0)
    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    sizes = np.bincount(cluster_indices).astype(float)
    if len(sizes) == 1:
        return Difference(100 * float(gains.mean()), -100.0, 100.0)
    cluster_gains = np.stack([np.bincount(cluster_indices, row) for row in gains])
    means = []
    for _ in range(DIFFERENCE_RESAMPLE_COUNT):
        weights = _resample_clusters(generator, len(sizes)).astype(float)
        totals = cluster_gains @ weights
        means.append(totals[generator.integers(len(totals), size=len(totals))].mean() / (sizes @ weights))
    return Difference(100 * float(gains.mean()), *(100 * np.percentile(means, [2.5, 97.5])).tolist())


def _resample_clusters(generator: np.random.Generator, cluster_count: int) -> np.ndarray:
    """Return how often each cluster occurs in one resample."""
    return np.bincount(generator.integers(cluster_count, size=cluster_count), minlength=cluster_count)
