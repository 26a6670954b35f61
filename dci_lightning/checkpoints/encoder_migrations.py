"""Upgrade the encoder configs and settings of format-1 checkpoints, so that they compute what they did then."""

import math
from typing import Any

# The Hub repository was renamed; its files are the same.
RENAMED_TOKENIZERS = {
    "microsoft/BiomedNLP-PubMedBERT-base-uncased-abstract-fulltext": (
        "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext"
    )
}


def migrate_encoder_config_from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Return a format-1 vision or text encoder config in the current format.

    Format 1 inferred a transformers vision encoder's pooling from its output shape, and so ignored BEiT's mean
    pooling. A DeBERTa-v2 config needs no change: it was stored without `conv_kernel_size`, so it has no convolution.
    """
    if config["kind"] != "transformers" or "image_size" not in config:
        return config
    model_config = config["config"]
    model_type = model_config["model_type"]
    if model_type in ("convnext", "convnextv2", "resnet", "swin"):
        return {**config, "pooling": "mean" if model_type == "swin" else "pooler", "prefix_token_count": 0}
    patch_size = model_config["patch_size"]
    side = config["image_size"] // (patch_size if isinstance(patch_size, int) else patch_size[0])
    token_count = side**2 + (2 if model_type == "deit" else 1)
    if model_type == "dinov2_with_registers":
        token_count += model_config["num_register_tokens"]
    # The largest trailing square was taken for the patches, which on a small grid includes register tokens.
    prefix_token_count = token_count - math.isqrt(token_count) ** 2
    return {**config, "pooling": "cls" if prefix_token_count else "mean", "prefix_token_count": prefix_token_count}


def migrate_encoder_settings_from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Return stored EncoderSettings fields that compare equal to today's, if they were the defaults then."""
    new_name = RENAMED_TOKENIZERS.get(settings.get("pmc_clip_tokenizer", ""))
    return {**settings, "pmc_clip_tokenizer": new_name} if new_name else settings
