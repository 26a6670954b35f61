"""The confounder dictionaries D_v and D_t. Their entries are in the encoders' own feature spaces."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.settings import Source
from dci_lightning.utils.errors import require


class Dictionary(nn.Module):
    """Entries (K, dim) that no gradient reaches. They are saved with the weights."""

    entries: Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("entries", torch.zeros(size, dim))
        # On the host, so that checking it never waits for a GPU.
        self.is_initialized = size == 0

    def __len__(self) -> int:
        return len(self.entries)

    def initialize(self, entries: Tensor) -> None:
        self.entries.copy_(entries)
        self.is_initialized = True

    def fill(self, source: Source, compute_entries: Callable[[], Tensor], generator: torch.Generator) -> None:
        """Initialize the entries from `source`, unless they were loaded from a checkpoint."""
        if not self.is_initialized:
            shape = self.entries.shape
            self.initialize(compute_entries() if source == "data" else torch.randn(shape, generator=generator))

    def forward(self) -> Tensor:
        require(
            self.is_initialized,
            "A dictionary is not initialized. Run Trainer.fit first.",
        )
        return self.entries

    @torch.no_grad()
    def update(self, features: Tensor, nearest_indices: Tensor, momentum: float, mask: Tensor | None = None) -> Tensor:
        """Eq. 9 for features (n, dim) and the index (n,) of each one's nearest entry.

        An entry with n features moves as far as n single steps would take it, toward their mean.
        That removes the equation's dependence on the order of the batch. Features whose `mask` (n,) is 0 are ignored.
        Returns each entry's n.
        """
        assignments = F.one_hot(nearest_indices, len(self)).T.to(features) * (1 if mask is None else mask)
        counts = assignments.sum(1, keepdim=True)
        self.entries.lerp_((assignments @ features).float() / counts.clamp(min=1), 1 - momentum**counts)
        return counts[:, 0]

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.is_initialized)

    def set_extra_state(self, state: Tensor) -> None:
        self.is_initialized = bool(state)
