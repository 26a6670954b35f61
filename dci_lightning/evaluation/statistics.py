"""Statistics of every group at once, as functions of the clusters' bootstrap weights."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array


class Memberships(NamedTuple):
    """One entry for each pair of a question and a group that contains it."""

    questions: np.ndarray
    groups: np.ndarray
    clusters: np.ndarray
    group_count: int
    cluster_count: int

    def select(self, is_selected: np.ndarray) -> "Memberships":
        """Keep the entries of the questions for which `is_selected` is true."""
        mask = is_selected[self.questions]
        return self._replace(questions=self.questions[mask], groups=self.groups[mask], clusters=self.clusters[mask])

    def sum_by_cluster(self, values: np.ndarray | None = None) -> csr_array:
        """Return the sums (groups, clusters) of the questions' `values`, or else their counts."""
        data = np.ones(len(self.questions)) if values is None else values[self.questions]
        sums = csr_array((data, (self.groups, self.clusters)), shape=(self.group_count, self.cluster_count))
        sums.eliminate_zeros()
        return sums

    def count_clusters(self) -> np.ndarray:
        return np.diff(self.sum_by_cluster().indptr)


class Statistic(Protocol):
    """A metric from 0 to 1.

    Attributes:
        cluster_counts: For each group, the number of clusters that the value rests on.
        row_count: The first dimension of the largest intermediate array, which bounds the batch of resamples.
    """

    cluster_counts: np.ndarray
    row_count: int

    def compute_values(self, weights: np.ndarray) -> np.ndarray:
        """Map `weights` (clusters, resamples) to values (groups, resamples), with NaN where undefined."""


class GroupMean:
    """The mean of `values`, which has one entry for each question."""

    def __init__(self, memberships: Memberships, values: np.ndarray) -> None:
        self.sums, self.counts = memberships.sum_by_cluster(values), memberships.sum_by_cluster()
        self.cluster_counts, self.row_count = memberships.count_clusters(), memberships.group_count

    def compute_values(self, weights: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (self.sums @ weights) / (self.counts @ weights)


class GroupAUROC:
    """The probability that a positive question has a higher score than a negative one. A tie counts half."""

    def __init__(self, memberships: Memberships, scores: np.ndarray, is_positive: np.ndarray) -> None:
        positives, negatives = memberships.select(is_positive), memberships.select(~is_positive)
        self.cluster_counts = np.minimum(positives.count_clusters(), negatives.count_clusters())
        # Keys sort by group and then by score, so one cumulative sum serves all groups.
        ranks, stride = np.unique(scores, return_inverse=True)[1], len(scores)
        positive_keys, negative_keys = (part.groups * stride + ranks[part.questions] for part in (positives, negatives))
        order = negative_keys.argsort()
        sorted_keys, self.negative_clusters = negative_keys[order], negatives.clusters[order]
        self.group_bounds = sorted_keys.searchsorted(np.arange(memberships.group_count + 1) * stride)
        self.lower_bounds, self.upper_bounds = (sorted_keys.searchsorted(positive_keys, s) for s in ("left", "right"))
        self.positive_clusters, self.positive_counts = positives.clusters, positives.sum_by_cluster()
        count = len(positive_keys)
        self.group_sums = csr_array(
            (np.ones(count), (positives.groups, np.arange(count))), shape=(memberships.group_count, count)
        )
        self.row_count = max(count, len(negative_keys), memberships.group_count)

    def compute_values(self, weights: np.ndarray) -> np.ndarray:
        cumulative = np.zeros((len(self.negative_clusters) + 1, weights.shape[1]))
        np.cumsum(weights.take(self.negative_clusters, 0), axis=0, out=cumulative[1:])
        doubled_ranks = cumulative.take(self.lower_bounds, 0)
        doubled_ranks += cumulative.take(self.upper_bounds, 0)
        doubled_ranks *= weights.take(self.positive_clusters, 0)
        positive_counts, offsets = self.positive_counts @ weights, cumulative[self.group_bounds]
        concordant_counts = self.group_sums @ doubled_ranks / 2 - positive_counts * offsets[:-1]
        with np.errstate(invalid="ignore"):
            return concordant_counts / (positive_counts * np.diff(offsets, axis=0))
