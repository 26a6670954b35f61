"""Standardization of an encoder's features, and erasure of the confounders' directions."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dci_lightning.models.base.types import MAX_ERASED_DIRECTIONS
from dci_lightning.models.causal.instrument import standardize


class FeatureNormalizer(nn.Module):
    """Standardize each channel, then each vector.

    Medical images, and questions about them, occupy a small region of a general-purpose encoder's feature space.
    The statistics are fitted only for an encoder with a frozen part: a fully trainable one would drift from them.
    """

    mean: Tensor
    std: Tensor
    erased_directions: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("std", torch.ones(dim))
        # Orthonormal rows, or zeros: the standardized directions in which the confounders' strata differ.
        self.register_buffer("erased_directions", torch.zeros(MAX_ERASED_DIRECTIONS, dim))
        self.has_erasure = False
        self.register_load_state_dict_post_hook(FeatureNormalizer._detect_erasure)

    def _detect_erasure(self, *_: object) -> None:
        self.has_erasure = bool(self.erased_directions.any())

    def erase_directions(self, directions: Tensor) -> None:
        self.erased_directions.zero_()[: len(directions)] = directions
        self._detect_erasure()

    def compute_erased_part(self, centered: Tensor) -> Tensor:
        """Return the component of `centered` features along the erased directions, in the features' own units."""
        return centered @ (self.erased_directions / self.std).T @ (self.erased_directions * self.std)

    def fit_statistics(self, chunks: Iterable[Tensor]) -> None:
        """Chunks (n, dim) of training features."""
        count = 0
        total = sum_of_squares = torch.zeros((), dtype=torch.float64)
        for chunk in chunks:
            count += len(chunk)
            total = total + chunk.double().sum(0)
            sum_of_squares = sum_of_squares + chunk.double().square().sum(0)
        self.mean.copy_(mean := total / count)
        std = (sum_of_squares / count - mean**2).clamp(min=0).sqrt()
        # The lower limit keeps a near-constant channel's noise from being amplified.
        self.std.copy_(std.clamp(min=0.1 * float(std.mean()) + 1e-3))

    def forward(self, x: Tensor, dropout: float = 0.0, mask: Tensor | None = None, erase: bool = True) -> Tensor:
        """Normalize x (n, *, dim), or only `x[mask]`. Dropout zeroes the same channels in all tokens of a sample."""
        scale = self.std.reciprocal()
        if dropout:
            scale = scale * (torch.rand(len(x), *[1] * (x.ndim - 2), x.shape[-1], device=x.device) >= dropout)
        if mask is not None:
            indices = mask.flatten().nonzero()[:, 0]
            x = x.flatten(0, 1).index_select(0, indices)
            scale = scale[:, 0].index_select(0, indices // mask.shape[1]) if dropout else scale
        x = x - self.mean
        if erase and self.has_erasure:
            x = x - self.compute_erased_part(x)
        return standardize(x.mul_(scale))
