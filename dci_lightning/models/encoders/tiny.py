"""A small vision encoder that trains from scratch in seconds, for the phantom."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from dci_lightning.models.encoders.base import BuiltinVisionEncoder, EncoderConfig
from dci_lightning.settings import EncoderSettings


class TinyVision(BuiltinVisionEncoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.layers = nn.Sequential()
        for in_channels, out_channels in pairwise((4, 16, 32, 64)):
            convolution = nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1)
            self.layers.extend([convolution, nn.GroupNorm(4, out_channels), nn.ReLU()])

    @classmethod
    def load(cls, settings: EncoderSettings) -> Self:
        return cls({"kind": "tiny", "image_size": 64, "mean": [0.5] * 3, "std": [0.25] * 3, "grid": settings.grid})

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # An x-coordinate channel. Without it, left and right take many epochs to learn.
        x_coordinates = torch.linspace(-2, 2, images.shape[3], device=images.device).expand_as(images[:, :1])
        feature_map = self.layers(torch.cat([images, x_coordinates], 1))
        return feature_map.mean((2, 3)), feature_map
