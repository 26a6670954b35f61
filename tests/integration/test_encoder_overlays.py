"""The overlays of medical encoders, on random weights. DCI_TEST_FULL_SIZE=1 gives them their real width and depth."""

import os

import pytest
import torch
import transformers
from generated_encoders import TRANSFORMER, write_vision_model
from helpers import CPU, get_only_run, run_cli

import dci_lightning
from dci_lightning.models.encoders.transformers_vision import TransformersVision
from dci_lightning.settings import EncoderSettings

VIT_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
SO400M = {"hidden_size": 1152, "num_hidden_layers": 27, "num_attention_heads": 16, "intermediate_size": 4304}


@pytest.mark.parametrize(
    ("overlay", "name", "image_size", "full_size"),
    [("medsiglip", "google/medsiglip-448", 448, SO400M), ("rad_dino", "microsoft/rad-dino", 518, VIT_BASE)],
)
def test_overlay_trains_at_its_encoders_input_size(tmp_path, overlay, name, image_size, full_size):
    size = full_size if os.environ.get("DCI_TEST_FULL_SIZE") else TRANSFORMER
    vision_config = {**size, "image_size": image_size, "patch_size": 14}
    # A directory of the repository's name, in the working directory, takes precedence over the Hub.
    if overlay == "medsiglip":
        write_vision_model(tmp_path / name, "siglip", vision_config=vision_config, text_config=TRANSFORMER)
    else:
        write_vision_model(tmp_path / name, "dinov2", **vision_config)
    configs = ["--config=experiments/phantom.yaml", f"--config=experiments/overlays/{overlay}.yaml"]
    options = ["--model.encoders.text=tiny", "--model.network.prototypes=8", "--data.images=8"]
    run_cli("fit", *configs, *CPU, *options, "--trainer.max_epochs=1")
    vision = dci_lightning.load(get_only_run() / "best.ckpt").model.vision
    assert (vision.image_size, vision.grid, vision.token_dim, vision.frozen) == (
        image_size,
        8,
        size["hidden_size"],
        True,
    )


@pytest.mark.parametrize(
    ("model_type", "full_size", "image_size", "grid"),
    [("siglip_vision_model", SO400M, 448, 32), ("dinov2", VIT_BASE, 518, 37)],
)
def test_full_size_architecture_runs_on_the_meta_device(tmp_path, model_type, full_size, image_size, grid):
    write_vision_model(tmp_path, model_type, **TRANSFORMER)
    config = transformers.AutoConfig.for_model(model_type, **full_size, image_size=image_size, patch_size=14)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        vision = TransformersVision.load(str(tmp_path), EncoderSettings(pretrained=False, image_size=image_size))
        pooled_output, tokens = vision(torch.empty(2, image_size, image_size, 3, dtype=torch.uint8))
    assert (pooled_output.shape, tokens.shape) == ((2, dim := full_size["hidden_size"]), (2, grid**2, dim))
