"""A vision encoder from timm."""

from typing import Self

import timm
from torch import Tensor, nn

from dci_lightning.models.encoders.base import BuiltinVisionEncoder, EncoderConfig
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import require


def validate_architecture(name: str) -> None:
    """A name with a prefix or a path would make timm read a configuration from outside the checkpoint."""
    require(":" not in name and "/" not in name and timm.is_model(name), f"timm has no model {name!r}.")


class TimmVision(BuiltinVisionEncoder):
    def __init__(self, config: EncoderConfig, model: nn.Module | None = None) -> None:
        super().__init__(config)
        self.model = model or _create_model(config["name"], config["image_size"], pretrained=False)

    @classmethod
    def load(cls, name: str, settings: EncoderSettings) -> Self:
        model = _create_model(name, settings.image_size, settings.pretrained)
        preprocessing = timm.data.resolve_model_data_config(model)
        normalization = {key: list(preprocessing[key]) for key in ("mean", "std")}
        architecture = {"name": name, "image_size": settings.image_size, "grid": settings.grid}
        return cls({"kind": "timm", **architecture, **normalization}, model)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        model: timm.models.VisionTransformer = self.model
        hidden_states, feature_maps = model.forward_intermediates(images, indices=1, norm=True)
        return model.forward_head(hidden_states), feature_maps[-1]


def _create_model(name: str, image_size: int, pretrained: bool) -> nn.Module:
    validate_architecture(name)
    size_options = {"img_size": image_size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **size_options)
