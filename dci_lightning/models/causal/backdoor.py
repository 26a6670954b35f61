"""The backdoor adjustment of one modality (Eq. 7-8)."""

import torch
from torch import Tensor, nn


class BackdoorAdjustment(nn.Module):
    """Eq. 8's W_f [f ‖ E[c]] is computed as two products, so that the tokens share the second one.

    With `enabled` false only the first product remains, so the baseline has the same depth.
    """

    def __init__(self, hidden_dim: int, enabled: bool = True) -> None:
        super().__init__()
        self.mix_feature = nn.Linear(hidden_dim, hidden_dim, bias=False)
        if enabled:
            self.query, self.key, self.value, self.mix_confounder = (
                nn.Linear(hidden_dim, hidden_dim, bias=False) for _ in range(4)
            )

    def forward(self, pooled: Tensor, mixed_tokens: Tensor, dictionary: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the adjusted sequence (n, 1 + L, d), with the pooled output first, and the attention (n, K).

        Args:
            pooled: The pooled output f (n, d).
            mixed_tokens: The tokens (n, L, d), to which `mix_feature` has already been applied.
            dictionary: The joint dictionary (K, d).
        """
        sequence = torch.cat([self.mix_feature(pooled)[:, None], mixed_tokens], 1)
        if dictionary is None:
            return sequence, None
        confounder_term, attention = self.compute_confounder_term(pooled, dictionary)
        return sequence.add_(confounder_term[:, None]), attention

    def compute_confounder_term(self, pooled: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor]:
        """Return Eq. 8's product with E[c] (n, d), and the attention (n, K)."""
        attention = (self.query(pooled) @ self.key(dictionary).T / pooled.shape[-1] ** 0.5).softmax(-1)
        return self.mix_confounder(attention @ self.value(dictionary)), attention
