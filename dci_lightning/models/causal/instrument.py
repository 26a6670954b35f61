"""The heads of Eq. 10 and the causal regressor."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


def build_mlp(*dims: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_dim, output_dim in pairwise(dims):
        layers += [nn.Linear(input_dim, output_dim), nn.GELU()]
    return nn.Sequential(*layers[:-1])


def standardize(x: Tensor) -> Tensor:
    """Layer normalization without parameters, so that a bound can't be met by shrinking the vector."""
    return F.layer_norm(x.float(), x.shape[-1:])


class Instrument(nn.Module):
    """With `enabled` false there is no C and no bound, and the same layers are a plain head on X."""

    def __init__(self, hidden_dim: int, enabled: bool, source_dim: int) -> None:
        """`source_dim` is the dimension of C's input."""
        super().__init__()
        self.instrument_head = build_mlp(hidden_dim, hidden_dim, hidden_dim)
        self.confounder_head = build_mlp(source_dim, hidden_dim, hidden_dim) if enabled else None
        self.regressor = build_mlp(hidden_dim, hidden_dim, hidden_dim, hidden_dim)

    def forward(self, fused: Tensor, source: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """I, C and X′ = R(I), each (B, d). X′ depends on X only through I."""
        instrument = standardize(fused + self.instrument_head(fused))
        confounder = None if self.confounder_head is None else standardize(self.confounder_head(source))
        return instrument, confounder, standardize(instrument + self.regressor(instrument))
