"""The joining of a question's images into one sequence, in which each is marked by its index."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.fusion.attention import BilinearPooling


class ImageOrder(nn.Module):
    """Only a model that is trained on several images has this module.

    Attributes:
        embeddings: Added to the patches of the image at each index (N, d).
        gains: Multiply its pooled output (N, d). With only added embeddings, their sum would not depend on the order.
        comparison: Multiplies the first image with that sum, for an answer that no image predicts by itself.
    """

    def __init__(self, image_count: int, hidden_dim: int) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(0.2 * torch.randn(image_count, hidden_dim))
        self.gains = nn.Parameter(0.5 + torch.randn(image_count, hidden_dim))
        self.comparison = BilinearPooling(hidden_dim)

    def pool(self, pooled: Tensor, groups: Tensor) -> Tensor:
        """Map the images' pooled outputs (I, d) to the groups' (G, d)."""
        images, is_present = _gather_images(pooled, groups), (groups >= 0)[..., None]
        total = (images * _select_rows(self.gains, groups) * is_present).sum(1) / is_present.sum(1).sqrt()
        return total + self.comparison(images[:, 0], total)

    def forward(self, tokens: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Map the images' tokens (I, 1 + P, d) to the groups' (G, 1 + N × P, d), and a mask, false on padding."""
        patches = _gather_images(tokens[:, 1:], groups) + _select_rows(self.embeddings, groups)[:, None]
        mask = (groups >= 0)[..., None].expand(patches.shape[:3]).flatten(1)
        sequence = torch.cat([self.pool(tokens[:, 0], groups)[:, None], patches.flatten(1, 2)], 1)
        return sequence, F.pad(mask, (1, 0), value=True)


def _gather_images(values: Tensor, groups: Tensor) -> Tensor:
    return values.index_select(0, groups.flatten().clamp(min=0)).unflatten(0, groups.shape)


def _select_rows(table: Tensor, groups: Tensor) -> Tensor:
    """Indices beyond those of training share the last row. The model then abstains."""
    return table.index_select(0, torch.arange(groups.shape[1], device=table.device).clamp(max=len(table) - 1))
