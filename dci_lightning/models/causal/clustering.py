"""Prototype initialization and nearest-neighbor search, with FAISS."""

from functools import cache

import faiss
import faiss.contrib.torch_utils  # lets FAISS take and return torch tensors, on their own device
import torch
from torch import Tensor

from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.utils.errors import require

PCA_DIM = 64
GPU_SCRATCH_BYTES = 64 * 2**20


def cluster_features(features: Tensor, cluster_count: int, seed: int) -> Tensor:
    """K-Means++ in PCA space. Each prototype is its cluster's mean in the features' own space."""
    require(
        len(features) >= cluster_count,
        f"The training images give {len(features)} regions, too few for {cluster_count} prototypes. "
        f"Set --model.network.prototypes to {len(features)} or fewer.",
    )
    features = features.float().cpu().contiguous()
    pca = faiss.PCAMatrix(features.shape[1], min(PCA_DIM, *features.shape))
    pca.train(features.numpy())
    reduced = pca.apply(features.numpy())
    kmeans = faiss.Kmeans(
        reduced.shape[1],
        cluster_count,
        seed=seed % 2**31,
        init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
        min_points_per_centroid=1,
        max_points_per_centroid=len(features),  # FAISS would otherwise subsample
    )
    kmeans.train(reduced)
    points, centroids = torch.from_numpy(reduced), torch.from_numpy(kmeans.centroids)
    # A cluster that ends up empty keeps the feature nearest to its centroid.
    prototypes = Dictionary(cluster_count, features.shape[1])
    prototypes.initialize(features[find_nearest_indices(centroids, points)])
    with torch.autocast("cpu", enabled=False):
        prototypes.update(features, find_nearest_indices(points, centroids), momentum=0.0)
    return prototypes.entries


def find_nearest_indices(features: Tensor, entries: Tensor) -> Tensor:
    """For each feature (n, dim), the index of the closest entry (K, dim)."""
    features, entries = features.contiguous(), entries.contiguous()
    if not features.is_cuda:
        _, indices = faiss.knn(features.cpu(), entries.cpu(), 1)
    elif faiss.get_num_gpus():
        _, indices = faiss.knn_gpu(_get_gpu_resources(), features, entries, 1, device=features.device.index)
    else:
        # faiss-cpu would make the GPU wait for the host at every step.
        return torch.cdist(features, entries).argmin(1)
    # FAISS returns -1 for a non-finite feature, which the loss check reports.
    return indices[:, 0].clamp(min=0).to(features.device)


@cache
def _get_gpu_resources() -> "faiss.StandardGpuResources":
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(GPU_SCRATCH_BYTES)
    return resources
