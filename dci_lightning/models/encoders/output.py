"""The output of every encoder."""

from typing import NamedTuple

from torch import Tensor


class EncoderOutput(NamedTuple):
    """An encoder's features for n inputs."""

    pooled_output: Tensor  # (n, pooled_dim)
    tokens: Tensor  # patch or word features (n, *, token_dim)
