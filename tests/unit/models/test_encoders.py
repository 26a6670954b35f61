"""Every supported architecture against its library's forward pass, as loaded and as rebuilt from a checkpoint."""

import json
import subprocess
import sys

import open_clip
import pytest
import timm
import torch
import transformers
from generated_encoders import (
    QUESTIONS,
    TRANSFORMER,
    create_resnet,
    perturb_weights,
    write_dual_encoder,
    write_text_model,
    write_vision_model,
)
from torch.testing import assert_close

from dci_lightning.models.encoders import load_text, load_vision, rebuild_encoders
from dci_lightning.models.encoders.resnet import encode_resnet
from dci_lightning.models.encoders.transformers_loading import build_config, serialize_config
from dci_lightning.models.encoders.transformers_text import CONTRASTIVE_TYPES, SPLITTABLE_TYPES, TEXT_TYPES
from dci_lightning.models.encoders.transformers_vision import HIERARCHICAL_TYPES, INTERPOLATED_TYPES, VISION_TYPES
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import UserError

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
VIT = {**TRANSFORMER, "image_size": 64, "patch_size": 16}
CONVNET = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
SWIN = {"image_size": 64, "embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 2], "window_size": 4}
# (model_type, options, the output that the architecture's classifier reads)
VISION_CASES = [
    ("beit", {**VIT, "use_mean_pooling": True, "use_relative_position_bias": True}, "pooler"),
    ("beit", {**VIT, "use_mask_token": True, "use_shared_relative_position_bias": True}, "pooler"),
    ("beit", {**VIT, "use_mean_pooling": False, "use_absolute_position_embeddings": True}, "pooler"),
    ("clip_vision_model", VIT, "pooler"),
    ("convnext", CONVNET, "pooler"),
    ("convnextv2", {**CONVNET, "patch_size": 8}, "pooler"),
    ("deit", {**VIT, "qkv_bias": False}, "cls"),
    ("dinov2", {**VIT, "use_swiglu_ffn": True}, "pooler"),
    ("dinov2_with_registers", {**VIT, "num_register_tokens": 4}, "pooler"),
    # 4 patches and 5 other tokens make a square number at image_size 64.
    ("dinov2_with_registers", {**VIT, "num_register_tokens": 4, "patch_size": 32}, "pooler"),
    ("dinov3_convnext", {"hidden_sizes": [8, 16], "depths": [1, 1]}, "pooler"),
    ("dinov3_vit", {**VIT, "num_register_tokens": 4}, "pooler"),
    ("resnet", {**CONVNET, "embedding_size": 8, "layer_type": "basic"}, "pooler"),
    ("resnet", {**CONVNET, "embedding_size": 8, "downsample_in_bottleneck": True}, "pooler"),
    ("siglip_vision_model", VIT, "pooler"),
    ("swin", SWIN, "pooler"),
    ("vit", {**VIT, "hidden_act": "relu"}, "cls"),
]
DEBERTA = {**TRANSFORMER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
TEXT_CASES = [
    ("albert", {**TRANSFORMER, "embedding_size": 16, "num_hidden_groups": 2}),
    ("bert", {**TRANSFORMER, "hidden_act": "relu", "layer_norm_eps": 1e-3}),
    ("deberta-v2", {**DEBERTA, "conv_kernel_size": 3, "conv_act": "gelu"}),
    ("deberta-v2", {**DEBERTA, "position_biased_input": False, "share_att_key": True, "norm_rel_ebd": "layer_norm"}),
    ("distilbert", {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "sinusoidal_pos_embds": True}),
    ("electra", {**TRANSFORMER, "embedding_size": 16}),
    ("mpnet", TRANSFORMER),
    ("roberta", {**TRANSFORMER, "type_vocab_size": 1}),
    ("xlm-roberta", TRANSFORMER),
]


def load_and_rebuild(settings):
    """Yield the (vision, text) encoders as loaded, and as a checkpoint restores them."""
    originals = load_vision(settings), load_text(settings, QUESTIONS)
    copies = rebuild_encoders(*(json.loads(json.dumps(encoder.config)) for encoder in originals))
    for copy, original in zip(copies, originals, strict=True):
        copy.load_state_dict(original.state_dict())
        assert copy.fingerprint == original.fingerprint
    for vision, text in (originals, copies):
        yield vision.eval(), text.eval()


def assert_all_parameters_get_gradients(encoder, output):
    """DDP would wait forever for a trainable parameter with no gradient."""
    sum(tensor.square().sum() for tensor in output).backward()
    assert not [name for name, weight in encoder.named_parameters() if weight.requires_grad and weight.grad is None]


def create_pixels(image_size):
    return torch.randint(256, (2, image_size, image_size, 3), dtype=torch.uint8)


def test_cases_cover_every_supported_architecture():
    assert {case[0] for case in VISION_CASES} == set(VISION_TYPES)
    assert {case[0] for case in TEXT_CASES} == set(TEXT_TYPES) - set(CONTRASTIVE_TYPES)


@pytest.mark.parametrize("image_size", [64, 100])
@pytest.mark.parametrize(("model_type", "options", "pooling"), VISION_CASES)
def test_vision_encoder_matches_transformers(tmp_path, model_type, options, pooling, image_size):
    directory = write_vision_model(tmp_path, model_type, **options)
    pixels = create_pixels(image_size)
    inputs = transformers.AutoImageProcessor.from_pretrained(directory)(list(pixels), return_tensors="pt")
    interpolation = {"interpolate_pos_encoding": True} if model_type in INTERPOLATED_TYPES else {}
    expected = transformers.AutoModel.from_pretrained(directory)(**inputs, **interpolation)
    tokens = expected.last_hidden_state
    pooled_output = tokens[:, 0] if pooling == "cls" else expected.pooler_output.flatten(1)
    if tokens.ndim == 4:
        tokens = tokens.flatten(2).transpose(1, 2)
    elif model_type == "dinov3_convnext":
        tokens = tokens[:, 1:]
    elif model_type != "swin":
        tokens = tokens[:, -((image_size // options["patch_size"]) ** 2) :]
    for vision, _ in load_and_rebuild(EncoderSettings(str(directory), "tiny", image_size=image_size)):
        output = vision(pixels)
        assert_close(tuple(output), (pooled_output, tokens), **TOLERANCE)
        assert_all_parameters_get_gradients(vision, output)


@pytest.mark.parametrize(
    ("model_type", "options", "_"), [case for case in VISION_CASES if not case[0].startswith(("clip", "dinov3", "sig"))]
)
def test_pooled_output_is_the_input_of_the_trained_classifier(tmp_path, model_type, options, _):
    auto_class = transformers.AutoModelForImageClassification
    directory = write_vision_model(tmp_path, model_type, auto_class, architectures=[], **options)
    model, images, head_inputs = auto_class.from_pretrained(directory), torch.randn(2, 3, 64, 64), []
    model.classifier.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0].flatten(1)))
    model(images)
    pooled_output, _ = load_vision(EncoderSettings(str(directory), image_size=64)).eval().encode(images)
    # DINOv2's classifier also reads the mean patch, after the class token.
    assert_close(pooled_output, head_inputs[0][:, : pooled_output.shape[1]], **TOLERANCE)


@pytest.mark.parametrize(("model_type", "options"), TEXT_CASES)
def test_text_encoder_matches_transformers(tmp_path, model_type, options):
    directory = write_text_model(tmp_path, model_type, **options)
    tokenizer, model = (
        auto.from_pretrained(directory) for auto in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    expected = [model(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state[0] for text in QUESTIONS]
    for _, text in load_and_rebuild(EncoderSettings("tiny", str(directory))):
        ids, mask = text.prepare_inputs(QUESTIONS)
        output = text(ids, mask)
        assert_close(output.tokens[mask], torch.cat(expected), **TOLERANCE)
        assert_close(output.pooled_output, torch.stack([tokens.mean(0) for tokens in expected]), **TOLERANCE)
        assert_all_parameters_get_gradients(text, output)


@pytest.mark.parametrize(("model_type", "pad_token"), [("clip", "<eos>"), ("siglip", "<pad>"), ("siglip", "<eos>")])
def test_each_half_of_a_dual_encoder_matches_transformers(tmp_path, model_type, pad_token):
    directory = write_dual_encoder(tmp_path, model_type, pad_token)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    model, images = transformers.AutoModel.from_pretrained(directory), torch.randn(2, 3, 64, 64)
    texts = [text.lower() for text in QUESTIONS] if model_type == "siglip" else QUESTIONS
    expected = model.text_model(tokenizer(texts, padding="max_length", max_length=48, return_tensors="pt").input_ids)
    for vision, text in load_and_rebuild(EncoderSettings(str(directory), str(directory), image_size=64)):
        assert vision.model.state_dict().keys() == model.vision_model.state_dict().keys()
        assert text.model.state_dict().keys() == model.text_model.state_dict().keys()
        assert_close(vision.encode(images)[0], model.vision_model(images).pooler_output, **TOLERANCE)
        ids, mask = text.prepare_inputs(QUESTIONS)
        output = text(ids, mask)
        assert_close(output.pooled_output, expected.pooler_output, **TOLERANCE)
        assert_close(output.tokens[mask], expected.last_hidden_state[:, : ids.shape[1]][mask], **TOLERANCE)
        assert_all_parameters_get_gradients(text, output)


def test_naflex_model_is_refused(tmp_path):
    transformers.AutoConfig.for_model("siglip2").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"NaFlex.*siglip2-base-patch16-224"):
        load_vision(EncoderSettings(str(tmp_path)))


def assert_split_matches_full_forward(encoder, inputs, select_tokens=lambda tokens: tokens):
    expected = encoder.eval()(*inputs)
    encoder.freeze_lower_layers(1, "trainable_layers")
    # The frozen layers apply no dropout, even in training.
    hidden_states, fingerprint = encoder.train().compute_hidden_states(*inputs), encoder.fingerprint
    assert not hidden_states.requires_grad
    for arguments in ((hidden_states, *inputs[1:]), inputs):
        encoder.zero_grad()
        output = encoder.eval()(*arguments)
        assert_close(output.pooled_output, expected.pooled_output, **TOLERANCE)
        assert_close(select_tokens(output.tokens), select_tokens(expected.tokens), **TOLERANCE)
        assert_all_parameters_get_gradients(encoder, output)
    torch.optim.SGD(encoder.parameters(), lr=0.1).step()
    encoder.load_state_dict(encoder.state_dict())
    assert not torch.allclose(encoder(*inputs).pooled_output, expected.pooled_output)
    assert torch.equal(encoder.compute_hidden_states(*inputs), hidden_states) and encoder.fingerprint == fingerprint
    encoder.freeze_lower_layers(2, "trainable_layers")
    assert encoder.fingerprint != fingerprint
    with pytest.raises(UserError, match=r"trainable_layers \(3\).*layer count \(2\)"):
        encoder.freeze_lower_layers(3, "trainable_layers")


@pytest.mark.parametrize(("model_type", "options", "_"), VISION_CASES)
def test_split_vision_encoder_matches_full_forward(tmp_path, model_type, options, _):
    directory = write_vision_model(tmp_path, model_type, **options)
    encoder = load_vision(EncoderSettings(str(directory), image_size=96, grid=2))
    if model_type in HIERARCHICAL_TYPES:
        with pytest.raises(UserError, match=rf"trainable_layers \(1\) is not supported.*{model_type}"):
            encoder.freeze_lower_layers(1, "trainable_layers")
    else:
        assert_split_matches_full_forward(encoder, (create_pixels(96),))


@pytest.mark.parametrize(("model_type", "options"), TEXT_CASES)
def test_split_text_encoder_matches_full_forward(tmp_path, model_type, options):
    encoder = load_text(EncoderSettings(text=str(write_text_model(tmp_path, model_type, **options))), QUESTIONS)
    if model_type in SPLITTABLE_TYPES:
        ids, mask = encoder.prepare_inputs(QUESTIONS)
        assert_split_matches_full_forward(encoder, (ids, mask), lambda tokens: tokens[mask])
    else:
        with pytest.raises(UserError, match=rf"trainable_layers \(1\) is not supported.*{model_type}"):
            encoder.freeze_lower_layers(1, "trainable_layers")


def test_pair_concatenates_its_components_on_the_coarser_grid(tmp_path):
    directory = str(write_vision_model(tmp_path, "vit", **VIT))
    pixels = [create_pixels(64), create_pixels(32)]
    for pair, _ in load_and_rebuild(EncoderSettings("tiny", "tiny", second_vision=directory, second_image_size=32)):
        first, second = pair.first(pixels[0]), load_vision(EncoderSettings(directory, image_size=32)).eval()(pixels[1])
        pooled_tokens = first.tokens.view(2, 2, 4, 2, 4, 64).mean((2, 4)).flatten(1, 2)
        output = pair(pixels)
        assert_close(output.pooled_output, torch.cat([first.pooled_output, second.pooled_output], 1))
        assert_close(output.tokens, torch.cat([pooled_tokens, second.tokens], 2))
        assert_all_parameters_get_gradients(pair, output)
        # One tensor is resized for each component, which leaves a uniform image unchanged.
        uniform = [torch.full_like(images, 90) for images in pixels]
        assert_close(pair(uniform[0]), pair(uniform), **TOLERANCE)


def test_second_encoder_error_names_its_own_option():
    with pytest.raises(UserError, match=r"encoders\.second_vision"):
        load_vision(EncoderSettings("tiny", second_vision="./absent"))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_vision_encoder_matches_timm(name):
    for vision, _ in load_and_rebuild(EncoderSettings(f"timm:{name}", "tiny", False, image_size=96, grid=2)):
        model = timm.create_model(name, num_classes=0, **({"img_size": 96} if name == "test_vit" else {})).eval()
        model.load_state_dict(vision.model.state_dict())
        images = torch.randn(2, 3, 96, 96)
        assert_close(vision.encode(images)[0], model(images), **TOLERANCE)
        output = vision(create_pixels(96))
        assert output.tokens.shape[:2] == (2, 4)
        assert_all_parameters_get_gradients(vision, output)


@pytest.mark.parametrize("architecture", ["vit", "resnet", "bert", "mt5"])
def test_encoders_match_open_clip(tmp_path, architecture):
    vision_cfg = {"layers": 1, "width": 64, "patch_size": 16, "image_size": 64}
    text_cfg = {"context_length": 40, "width": 32, "heads": 2, "layers": 1}
    if architecture == "resnet":
        vision_cfg |= {"layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
        text_cfg |= {"no_causal_mask": True, "pool_type": "last"}
    elif architecture != "vit":
        text_cfg = {"hf_model_name": str(tmp_path), "hf_tokenizer_name": str(tmp_path), "context_length": 256}
        if architecture == "mt5":
            write_text_model(tmp_path, "mt5", d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
        else:  # BiomedCLIP's options
            write_text_model(tmp_path, "bert", **TRANSFORMER)
            vision_cfg = {"timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear", "image_size": 160}
            text_cfg |= {"hf_proj_type": "mlp", "hf_pooler_type": "cls_last_hidden_state_pooler"}
    config = {"embed_dim": 16, "quick_gelu": architecture == "vit", "vision_cfg": vision_cfg, "text_cfg": text_cfg}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    location = f"local-dir:{tmp_path}"
    model = perturb_weights(open_clip.create_model(location, load_weights=False, pretrained_text=False))
    torch.save(model.state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    expected_text_features = model.encode_text(open_clip.get_tokenizer(location)(QUESTIONS))
    for vision, text in load_and_rebuild(EncoderSettings(f"open_clip:{location}", f"open_clip:{location}")):
        images = torch.randn(2, 3, vision.image_size, vision.image_size)
        assert_close(vision.encode(images)[0], model.encode_image(images), **TOLERANCE)
        assert_close(text(*text.prepare_inputs(QUESTIONS)).pooled_output, expected_text_features, **TOLERANCE)


def test_swin_rejects_exactly_the_sizes_below_its_window(tmp_path):
    directory = str(write_vision_model(tmp_path, "swin", **SWIN))
    assert load_vision(EncoderSettings(directory, image_size=49)).grid == 4
    with pytest.raises(UserError, match=r"image_size \(48\).*window_size \(4\).*at least 49"):
        load_vision(EncoderSettings(directory, image_size=48))


def test_swin_with_absolute_embeddings_requires_its_training_size(tmp_path):
    directory = str(write_vision_model(tmp_path, "swin", **SWIN, use_absolute_embeddings=True))
    assert load_vision(EncoderSettings(directory, image_size=64)).grid == 4
    with pytest.raises(UserError, match="image_size 64, not 96"):
        load_vision(EncoderSettings(directory, image_size=96))


def test_image_smaller_than_a_patch_is_reported(tmp_path):
    directory = write_vision_model(tmp_path, "vit", **VIT | {"patch_size": 64})
    with pytest.raises(UserError, match="image_size 32"):
        load_vision(EncoderSettings(str(directory), image_size=32))


def test_config_filter_drops_code_keys_and_keeps_architecture_keys():
    code_keys = ["auto_map", "attn_implementation", "_attn_implementation", "quantization_config", "custom_pipelines"]
    code = dict.fromkeys(code_keys, "external-code")
    config = build_config({"model_type": "deberta-v2", "conv_kernel_size": 3, **code, "nested": code}, TEXT_TYPES)
    assert "external-code" not in repr(vars(config))
    assert serialize_config(config)["conv_kernel_size"] == 3


def test_folded_resnet_matches_open_clip():
    model, images = create_resnet(), torch.randn(2, 3, 64, 64)
    outputs = encode_resnet(model, images)[0], model(images)
    assert_close(*outputs, **TOLERANCE)
    gradients = (torch.autograd.grad(output.sum(), [model.conv2.weight, model.bn1.weight]) for output in outputs)
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_packed_forward_matches_padded_forward():
    encoder = load_text(EncoderSettings(text="tiny"), QUESTIONS).eval()
    ids, mask = encoder.prepare_inputs(QUESTIONS * 12)
    packed = encoder(ids, mask).tokens[mask]
    # The 4-D mask is the one that a GPU gets.
    for attention_mask in (mask, mask[:, None, None]):
        assert_close(packed, encoder.model(input_ids=ids, attention_mask=attention_mask).last_hidden_state[mask])


@pytest.mark.slow
def test_encoder_libraries_are_imported_on_demand():
    program = (
        "import sys; from dci_lightning.models import encoders; from dci_lightning.settings import EncoderSettings;"
        "encoders.load_vision(EncoderSettings('tiny'));"
        "assert not {'open_clip', 'timm', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
