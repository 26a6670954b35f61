"""Project an encoder's features to the network's hidden dimension."""

from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.causal.normalizer import FeatureNormalizer
from dci_lightning.models.fusion.batch import EncoderOutput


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
