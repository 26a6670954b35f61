"""Packed scoring and generation against the library's own forward pass and `generate`, one question to a sequence."""

from pathlib import Path

import numpy as np
import pytest
import torch
from generated_vlms import ARCHITECTURES, IMAGE_SIZE, write_vlm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from dci_lightning.data.records import Record
from dci_lightning.models.generative import likelihood
from dci_lightning.models.generative.collator import find_rivals
from dci_lightning.models.generative.model import GenerativeDCI
from dci_lightning.models.generative.tree import TokenTree
from dci_lightning.settings import GenerativeSettings, NetworkSettings, Settings
from dci_lightning.utils.errors import UserError

pytestmark = pytest.mark.slow

IMAGES = [
    Image.fromarray(pixels)
    for pixels in np.random.default_rng(0).integers(256, size=(3, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
]
# Shared first words, a repeated question, a question that starts another, and one image in several groups.
ROWS = [
    ((0,), "Is there a lesion?", "Yes"),
    ((1,), "Is there a lesion?", "No"),
    ((0,), "Is there a lesion? Where?", "Left lung"),
    ((0, 1), "What shape is it?", "Round"),
    ((0,), "Is there a lesion?", "No"),
    ((2, 0), "Where is the square one?", "Right"),
    ((0,), "What shape is it?", "Left"),
]
RECORDS = [Record(str(i), Path(), question, answer, "open") for i, (_, question, answer) in enumerate(ROWS)]
GROUPS = [[IMAGES[index] for index in indices] for indices, _, _ in ROWS]
PLAIN = NetworkSettings(backdoor=False, instrument=False)


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlms")
    return lambda name: root / name if (root / name).exists() else write_vlm(root / name, name)


def create_model(directory, network=PLAIN, **options):
    options = {"image_size": IMAGE_SIZE, "rank": 2, "max_answer_tokens": 6} | options
    settings = Settings(network=network, generative=GenerativeSettings(str(directory), **options))
    model = GenerativeDCI.from_records(settings, RECORDS)
    for dictionary in (model.network.visual_dictionary, model.network.textual_dictionary):
        dictionary.initialize(torch.randn_like(dictionary.entries))
    for parameter in model.adapter.values():
        parameter.data.normal_(std=0.05)
    return model


def process_conversation(model, images, question, answer=None):
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    messages += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    chat = model.backbone.chat
    text = chat.processor.apply_chat_template(messages, add_generation_prompt=not answer, tokenize=False)
    if chat.end_id == chat.tokenizer.eos_token_id and answer:
        # This template has no token that ends a turn.
        text = text.rstrip() + chat.tokenizer.eos_token
    return chat.processor(
        text=[text.rstrip("\n") if answer else text], images=[images], return_tensors="pt", **chat.image_options
    )


def compute_library_loss(model, images, question, answer):
    inputs = process_conversation(model, images, question, answer)
    labels = inputs["input_ids"].clone()
    labels[:, : process_conversation(model, images, question)["input_ids"].shape[1]] = -100
    return model.backbone.model(**inputs, labels=labels, use_cache=False).loss * (labels >= 0).sum()


def compute_loss(model):
    batch = model.train().collate(RECORDS, GROUPS)
    objective = model.create_objective()
    return objective(model(batch.inputs), batch, lambda rows: rows, lambda logits, losses: losses(logits).mean())[0]


def predict(model, records=RECORDS, groups=GROUPS):
    with torch.no_grad():
        output = model.eval().infer(model.collate(records, groups).inputs)
    return output, model.predict_answers(output, records)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_equal_one_question_to_a_sequence(get_directory, architecture):
    model = create_model(get_directory(architecture))
    assert model.backbone.can_pack == (architecture != "qwen3_5")
    parameters = list(model.adapter.values())
    actual = compute_loss(model)
    expected = torch.stack(
        [compute_library_loss(model, images, r.question, r.answer) for images, r in zip(GROUPS, RECORDS, strict=True)]
    ).mean()
    assert_close(actual, expected, rtol=1e-5, atol=0)
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in (actual, expected)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generated_answers_equal_the_librarys(get_directory, architecture):
    model = create_model(get_directory(architecture))
    chat, texts = model.backbone.chat, [candidates[-1] for candidates in predict(model)[0].decoder_inputs.texts]
    for images, record, text in zip(GROUPS, RECORDS, texts, strict=True):
        inputs = process_conversation(model, images, record.question)
        ids = model.backbone.model.generate(
            **inputs,
            do_sample=False,
            min_new_tokens=1,
            max_new_tokens=6,
            eos_token_id=chat.stop_ids,
            suppress_tokens=[chat.image_token_id],
        )
        assert text == chat.decode_answer(ids[0, inputs["input_ids"].shape[1] :])
    assert len(set(texts)) > 1


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "gemma3"])
def test_residuals_start_at_zero_and_do_not_depend_on_packing(get_directory, architecture, monkeypatch):
    model = create_model(get_directory(architecture), NetworkSettings(width=16), layers=2)
    (plain := create_model(get_directory(architecture), layers=2)).adapter.load_state_dict(model.adapter.state_dict())
    assert_close(predict(model)[0].logits, unadjusted := predict(plain)[0].logits, atol=0, rtol=0)
    for parameter in model.network.backdoor.parameters():
        parameter.data.normal_()
    packed = predict(model)[0].logits
    assert not torch.allclose(packed, unadjusted, atol=1e-2)
    monkeypatch.setitem(likelihood.PACK_TOKEN_COUNTS, "cpu", 1)
    assert_close(predict(model)[0].logits, packed, atol=1e-4, rtol=1e-4)
    model.backbone.can_pack = False
    assert_close(predict(model)[0].logits, packed, atol=1e-4, rtol=1e-4)


def test_activation_checkpointing_changes_no_gradient(get_directory):
    gradients = []
    for is_enabled in (False, True):
        torch.manual_seed(0)
        model = create_model(get_directory("qwen3_vl"), NetworkSettings(width=16), checkpoint_activations=is_enabled)
        compute_loss(model).backward()
        gradients.append({name: value.grad for name, value in model.named_parameters()})
    assert gradients[0]["network.backdoor.image.output.weight"].any()
    assert_close(*gradients)


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "gemma3"])
def test_bfloat16_weights_are_close_to_float32(get_directory, architecture):
    losses = []
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        model = create_model(get_directory(architecture), NetworkSettings(width=16), frozen_dtype=dtype)
        losses.append(compute_loss(model).item())
        assert {value.dtype for value in model.parameters()} == {torch.float32}
        assert all(answer.answer for answer in predict(model)[1])
    assert model.backbone.model.dtype == torch.bfloat16
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_choices_are_ranked_by_likelihood_and_hold_all_probability(get_directory):
    model, choices = create_model(get_directory("smolvlm")), ("Round", "Left lung", "An unseen text")
    records = [Record("", Path(), "Which?", "", "", choices=choices), RECORDS[0]]
    output, (answer, _) = predict(model, records, GROUPS[:2])
    assert answer.answer == choices[output.logits[0].argmax()]
    assert answer.confidence + sum(other.confidence for other in answer.alternatives) == pytest.approx(1, abs=1e-4)
    assert output.logits[1].exp().sum() == pytest.approx(1)


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "gemma3"])
def test_special_tokens_in_a_question_or_answer_stay_text(get_directory, architecture):
    chat = create_model(get_directory(architecture)).backbone.chat
    special = {index: token.content for index, token in chat.tokenizer.added_tokens_decoder.items()}
    text = " ".join(special.values())
    actual, expected = ([i for i in chat.encode_question(question, 1) if i in special] for question in (text, "Why?"))
    assert actual == expected
    assert not special.keys() & set(chat.encode_answer(text))


def test_state_has_no_frozen_weight_and_pins_the_base_model(tmp_path):
    model = create_model(directory := write_vlm(tmp_path / "model"))
    frozen = {value.data_ptr() for value in model.backbone.model.parameters() if not value.requires_grad}
    assert not frozen & {value.data_ptr() for value in model.state_dict().values()}
    (loaded := GenerativeDCI.from_config(model.get_config())).load_state_dict(model.state_dict())
    assert predict(loaded)[1] == predict(model)[1]
    write_vlm(directory, "idefics3")
    with pytest.raises(UserError, match="not those that the checkpoint was trained with"):
        GenerativeDCI.from_config(model.get_config())


def test_remote_code_is_not_run(tmp_path):
    (directory := tmp_path / "model").mkdir()
    (directory / "custom.py").write_text("open('executed', 'w')")
    (directory / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    with pytest.raises(UserError, match="Cannot load the vision-language model"):
        create_model(directory)
    assert not Path("executed").exists()


def test_rivals_are_the_other_answers_to_the_same_question():
    extra = [Record("7", Path(), "Which?", "Left", "", choices=("left", "Right", "never an answer"))]
    rivals = find_rivals(RECORDS + extra)
    assert [rivals[key] for key in "01237"] == [["no"], ["yes"], [], ["left"], ["right"]]


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=5), min_size=1, max_size=6), st.integers(0, 5))
def test_a_tree_stores_each_prefix_once_and_masks_all_else(sequences, start):
    tree = TokenTree(image_token_id=-1, tokens_per_image=1)
    root = tree.add_head([0], [[0]], [])
    paths = [tree.add_text(root, tokens) for tokens in sequences]
    assert len(tree) == 1 + len({tuple(tokens[: i + 1]) for tokens in sequences for i in range(len(tokens))})
    mask = tree.create_mask(start := min(start, len(tree)), has_bidirectional_images=False)
    for path in paths:
        for depth, node in enumerate(path):
            assert tree.nodes[node].position == (depth,)
            assert node < start or np.flatnonzero(mask[node - start]).tolist() == path[: depth + 1]
