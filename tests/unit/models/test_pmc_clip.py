import shutil

import numpy as np
import pytest
import torch
import transformers
from generated_encoders import (
    BERT,
    COMPONENT_FILES,
    QUESTIONS,
    RESNET,
    PmcClipWeights,
    save_as_on_gpu,
    write_wordpiece_files,
)
from torch.testing import assert_close

from dci_lightning.models.encoders import load_text, load_vision, pmc_clip, rebuild_encoders
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import UserError


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr(pmc_clip, "RESNET", RESNET)
    monkeypatch.setattr(pmc_clip, "BERT", BERT)
    write_wordpiece_files(tmp_path / "tokenizer")
    return PmcClipWeights()


def load_encoders(path):
    settings = EncoderSettings(pmc_clip_weights=str(path), pmc_clip_tokenizer="tokenizer")
    return load_vision(settings).eval(), load_text(settings, []).eval()


def assert_matches_training_code(weights, vision, text):
    images = torch.randn(2, 3, 64, 64)
    assert_close(vision.encode(images)[0], weights.visual(images), atol=1e-4, rtol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
    ids = tokenizer(QUESTIONS, padding="max_length", max_length=77, return_tensors="pt")["input_ids"]
    assert_close(text.encode_concepts(QUESTIONS), weights.text(ids).last_hidden_state[:, 0] @ weights.projection)


def test_architecture_matches_training_code():
    assert pmc_clip.RESNET == {"layers": [3, 4, 6, 3], "output_dim": 768, "heads": 32, "image_size": 224, "width": 64}


@pytest.mark.parametrize("name", ["checkpoint.pt", "."])
def test_checkpoint_loads_and_rebuilds(weights, tmp_path, name):
    weights.write_checkpoint(tmp_path / "checkpoint.pt")
    originals = load_encoders(tmp_path / name)
    copies = rebuild_encoders(*(encoder.config for encoder in originals))
    for copy, original in zip(copies, originals, strict=True):
        copy.eval().load_state_dict(original.state_dict())
    assert_matches_training_code(weights, *originals)
    assert_matches_training_code(weights, *copies)


@pytest.mark.parametrize("name", [".", *COMPONENT_FILES])
@pytest.mark.parametrize("projection_type", [torch.nn.Parameter, torch.clone])
def test_component_files_load(weights, tmp_path, name, projection_type):
    assert_matches_training_code(weights, *load_encoders(weights.write_components(tmp_path, projection_type) / name))


def test_renamed_image_encoder_file_loads_unless_ambiguous(weights, tmp_path):
    original = weights.write_components(tmp_path) / COMPONENT_FILES[0]
    renamed = shutil.copy(original, tmp_path / "image_encoder_resnet50.pth")
    with pytest.raises(UserError, match="2 files"):
        load_encoders(tmp_path)
    assert_matches_training_code(weights, *load_encoders(renamed))
    original.unlink()
    assert_matches_training_code(weights, *load_encoders(tmp_path))


def test_missing_component_is_named(weights, tmp_path):
    (weights.write_components(tmp_path) / "text_projection_layer.pth").unlink()
    with pytest.raises(UserError, match=r"text_projection_layer\.pth is missing"):
        load_encoders(tmp_path)


def test_numpy_scalars_are_allowed_only_while_the_checkpoint_is_read(weights, tmp_path):
    load_encoders(path := weights.write_checkpoint(tmp_path / "checkpoint.pt"))
    assert set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) == {
        "numpy.core.multiarray.scalar",
        "numpy.dtype",
    }


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (np.zeros(2), "_reconstruct"),
        (np.int64(1), "Int64DType"),
        ([1], "'list' object"),
        (b"version https://git-lfs", "mmap can only be used with files saved with"),
    ],
)
def test_file_without_plain_weights_is_rejected_with_the_cause(weights, tmp_path, contents, cause):
    path = weights.write_components(tmp_path) / "text_encoder.pth"
    path.write_bytes(contents) if isinstance(contents, bytes) else save_as_on_gpu(contents, path)
    with pytest.raises(UserError, match=rf"text_encoder\.pth could not be read: .*{cause}"):
        load_encoders(tmp_path)


@pytest.mark.parametrize(
    "edit_state",
    [
        lambda state: {key: value for key, value in state.items() if key != "visual.conv1.weight"},
        lambda state: state | {"decoder.weight": torch.zeros(1)},
        lambda state: state | {"visual.conv1.weight": torch.zeros(1)},
    ],
    ids=["missing", "unexpected", "wrong_shape"],
)
def test_mismatched_weights_are_rejected(weights, tmp_path, edit_state):
    with pytest.raises(UserError, match=r"(conv1|decoder)\.weight"):
        load_encoders(weights.write_checkpoint(tmp_path / "checkpoint.pt", edit_state))
