"""Project an encoder's features to the network's hidden dimension."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.base.types import MAX_ERASED_DIRECTIONS
from dci_lightning.models.causal.instrument import standardize
from dci_lightning.models.fusion.batch import EncoderOutput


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
            x = x - x @ (self.erased_directions / self.std).T @ (self.erased_directions * self.std)
        return standardize(x.mul_(scale))


class Projection(nn.Module):
    """An encoder's pooled output and tokens in the hidden dimension."""

    def __init__(self, pooled_dim: int, token_dim: int, hidden_dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.pooled_normalizer, self.token_normalizer = FeatureNormalizer(pooled_dim), FeatureNormalizer(token_dim)
        self.pooled_linear, self.token_linear = nn.Linear(pooled_dim, hidden_dim), nn.Linear(token_dim, hidden_dim)

    def project_pooled(self, x: Tensor, dropout: float = 0.0) -> Tensor:
        return self.pooled_linear(self.pooled_normalizer(x, dropout))

    def project_tokens(self, x: Tensor) -> Tensor:
        return self.token_linear(self.token_normalizer(x))

    def forward(self, features: EncoderOutput, mixing: nn.Linear, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the pooled output (n, d), and the tokens (n, L, d) after `mixing`, which has no bias.

        The two linear maps are multiplied first, which is cheaper than applying both to each token.
        """
        dropout = self.dropout * self.training
        pooled_output = self.project_pooled(features.pooled_output, dropout)
        # Skipping the padding reads `mask` on the host, which would stall a GPU.
        mask = mask if features.tokens.is_cpu else None
        tokens = self.token_normalizer(features.tokens, dropout, mask)
        tokens = F.linear(tokens, mixing.weight @ self.token_linear.weight, mixing(self.token_linear.bias))
        if mask is not None:
            padded = tokens.new_zeros(mask.numel(), tokens.shape[1])
            tokens = padded.index_copy_(0, mask.flatten().nonzero()[:, 0], tokens).unflatten(0, mask.shape)
        return pooled_output, tokens
