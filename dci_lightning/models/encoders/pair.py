"""Two vision encoders whose features are concatenated."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.models.encoders.base import (
    BuiltinVisionEncoder,
    VisionEncoder,
    convert_to_feature_map,
    pool_feature_map,
)
from dci_lightning.models.encoders.output import EncoderOutput

PAIR_KIND = "pair"


def concatenate_outputs(outputs: Sequence[EncoderOutput]) -> EncoderOutput:
    """Concatenate the channels, after average-pooling the patches to the coarsest grid."""
    if len(outputs) == 1:
        return outputs[0]
    side = math.isqrt(min(output.tokens.shape[1] for output in outputs))

    def pool_tokens(tokens: Tensor) -> Tensor:
        if tokens.shape[1] == side**2:
            return tokens
        return pool_feature_map(convert_to_feature_map(tokens), side).flatten(2).transpose(1, 2)

    return EncoderOutput(
        torch.cat([output.pooled_output for output in outputs], 1),
        torch.cat([pool_tokens(output.tokens) for output in outputs], 2),
    )


class VisionPair(BuiltinVisionEncoder):
    """Each component keeps its own input size, normalization and cache entries."""

    def __init__(self, first: VisionEncoder, second: VisionEncoder) -> None:
        preprocessing = {"image_size": max(first.image_size, second.image_size), "mean": [0.0] * 3, "std": [1.0] * 3}
        super().__init__({"kind": PAIR_KIND, "components": [first.config, second.config], "grid": None} | preprocessing)
        self.first, self.second = first, second

    @property
    def components(self) -> list[VisionEncoder]:
        return [self.first, self.second]

    @property
    def is_cached(self) -> bool:
        return self.first.is_cached

    def freeze(self) -> None:
        super().freeze()
        for component in self.components:
            component.freeze()

    def freeze_lower_layers(self, trainable_layer_count: int, setting: str) -> None:
        for component in self.components:
            component.freeze_lower_layers(trainable_layer_count, setting)

    def infer_output_dimensions(self) -> None:
        for component in self.components:
            component.infer_output_dimensions()
        self.pooled_dim = self.first.pooled_dim + self.second.pooled_dim
        self.token_dim = self.first.token_dim + self.second.token_dim
        self.grid = min(self.first.grid, self.second.grid)

    def forward(self, pixels: Tensor | list[Tensor]) -> EncoderOutput:
        """Encode one input for each component, or pixels of `image_size`, which are then resized for the smaller."""
        if isinstance(pixels, Tensor):
            return super().forward(pixels)
        return concatenate_outputs([encoder(inputs) for encoder, inputs in zip(self.components, pixels, strict=True)])

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        resized = (
            F.interpolate(images, component.image_size, mode="bicubic", antialias=True) for component in self.components
        )
        pooled_output, tokens = self([255 * batch.clamp(0, 1).permute(0, 2, 3, 1) for batch in resized])
        return pooled_output, convert_to_feature_map(tokens)
