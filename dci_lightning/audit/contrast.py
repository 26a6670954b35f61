"""The difference in an outcome's rate between two groups, within strata, with a variance for clustered rows."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from dci_lightning.evaluation.differences import Difference

# With fewer, one or two clusters determine the contrast, and it cannot be told from their own effects.
MIN_DEGREES_OF_FREEDOM = 2


class Contrast(NamedTuple):
    """Rates are from 0 to 1, and weight the strata as the Mantel-Haenszel risk difference does."""

    group_rate: float
    other_rate: float
    standard_error: float
    degrees_of_freedom: float

    @property
    def p_value(self) -> float:
        """Two-sided, for equal rates."""
        statistic = abs(self.group_rate - self.other_rate) / self.standard_error
        return 2 * float(stdtr(self.degrees_of_freedom, -statistic))

    def compute_difference(self, significance_level: float) -> Difference:
        points = 100 * (self.group_rate - self.other_rate)
        margin = -100 * float(stdtrit(self.degrees_of_freedom, significance_level / 2)) * self.standard_error
        return Difference(points, max(-100.0, points - margin), min(100.0, points + margin))


def estimate_contrast(
    in_group: np.ndarray, outcomes: np.ndarray, strata: np.ndarray, clusters: np.ndarray
) -> Contrast | None:
    """Return None if too few clusters lie in strata where both `in_group` and `outcomes` vary.

    Args:
        in_group: For each row, whether it is in the group.
        outcomes: For each row, whether it has the outcome.
        strata: Each row's stratum index. Rows are compared only within a stratum.
        clusters: Each row's cluster index. Clusters are independent, and may span strata and groups.
    """
    sizes = np.bincount(strata)[strata]
    group_shares, rates = (np.bincount(strata, values)[strata] / sizes for values in (in_group, outcomes))
    weights, residuals = in_group - group_shares, outcomes - rates
    deviations = np.sqrt(rates * (1 - rates) * sizes / np.maximum(sizes - 1, 1))
    null_variances = _compute_null_variances(weights, residuals, deviations, clusters)
    if not null_variances.any():
        return None
    # Kish's effective number of clusters. Weighting by variance would be conservative, as a pooled one is the minimum.
    degrees_of_freedom = np.sqrt(null_variances).sum() ** 2 / null_variances.sum() - 1
    if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    total_weight = weights @ weights
    difference, group_rate = weights @ residuals / total_weight, weights @ (in_group & outcomes) / total_weight
    sandwich_variance = np.square(np.bincount(clusters, weights * (residuals - difference * weights))).sum()
    # The sandwich is too small if a small group lacks a rare outcome, and the other if correlations are unequal.
    standard_error = math.sqrt(max(sandwich_variance, null_variances.sum())) / total_weight
    return Contrast(*map(float, (group_rate, group_rate - difference, standard_error, degrees_of_freedom)))


def _compute_null_variances(
    weights: np.ndarray, residuals: np.ndarray, deviations: np.ndarray, clusters: np.ndarray
) -> np.ndarray:
    """Return the variance of each cluster's weighted residuals, given no effect and an exchangeable correlation."""

    def sum_pair_products(values: np.ndarray) -> np.ndarray:
        return np.square(np.bincount(clusters, values)) - np.bincount(clusters, np.square(values))

    pair_total = sum_pair_products(deviations).sum()
    correlation = np.clip(sum_pair_products(residuals).sum() / pair_total, 0, 1) if pair_total else 0
    scales = weights * deviations
    squares = np.bincount(clusters, np.square(scales))
    return (1 - correlation) * squares + correlation * np.square(np.bincount(clusters, scales))
