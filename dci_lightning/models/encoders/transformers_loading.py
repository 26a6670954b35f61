"""Load transformers models, and serialize their configurations without the keys that can load code."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers import MODEL_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from dci_lightning.utils.errors import require

# Keys that name remote code, Hub kernels, quantization backends or class patches. So can keys with a leading "_".
CODE_KEYS = {
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "experts_implementation",
    "fusion_config",
    "kernel_config",
    "quantization_config",
}
# These describe the saved files, not the architecture. Encoders are always built in float32.
FILE_METADATA_KEYS = {"dtype", "torch_dtype", "transformers_version"}
DUAL_ENCODER_TYPES = ("clip", "siglip")


def serialize_config(config: PreTrainedConfig) -> dict[str, Any]:
    return _filter_keys(json.loads(config.to_json_string(use_diff=False)))


def build_config(values: dict[str, Any], model_types: Collection[str]) -> PreTrainedConfig:
    """A checkpoint names its architecture, so only `model_types` are built: none of them runs external code."""
    model_type = values["model_type"]
    require(
        model_type in model_types,
        f"model_type {model_type!r} is not supported for this encoder. Supported: {', '.join(model_types)}.",
    )
    return AutoConfig.for_model(**_filter_keys(values))


def _filter_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _filter_keys(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.startswith("_") and key not in CODE_KEYS | FILE_METADATA_KEYS
    }


def _get_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    # AutoModel has no entry for SigLIP's text encoder.
    return transformers.SiglipTextModel if config.model_type == "siglip_text_model" else MODEL_MAPPING[type(config)]


@contextmanager
def _suppress_library_warnings() -> Iterator[None]:
    """The warnings concern what is not loaded: a classifier, or a dual encoder's other half."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@_suppress_library_warnings()
def load_model(
    name: str, modality: Literal["vision", "text"], model_types: Collection[str], pretrained: bool
) -> tuple[dict[str, Any], nn.Module | None]:
    """The serialized configuration of a Hub repository or directory, and its model if `pretrained`.

    Of a dual encoder, only the weights of `modality` are read.
    """
    values = serialize_config(AutoConfig.from_pretrained(name, trust_remote_code=False))
    require(
        not values["model_type"].startswith("siglip2"),
        f"{name} is a variable-resolution (NaFlex) model, which is not supported. "
        "Use a fixed-resolution SigLIP 2 model, such as google/siglip2-base-patch16-224.",
    )
    if values["model_type"] in DUAL_ENCODER_TYPES:
        values = values[f"{modality}_config"]
    config = build_config(values, model_types)
    if not pretrained:
        return values, None
    model, report = _get_model_class(config).from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True
    )
    # A missing pooler is either unused or, in BEiT, a LayerNorm whose default initialization is deterministic.
    missing_keys = sorted(key for key in report["missing_keys"] if not key.startswith("pooler"))
    require(not missing_keys, f"{name} lacks weights for {', '.join(missing_keys[:3])}.")
    return values, model


def prepare_model(model: nn.Module | None, config: PreTrainedConfig, use_pooler: bool = False) -> nn.Module:
    """`model`, or a new one from `config`, without unused trainable parameters: DDP would wait for their gradients."""
    model = model or _get_model_class(config)(config)
    if not use_pooler and any(name.startswith("pooler.") for name, _ in model.named_parameters()):
        model.register_module("pooler", None)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("mask_token"))
    return model
