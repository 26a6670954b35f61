"""The encoders of any open_clip model."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import open_clip
import torch
from open_clip.hf_model import HFTextEncoder
from open_clip.modified_resnet import ModifiedResNet
from open_clip.tokenizer import SimpleTokenizer, get_clean_fn
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_module_registration_hook

from dci_lightning.models.encoders.base import (
    BuiltinTextEncoder,
    BuiltinVisionEncoder,
    EncoderConfig,
)
from dci_lightning.models.encoders.output import EncoderOutput
from dci_lightning.models.encoders.resnet import encode_resnet
from dci_lightning.models.encoders.timm_vision import validate_architecture
from dci_lightning.models.encoders.tokenization import deserialize_tokenizer, load_tokenizer, serialize_tokenizer
from dci_lightning.models.encoders.transformers_loading import build_config, serialize_config
from dci_lightning.models.encoders.transformers_text import TEXT_TYPES
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import require

TRANSFORMER_TYPES = (*TEXT_TYPES, "mt5")
PLACEHOLDER_CONFIGS = {
    "vision_cfg": {"layers": 1, "width": 1, "head_width": 1, "patch_size": 1, "image_size": 1},
    "text_cfg": {"layers": 1, "width": 1, "heads": 1, "vocab_size": 1, "context_length": 1},
}


def _create_model(name: str, pretrained: bool) -> tuple[open_clip.CustomTextCLIP, dict[str, Any], EncoderConfig]:
    """The model, its open_clip configuration, and the config keys that its two encoders share.

    `name` is MODEL/TAG, hf-hub:REPOSITORY or local-dir:DIRECTORY.
    """
    has_scheme = name.startswith(("hf-hub:", "local-dir:"))
    architecture, _, tag = (name, "", "") if has_scheme else name.partition("/")
    model_config = open_clip.get_model_config(architecture)
    require(model_config, f"open_clip has no model {architecture!r}. See open_clip.list_pretrained().")
    require(has_scheme or tag or not pretrained, f"Name the weights too, as open_clip:{architecture}/TAG.")
    # Some tags were trained with another activation than their architecture's default.
    force_quick_gelu = bool(tag and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"))
    model = open_clip.create_model(
        architecture,
        pretrained=tag if tag and pretrained else None,
        load_weights=pretrained,
        require_pretrained=pretrained,
        pretrained_text=False,
        force_custom_text=True,
        force_quick_gelu=force_quick_gelu,
    )
    quick_gelu = force_quick_gelu or model_config.get("quick_gelu", False)
    return model, model_config, {"kind": "open_clip", "embed_dim": model_config["embed_dim"], "quick_gelu": quick_gelu}


def _build_submodule(name: Literal["visual", "text"], config: EncoderConfig, **cfg: dict[str, Any]) -> Any:
    """Build one encoder from `vision_cfg` or `text_cfg`.

    open_clip's public constructor builds both, so the other is a minimal placeholder. Its random draws are undone,
    so that it does not affect seeded initialization.
    """
    rng_state = torch.get_rng_state()

    def restore_rng_state(parent: nn.Module, submodule_name: str, _: nn.Module) -> None:
        nonlocal rng_state
        if isinstance(parent, open_clip.CustomTextCLIP):
            rng_state = torch.get_rng_state() if submodule_name == name else rng_state
            torch.set_rng_state(rng_state)

    with register_module_module_registration_hook(restore_rng_state):
        clip = open_clip.CustomTextCLIP(
            config["embed_dim"], quick_gelu=config["quick_gelu"], **PLACEHOLDER_CONFIGS | cfg
        )
    return clip.get_submodule(name)


class OpenClipVision(BuiltinVisionEncoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        vision_cfg = {**config["config"], "timm_model_pretrained": False, "patch_dropout": 0.0}
        if vision_cfg.get("timm_model_name"):
            validate_architecture(vision_cfg["timm_model_name"])
        self.visual = _build_submodule("visual", config, vision_cfg=vision_cfg)

    @classmethod
    def load(cls, name: str, settings: EncoderSettings) -> Self:
        model, model_config, shared_config = _create_model(name, settings.pretrained)
        preprocessing = open_clip.get_model_preprocess_cfg(model)
        size = preprocessing["size"]
        architecture = {"config": model_config["vision_cfg"], "image_size": size if isinstance(size, int) else size[0]}
        normalization = {key: list(preprocessing[key]) for key in ("mean", "std")}
        encoder = cls({**shared_config, **architecture, **normalization, "grid": settings.grid})
        encoder.visual.load_state_dict(model.visual.state_dict())
        return encoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.visual, ModifiedResNet):
            return encode_resnet(self.visual, images)
        output = self.visual.forward_intermediates(images, indices=1, normalize_intermediates=True)
        return output["image_features"], output["image_intermediates"][-1]


class OpenClipText(BuiltinTextEncoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        text_cfg: dict[str, Any] = {**config["config"], "hf_model_name": None, "output_tokens": True}
        if config["transformer"]:
            options = open_clip.CLIPTextCfg(**text_cfg)
            model_config = build_config(config["transformer"], TRANSFORMER_TYPES)
            self.text = HFTextEncoder(
                "", config["embed_dim"], model_config, options.hf_pooler_type, options.hf_proj_type
            )
        else:
            self.text = _build_submodule("text", config, text_cfg=text_cfg)
        self.tokenizer = deserialize_tokenizer(config["tokenizer"]) if config["tokenizer"] else SimpleTokenizer()
        self.clean_text = get_clean_fn((text_cfg.get("tokenizer_kwargs") or {}).get("clean", "whitespace"))

    @classmethod
    def load(cls, name: str, settings: EncoderSettings) -> Self:
        model, model_config, shared_config = _create_model(name, settings.pretrained)
        text_cfg = model_config["text_cfg"]
        tokenizer = text_cfg.get("hf_tokenizer_name") and load_tokenizer(text_cfg["hf_tokenizer_name"])
        encoder = cls(
            {
                **shared_config,
                "config": text_cfg,
                "transformer": text_cfg.get("hf_model_name") and serialize_config(model.text.config),
                "tokenizer": tokenizer and serialize_tokenizer(tokenizer),
                "padding_id": tokenizer.pad_token_id if tokenizer else 0,
                "max_tokens": text_cfg.get("context_length", 77),
            }
        )
        encoder.text.load_state_dict(model.text.state_dict())
        return encoder

    def get_token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self.tokenizer
        if isinstance(tokenizer, SimpleTokenizer):
            return [[tokenizer.sot_token_id, *tokenizer.encode(text), tokenizer.eot_token_id] for text in texts]
        return [encoding.ids for encoding in tokenizer.encode_batch([self.clean_text(text) for text in texts])]

    def forward(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        if isinstance(self.text, HFTextEncoder):
            output = self.text.transformer(input_ids=ids, attention_mask=mask)
            return EncoderOutput(self.text.proj(self.text.pooler(output, mask.long())), output.last_hidden_state)
        length = ids.shape[1]
        # Only a causal encoder that pools at the end-of-text token gives the same result without its padding.
        if self.text.attn_mask is None or self.text.cls_emb is not None or self.text.pool_type != "argmax":
            padding = (0, self.config["max_tokens"] - length)
            ids = torch.where(F.pad(mask, padding), F.pad(ids, padding), self.config["padding_id"])
        pooled_output, tokens = self.text(ids)
        return EncoderOutput(pooled_output, tokens[:, :length])
