"""Format-1 encoder configs must rebuild the parameters and the outputs that they had."""

from dataclasses import asdict

import pytest
import torch
import transformers
from generated_encoders import QUESTIONS, TRANSFORMER, perturb_weights
from torch.testing import assert_close

from dci_lightning.checkpoints.encoder_migrations import (
    migrate_encoder_config_from_format_1,
    migrate_encoder_settings_from_format_1,
)
from dci_lightning.models.encoders import load_text, rebuild_encoders
from dci_lightning.settings import EncoderSettings

VIT = {**TRANSFORMER, "image_size": 64, "patch_size": 16}
CONVNET = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
TINY_VISION = {"kind": "tiny", "image_size": 64, "mean": [0.5] * 3, "std": [0.25] * 3, "grid": None}


def build_format_1_model(model_config):
    model = perturb_weights(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**model_config)))
    return model, {f"model.{key}": value for key, value in model.state_dict().items() if not key.startswith("pooler")}


def pool_as_in_format_1(output):
    states = output.last_hidden_state
    if states.ndim == 4:
        return output.pooler_output.flatten(1), states
    side = int(states.shape[1] ** 0.5)
    pooled_output = states[:, 0] if states.shape[1] > side**2 else states.mean(1)
    return pooled_output, states[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))


def rebuild_format_1(*configs):
    return [encoder.eval() for encoder in rebuild_encoders(*map(migrate_encoder_config_from_format_1, configs))]


@pytest.mark.parametrize(
    "model_config",
    [
        {"model_type": "beit", **VIT, "use_mean_pooling": True},
        {"model_type": "beit", **VIT, "use_mean_pooling": False},
        *({"model_type": model_type, **VIT} for model_type in ("deit", "dinov2", "vit")),
        *({"model_type": model_type, **CONVNET} for model_type in ("convnext", "convnextv2", "resnet")),
        *(
            {"model_type": "dinov2_with_registers", **VIT, "num_register_tokens": 4, "patch_size": patch_size}
            for patch_size in (16, 32, 64)
        ),
        {"model_type": "swin", "image_size": 64, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]},
    ],
    ids=lambda model_config: model_config["model_type"],
)
def test_vision_config_keeps_its_pooling(model_config):
    model, state_dict = build_format_1_model(model_config)
    text_config = load_text(EncoderSettings(text="tiny"), QUESTIONS).config
    vision, _ = rebuild_format_1({**TINY_VISION, "kind": "transformers", "config": model_config}, text_config)
    vision.load_state_dict(state_dict)
    images = torch.randn(2, 3, 64, 64)
    assert_close(vision.encode(images), pool_as_in_format_1(model(images)))


def test_deberta_config_stays_without_convolution():
    # Format 1 dropped conv_kernel_size and kept conv_act.
    model_config = {"model_type": "deberta-v2", **TRANSFORMER, "vocab_size": 128, "conv_act": "gelu"}
    model, state_dict = build_format_1_model(model_config)
    text_config = load_text(EncoderSettings(text="tiny"), QUESTIONS).config | {"config": model_config}
    _, text = rebuild_format_1(TINY_VISION, text_config)
    text.load_state_dict(state_dict)
    ids, mask = text.prepare_inputs(QUESTIONS)
    assert_close(text(ids, mask).tokens, model(ids, attention_mask=mask).last_hidden_state)


def test_only_the_renamed_tokenizer_is_migrated():
    defaults = asdict(EncoderSettings())
    released = defaults | {"pmc_clip_tokenizer": "microsoft/BiomedNLP-PubMedBERT-base-uncased-abstract-fulltext"}
    local = defaults | {"pmc_clip_tokenizer": "tokenizer"}
    assert migrate_encoder_settings_from_format_1(released) == defaults
    assert migrate_encoder_settings_from_format_1(local) == local
