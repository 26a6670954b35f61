"""Detection of images and questions that are unlike the training data."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CENTROID_COUNT = 256
VALIDATION_QUANTILE = 0.98


class NoveltyDetector(nn.Module):
    """The cosine distance from an encoder's pooled output to the nearest centroid of the training data's.

    Attributes:
        centroids: Unit vectors, padded with zeros.
        threshold: The distance above which an input is novel. NaN until it is fitted on validation data.
    """

    centroids: Tensor
    threshold: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centroids", torch.zeros(CENTROID_COUNT, dim))
        self.register_buffer("threshold", torch.tensor(torch.nan))

    def compute_distances(self, pooled_output: Tensor) -> Tensor:
        return 1 - (F.normalize(pooled_output.detach().float()) @ self.centroids.T).amax(1)

    def forward(self, pooled_output: Tensor) -> Tensor:
        """The distances (n,) in units of the threshold: above 1 is novel, and NaN is unknown."""
        return self.compute_distances(pooled_output) / self.threshold
