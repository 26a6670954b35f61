"""95% score intervals with a cluster-robust variance, because the questions of one cluster are correlated."""

import math

import numpy as np
from scipy.special import stdtrit

from dci_lightning.evaluation.statistics import Estimate

NORMAL_QUANTILE = 1.959964
# A smaller variance is rounding error.
MIN_VARIANCE = 1e-20
# With fewer, Student's t overflows, and the interval is the whole range.
MIN_DEGREES_OF_FREEDOM = 0.1


def compute_t_quantile(degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, 0.975))


def compute_interval(estimate: Estimate, minimum: float = 0.0) -> list[float]:
    """Return [low, high] in percent, for a metric from `minimum` to 1.

    For the accuracy of independent questions, this is close to the union of Wilson's and Wald's intervals.
    """
    value, clusters, weights, influences = estimate
    indices = np.unique(clusters, return_inverse=True)[1]
    # The inverses of Kish's effective numbers of clusters and of questions.
    cluster_share, question_share = np.square(np.bincount(indices, weights)).sum(), np.square(weights).sum()
    if (degrees_of_freedom := 1 / cluster_share - 1) < MIN_DEGREES_OF_FREEDOM:
        return [100 * minimum, 100.0]
    squares = np.square(np.bincount(indices, influences))
    variance, unit_share = squares.sum(), cluster_share
    if variance > MIN_VARIANCE:
        design_effect = max(1, variance / np.square(influences).sum())
        # If few clusters account for the variance, as near 100%, they cannot show that errors are independent.
        shrinkage = 1 / (1 + variance**2 / np.square(squares).sum())
        unit_share = shrinkage * cluster_share + (1 - shrinkage) * min(cluster_share, design_effect * question_share)
    t_quantile = compute_t_quantile(degrees_of_freedom)
    # With this product, a variance of 0 gives nearly the exact Clopper-Pearson bound.
    scaled_variance, scaled_share = t_quantile**2 * variance, t_quantile * NORMAL_QUANTILE * unit_share
    # Wald's margin is the minimum, as a score interval alone undercovers toward the nearer end of the range.
    low_margin, high_margin = (
        max(_compute_margin(distance, scaled_variance, scaled_share), math.sqrt(scaled_variance))
        for distance in (value - minimum, 1 - value)
    )
    return [100 * max(minimum, value - low_margin), 100 * min(1.0, value + high_margin)]


def _compute_margin(distance: float, scaled_variance: float, scaled_share: float) -> float:
    """Invert the score test toward the end of the metric's range that is `distance` away.

    The null hypothesis moves a fraction f of the sample to that end, so the margin is f × distance, where
    (f × distance)² = (1 − f) × scaled_variance + f × (1 − f) × distance² × scaled_share.
    """
    if distance <= 0:
        return 0.0
    quadratic, linear = 1 + scaled_share, scaled_variance / distance - scaled_share * distance
    root = math.sqrt(linear**2 + 4 * quadratic * scaled_variance)
    # Each form avoids cancellation for its sign of `linear`.
    return float(2 * scaled_variance / (root + linear) if linear > 0 else (root - linear) / (2 * quadratic))
