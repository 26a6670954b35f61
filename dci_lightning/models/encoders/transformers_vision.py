"""Vision encoders from the transformers library."""

from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoImageProcessor

from dci_lightning.models.encoders.base import BuiltinVisionEncoder, EncoderConfig, convert_to_feature_map
from dci_lightning.models.encoders.transformers_loading import build_config, load_model, prepare_model
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import require

# model_type: (pooling, the number of class and distillation tokens)
VISION_TYPES = {
    "beit": ("cls", 1),
    "clip_vision_model": ("pooler", 1),
    "convnext": ("pooler", 0),
    "convnextv2": ("pooler", 0),
    "deit": ("cls", 2),
    "dinov2": ("cls", 1),
    "dinov2_with_registers": ("cls", 1),
    "dinov3_convnext": ("cls", 1),
    "dinov3_vit": ("cls", 1),
    "resnet": ("pooler", 0),
    "siglip_vision_model": ("pooler", 0),
    "swin": ("mean", 0),
    "vit": ("cls", 1),
}
# These resize their position embeddings to another image_size only on request.
INTERPOLATED_TYPES = ("beit", "clip_vision_model", "deit", "siglip_vision_model", "vit")
# These have stages of different resolutions in place of one list of layers.
HIERARCHICAL_TYPES = ("convnext", "convnextv2", "dinov3_convnext", "resnet", "swin")


class TransformersVision(BuiltinVisionEncoder):
    """The config has two keys beyond the base class's and the library's own `config`.

    `pooling` is "cls" (the first token), "mean" (of all tokens) or "pooler" (the model's `pooler_output`).
    `prefix_token_count` is the number of class and register tokens before the patches.
    """

    def __init__(self, config: EncoderConfig, model: nn.Module | None = None) -> None:
        super().__init__(config)
        model_config = build_config(config["config"], VISION_TYPES)
        self.model = prepare_model(model, model_config, use_pooler=config["pooling"] == "pooler")
        needs_interpolation = model_config.model_type in INTERPOLATED_TYPES
        self.forward_options = {"interpolate_pos_encoding": True} if needs_interpolation else {}

    @classmethod
    def load(cls, name: str, settings: EncoderSettings) -> Self:
        model_config, model = load_model(name, "vision", VISION_TYPES, settings.pretrained)
        model_type = model_config["model_type"]
        pooling, prefix_token_count = VISION_TYPES[model_type]
        if model_type == "beit" and model_config["use_mean_pooling"]:
            pooling = "pooler"
        elif model_type == "siglip_vision_model" and not model_config.get("vision_use_head", True):
            pooling = "mean"
        elif model_type in ("dinov2_with_registers", "dinov3_vit"):
            prefix_token_count += model_config["num_register_tokens"]
        elif model_type == "swin":
            _validate_swin_image_size(model_config, settings.image_size)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        config = {
            "kind": "transformers",
            "config": model_config,
            "image_size": settings.image_size,
            "mean": list(processor.image_mean) if processor.do_normalize else [0.0] * 3,
            "std": list(processor.image_std) if processor.do_normalize else [1.0] * 3,
            "grid": settings.grid,
            "pooling": pooling,
            "prefix_token_count": prefix_token_count,
        }
        return cls(config, model)

    def _get_splittable_model(self) -> nn.Module | None:
        return None if self.config["config"]["model_type"] in HIERARCHICAL_TYPES else self.model

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixel_values=images, **self.forward_options)
        hidden_states = output.last_hidden_state
        if self.config["pooling"] == "pooler":
            pooled_output = output.pooler_output.flatten(1)
        else:
            pooled_output = hidden_states[:, 0] if self.config["pooling"] == "cls" else hidden_states.mean(1)
        if hidden_states.ndim == 4:
            return pooled_output, hidden_states
        return pooled_output, convert_to_feature_map(hidden_states[:, self.config["prefix_token_count"] :])


def _validate_swin_image_size(model_config: dict[str, Any], image_size: int) -> None:
    trained_size, window_size = model_config["image_size"], model_config["window_size"]
    require(
        image_size == trained_size or not model_config["use_absolute_embeddings"],
        f"This Swin model has absolute position embeddings for image_size {trained_size}, not {image_size}. "
        f"Set --model.encoders.image_size to {trained_size}.",
    )
    # Each stage halves the grid, rounding up, and the last grid must cover one window.
    stride = model_config["patch_size"] * 2 ** (len(model_config["depths"]) - 1)
    min_size = (window_size - 1) * stride + 1
    require(
        image_size >= min_size,
        f"image_size ({image_size}) is too small for this Swin model's window_size ({window_size}). "
        f"Set --model.encoders.image_size to at least {min_size}; the model was trained at {trained_size}.",
    )
