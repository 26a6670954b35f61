"""Removal of the directions in which the strata's image features differ."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.patients import separate_images
from dci_lightning.data.records import Record
from dci_lightning.debiasing.appearance import Appearance
from dci_lightning.models.base.types import MAX_ERASED_DIRECTIONS, ImageFeatures
from dci_lightning.models.causal.clustering import cluster_features, find_nearest_indices

IMAGES_PER_CLUSTER = 40
GRID_SIDE = 4
# Sampling noise is largest along the directions of the content. The strata explain less than this share of those.
MIN_EXPLAINED_VARIANCE = 0.1


class Normalizer(Protocol):
    """Standardizes features by `std`, and projects out orthonormal directions of the result."""

    std: Tensor

    def erase_directions(self, directions: Tensor) -> None: ...


@torch.no_grad()
def erase_strata(
    normalizers: Sequence[Normalizer],
    iterate_features: Callable[[], Iterable[ImageFeatures]],
    training: Sequence[Record],
    strata: Mapping[str, str],
    weights: Mapping[str, float],
) -> None:
    """Fit the `normalizers` of the pooled outputs and of the patches. `strata` and `weights` are by record id.

    A scanner shifts a head's features in another direction than a chest's, so strata are compared within clusters of
    similar images. Their means are weighted by inverse propensity, so that a difference is not the answers' evidence.
    """
    appearance, training = Appearance.compute(iterate_features()), [*separate_images(training)]
    indices = {name: index for index, name in enumerate(sorted({strata[record.id] for record in training}))}
    image_weights = torch.zeros(len(appearance.features), len(indices)).index_put_(
        (appearance.get_image_indices(training), torch.tensor([indices[strata[record.id]] for record in training])),
        torch.tensor([weights[record.id] for record in training]),
        accumulate=True,
    )
    cluster_count = min(MAX_ERASED_DIRECTIONS, max(1, len(image_weights) // IMAGES_PER_CLUSTER))
    clusters = _cluster_content(appearance.features.float(), image_weights, cluster_count)
    cell_weights = F.one_hot(clusters, cluster_count)[:, :, None] * image_weights[:, None]

    sums, second_moments = [torch.zeros(())] * 2, [torch.zeros(())] * 2
    for features in iterate_features():
        batch_weights = cell_weights[[appearance.image_indices[image_hash] for image_hash in features.image_hashes]]
        for index, view in enumerate((features.pooled_output.cpu()[:, None], features.pool_patches(GRID_SIDE).cpu())):
            sums[index] = sums[index] + torch.einsum("ics,ipd->cspd", batch_weights, view)
            rows = (view * batch_weights.sum((1, 2)).sqrt()[:, None, None]).flatten(0, 1).double()
            second_moments[index] = second_moments[index] + rows.T @ rows
    for arguments in zip(normalizers, sums, second_moments, strict=True):
        _erase_differences(*arguments, cell_weights.sum(0))


def _cluster_content(features: Tensor, image_weights: Tensor, cluster_count: int) -> Tensor:
    """Cluster the images (I, dim) without their strata's means, so that each cluster spans the strata."""
    features = (features - features.mean(0)) / features.std(0, correction=0).clamp(min=1e-6)
    means = F.normalize(image_weights, p=1, dim=0).T @ features
    features = features - F.normalize(image_weights, p=1, dim=1) @ means
    return find_nearest_indices(features, cluster_features(features, cluster_count, seed=0))


def _erase_differences(normalizer: Normalizer, sums: Tensor, second_moment: Tensor, weights: Tensor) -> None:
    """`sums` (clusters, strata, positions, dim) and `weights` (clusters, strata) give each cell's mean features."""
    std, rank = normalizer.std.cpu().double(), len(weights) * (weights.shape[1] - 1)
    weights, sums = weights[:, :, None, None].clamp(min=1e-9).double(), sums.double()
    cluster_sums, cluster_weights = sums.sum(1, keepdim=True), weights.sum(1, keepdim=True)
    rows = ((sums / weights - cluster_sums / cluster_weights) * weights.sqrt() / std).flatten(0, 2)
    # A narrow encoder keeps most of its dimensions.
    count = min(rank, MAX_ERASED_DIRECTIONS, len(std) // 8)
    variances, directions = (values.flip(-1)[..., :count] for values in torch.linalg.eigh(rows.T @ rows))
    means = (sums.sum((0, 1)) / weights.sum().sqrt()) @ (axes := directions / std[:, None])
    total_variances = (axes * (second_moment @ axes)).sum(0) - means.square().sum(0)
    normalizer.erase_directions(directions.T[variances > MIN_EXPLAINED_VARIANCE * total_variances.clamp(min=1e-6)])
