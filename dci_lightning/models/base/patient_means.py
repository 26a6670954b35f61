"""Means of feature vectors over at least `MIN_PATIENT_COUNT` patients. They need no model."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.patients import MIN_PATIENT_COUNT
from dci_lightning.models.base.novelty import VALIDATION_QUANTILE

# A sample can only underestimate a number of patients.
MAX_IMAGE_COUNT = 4096


class PatientFeatures(NamedTuple):
    """Vectors (n, dim), and the patients of each: one for an image, and possibly many for a question."""

    vectors: Tensor
    patients: list[set[str]]

    def count_patients(self, indices: list[int]) -> int:
        return len(set().union(*(self.patients[index] for index in indices)))

    def group_by_nearest(self, entries: Tensor) -> list[list[int]]:
        """For each of `entries` (K, dim), the indices of the vectors that are nearest to it."""
        groups: list[list[int]] = [[] for _ in entries]
        for index, nearest in enumerate(torch.cdist(self.vectors, entries).argmin(1).tolist()):
            groups[nearest].append(index)
        return groups

    def average_nearest_patients(self, entry: Tensor) -> Tensor | None:
        """The mean of one vector from each of the nearest patients. None if there are too few patients."""
        indices: list[int] = []
        for index in (self.vectors - entry).norm(dim=1).argsort(stable=True).tolist():
            if self.count_patients([*indices, index]) > self.count_patients(indices):
                indices.append(index)
            if len(indices) == MIN_PATIENT_COUNT:
                return self.vectors[indices].mean(0)
        return None


def replace_rare_entries(entries: Tensor, features: PatientFeatures, default: Tensor) -> Tensor:
    """Replace each cluster center of too few patients with a mean of its nearest patients, or else with `default`."""
    entries = entries.clone()
    for entry, members in zip(entries, features.group_by_nearest(entries), strict=True):
        if features.count_patients(members) < MIN_PATIENT_COUNT:
            entry.copy_(default if (mean := features.average_nearest_patients(entry)) is None else mean)
    return entries


def recompute_centroids(centroids: Tensor, features: PatientFeatures) -> Tensor:
    """Return unit vectors in the shape of `centroids`, padded with zeros.

    Rare vectors are averaged only with enough other rare ones: the common ones can be guessed, and subtracted.
    """
    features = features._replace(vectors=F.normalize(features.vectors))
    is_rare = [len(patients) < MIN_PATIENT_COUNT for patients in features.patients]
    rare_features = PatientFeatures(
        features.vectors[is_rare], [patients for patients, rare in zip(features.patients, is_rare, strict=True) if rare]
    )
    result, used_centroids = torch.zeros_like(centroids), centroids[centroids.any(1)]
    for row, members in enumerate(features.group_by_nearest(used_centroids) if len(used_centroids) else []):
        if features.count_patients([index for index in members if is_rare[index]]) < MIN_PATIENT_COUNT:
            members = [index for index in members if not is_rare[index]]
        mean = features.vectors[members].mean(0) if members else None
        if mean is not None or (mean := rare_features.average_nearest_patients(used_centroids[row])) is not None:
            result[row] = mean
    return F.normalize(result)


def remove_detector(weights: dict[str, Tensor], prefix: str) -> None:
    weights[f"{prefix}.centroids"].zero_()
    weights[f"{prefix}.threshold"].fill_(torch.nan)


def replace_detector(weights: dict[str, Tensor], prefix: str, features: PatientFeatures) -> None:
    """Recompute the `NoveltyDetector` whose keys in `weights` have `prefix`."""
    original = weights[f"{prefix}.centroids"]
    weights[f"{prefix}.centroids"] = centroids = recompute_centroids(original, features)
    # The threshold grows with the training distances, so that the export abstains about as often.
    before, after = (
        (1 - (F.normalize(features.vectors) @ entries.T).amax(1)).quantile(VALIDATION_QUANTILE)
        for entries in (original, centroids)
    )
    weights[f"{prefix}.threshold"] += (after - before).clamp(min=0) if centroids.any() else torch.nan
