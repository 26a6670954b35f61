"""User-defined encoders, starting from the example in docs/encoders.md."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from dci_lightning.models.encoders import EncoderOutput, TextEncoder, VisionEncoder, load_vision, rebuild_encoders
from dci_lightning.models.encoders.tiny import TinyVision
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import UserError

EXAMPLE = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/encoders.md").read_text(), re.S)[0]


@pytest.fixture
def import_source(tmp_path_factory, monkeypatch):
    def import_module(source=EXAMPLE, name="user_encoders"):
        path = tmp_path_factory.mktemp("source") / f"{name}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    return import_module


class AveragePooling(VisionEncoder):
    def __init__(self, exponent=1, **kwargs):
        super().__init__(**kwargs)
        self.exponent = exponent

    def encode(self, images):
        return images.mean((2, 3)) ** self.exponent, F.adaptive_avg_pool2d(images, 2)


class OneHot(TextEncoder):
    def __init__(self, vocabulary=("lung",)):
        super().__init__()
        self.vocabulary = {word: index + 1 for index, word in enumerate(vocabulary)}

    def get_token_ids(self, texts):
        return [[self.vocabulary.get(word, 0) for word in text.split()] for text in texts]

    def forward(self, ids, mask):
        tokens = F.one_hot(ids, 4).float() * mask[..., None]
        return EncoderOutput(tokens.sum(1), tokens)


class TinySubclass(TinyVision):
    pass


def get_stored_configs(*encoders):
    return [json.loads(json.dumps(encoder.config)) for encoder in encoders]


def compute_fingerprint(encoder_class, *args):
    torch.manual_seed(0)
    encoder = encoder_class(*args)
    encoder.freeze()
    return encoder.fingerprint


def test_documented_encoders_infer_their_dimensions(import_source):
    example = import_source()
    vision, text = example.PatchEncoder(), example.ByteEncoder()
    vision.infer_output_dimensions()
    text.infer_output_dimensions()
    assert (vision.pooled_dim, vision.token_dim, vision.grid, text.pooled_dim, text.token_dim) == (32, 32, 4, 32, 32)
    assert rebuild_encoders(*get_stored_configs(vision, text), vision, text) == (vision, text)


def test_rebuild_without_instance_names_class_and_keyword():
    configs = get_stored_configs(AveragePooling(), OneHot())
    with pytest.raises(UserError, match=r"AveragePooling.*vision_encoder="):
        rebuild_encoders(*configs, text_encoder=OneHot())
    with pytest.raises(UserError, match=r"OneHot.*text_encoder="):
        rebuild_encoders(*configs, vision_encoder=AveragePooling())


def test_subclass_of_builtin_encoder_is_not_rebuilt_as_its_parent():
    configs = get_stored_configs(TinySubclass.load(EncoderSettings()), OneHot())
    with pytest.raises(UserError, match=r"TinySubclass.*vision_encoder="):
        rebuild_encoders(*configs, text_encoder=OneHot())
    configs = get_stored_configs(load_vision(EncoderSettings("tiny")), OneHot())
    assert type(rebuild_encoders(*configs, text_encoder=OneHot())[0]) is TinyVision


@pytest.mark.parametrize(
    ("instance", "message"),
    [(AveragePooling(image_size=32), r"image_size=32.*image_size=224"), (AveragePooling, "VisionEncoder instance")],
)
def test_rebuild_rejects_mismatched_instance(instance, message):
    with pytest.raises(UserError, match=message):
        rebuild_encoders(*get_stored_configs(AveragePooling(), OneHot()), instance, OneHot())


def test_fingerprint_covers_source_code(import_source):
    # The edit has no effect on the probe input.
    edited = EXAMPLE.replace("text.encode()", "text.replace('CT', 'ct').encode()")
    first, repeated, changed = (compute_fingerprint(import_source(s).ByteEncoder) for s in (EXAMPLE, EXAMPLE, edited))
    assert first == repeated != changed


def test_fingerprint_covers_imported_helpers(import_source):
    source = "from user_helpers import activate\n" + EXAMPLE.replace("(images).relu()", "(activate(images))")
    fingerprints = set()
    for function in ("relu", "tanh"):
        import_source(f"def activate(x): return x.{function}()", "user_helpers")
        fingerprints.add(compute_fingerprint(import_source(source).PatchEncoder))
    assert len(fingerprints) == 2


def test_fingerprint_covers_attributes_of_parameterless_encoders():
    assert compute_fingerprint(AveragePooling) == compute_fingerprint(AveragePooling)
    assert compute_fingerprint(AveragePooling) != compute_fingerprint(AveragePooling, 2)
    assert compute_fingerprint(OneHot, ["liver"]) != compute_fingerprint(OneHot, ["spleen"])
    assert OneHot().device == torch.device("cpu")


def test_fingerprint_without_source_is_unique():
    namespace = {"__name__": "notebook"}
    exec(EXAMPLE, namespace)
    assert compute_fingerprint(namespace["ByteEncoder"]) != compute_fingerprint(namespace["ByteEncoder"])


def test_fingerprint_tracks_loaded_bfloat16_weights(import_source):
    encoder_class = import_source().PatchEncoder
    first, second = encoder_class().bfloat16(), encoder_class().bfloat16()
    assert first.fingerprint != second.fingerprint
    torch.nn.Sequential(first).load_state_dict(torch.nn.Sequential(second).state_dict())
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(
    ("class_name", "original", "replacement", "message"),
    [
        ("PatchEncoder", ", feature_map\n", ", feature_map.flatten(2)\n", r"square feature map.*\(1, 32, 16\)"),
        ("PatchEncoder", "mean((2, 3))", "mean(2)", r"pooled_output.*\(1, 32, 4\)"),
        ("ByteEncoder", "return EncoderOutput", "return ", "must return EncoderOutput"),
        ("ByteEncoder", "list(text.encode())", "[]", "no token"),
    ],
)
def test_invalid_output_is_reported(import_source, class_name, original, replacement, message):
    encoder = getattr(import_source(EXAMPLE.replace(original, replacement)), class_name)()
    with pytest.raises(UserError, match=message):
        encoder.infer_output_dimensions()
