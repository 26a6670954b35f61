"""Partly frozen encoders, encoder pairs and augmented views, from the cache to a trained checkpoint."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from generated_encoders import TRANSFORMER, write_text_model, write_vision_model
from helpers import (
    SMALL,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from torch.testing import assert_close

import dci_lightning
from dci_lightning.audit.baselines import predict_reference_baselines
from dci_lightning.data.source import TrainingBatch
from dci_lightning.datamodules import Phantom
from dci_lightning.imaging.augmentation import Augmentation
from dci_lightning.models.fusion.collator import BatchCollator
from dci_lightning.models.fusion.dictionaries import fit_feature_statistics
from dci_lightning.models.fusion.features import read_pixels
from dci_lightning.models.fusion.model import DCI
from dci_lightning.models.fusion.padding import pad_batch
from dci_lightning.settings import EncoderSettings, NetworkSettings, Settings
from dci_lightning.utils.cache_limit import LIMIT_VARIABLE

MODES = {
    "frozen": {"freeze_vision": True, "freeze_text": True},
    "split": {"trainable_vision_layers": 1, "trainable_text_layers": 1},
    "trainable": {},
}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def pair_options(tmp_path_factory):
    directory, vit = tmp_path_factory.mktemp("encoders"), {**TRANSFORMER, "image_size": 64, "patch_size": 16}
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return {
        "vision": str(write_vision_model(directory / "first", "dinov2", **vit)),
        "second_vision": str(write_vision_model(directory / "second", "siglip_vision_model", **vit)),
        "text": str(write_text_model(directory / "text", "bert", **TRANSFORMER, **no_dropout)),
        "image_size": 64,
        "second_image_size": 48,
    }


@pytest.fixture
def records():
    return Phantom(images=8).get_records("train")


def create_model(records, **options):
    torch.manual_seed(0)
    return DCI.from_records(
        Settings(EncoderSettings(**options), NetworkSettings(backdoor=False, width=16)), records
    ).eval()


def create_arguments(**options):
    return [*SMALL, "--data.batch_size=16", *(f"--model.encoders.{name}={value}" for name, value in options.items())]


def list_shards(cache_directory):
    return set(cache_directory.glob("image-features/*/*.safetensors"))


@pytest.mark.parametrize("mode", ["frozen", "split"])
def test_pair_and_view_zero_reuse_single_encoder_entries(pair_options, records, empty_cache, mode):
    for name, size in ((pair_options["vision"], 64), (pair_options["second_vision"], 48)):
        BatchCollator(create_model(records, vision=name, text="tiny", image_size=size, **MODES[mode]), records)
    shards = list_shards(empty_cache)
    model = create_model(records, **pair_options, **MODES[mode], views=3)
    BatchCollator(model, records)
    assert list_shards(empty_cache) == shards and len(shards) == 2
    BatchCollator(model, records, augment=True)
    assert len(list_shards(empty_cache)) == 6


@pytest.mark.parametrize("mode", MODES)
def test_batches_hold_the_selected_view_and_its_boxes(pair_options, records, mode):
    model, record = create_model(records, **pair_options, **MODES[mode], views=3), records[0]
    record.boxes = (("lesion", (8.0, 8.0, 24.0, 32.0)),)
    collator = pickle.loads(pickle.dumps(BatchCollator(model, [record], augment=True)))
    original, views = collator([record]), set()
    for index in range(12):
        (view,) = collator.images.choose_views([record.image_hash], seed := (0, 0, index))
        views.add(view)
        batch, augmentation = collator(TrainingBatch([record], seed)), Augmentation.from_view(record.image_hash, view)
        pixels, boxes = [read_pixels([record.image], size) for size in (64, 48)], original.boxes[0].numpy()
        if view:
            pixels = [torch.from_numpy(augmentation.transform_pixels(images[0].numpy()))[None] for images in pixels]
            boxes = augmentation.transform_boxes(boxes)
        assert_close(model.run_vision_encoder(batch.inputs.images), model.vision(pixels), **TOLERANCE)
        assert_close(batch.boxes[0].numpy(), boxes)
    assert len(views) == (12 if mode == "trainable" else 3)


def test_split_encoders_get_the_statistics_and_logits_of_frozen_ones(pair_options, records):
    results = []
    for mode in ("frozen", "split"):
        model = create_model(records, **pair_options, **MODES[mode])
        fit_feature_statistics(model, collator := BatchCollator(model, records))
        inputs = collator(records[:14]).inputs
        logits = model.eval()(inputs).logits
        assert_close(model(pad_batch(inputs, 128)).logits, logits, **TOLERANCE)
        assert model.network.image_projection.token_normalizer.mean.any()
        results.append((logits, dict(model.network.named_buffers())))
    assert_close(*results, **TOLERANCE)


def test_reference_baselines_do_not_depend_on_which_layers_are_frozen(pair_options, records):
    models = (create_model(records, **pair_options, **options) for options in MODES.values())
    splits = {"train": records[:30], "test": records[30:]}
    data = SimpleNamespace(splits=splits, get_records=splits.get)
    frozen, split, trainable = (predict_reference_baselines(model, data, is_refit=False) for model in models)
    assert frozen == split == trainable


@pytest.mark.parametrize("mode", MODES)
def test_augmented_run_resumes_exactly_and_answers_as_it_is_tested(pair_options, mode):
    args = [*create_arguments(**pair_options, **MODES[mode], views=3), "--trainer.max_epochs=2"]
    run_cli("fit", *args, "--trainer.max_steps=8", f"--data.num_workers={int(mode == 'split')}")
    run_cli("fit", "--ckpt_path", get_only_run() / "last.ckpt", "--trainer.max_steps=-1", "--data.num_workers=0")
    run_cli("fit", *args, "--trainer.default_root_dir=uninterrupted")
    assert_same_weights(get_only_run() / "last.ckpt", get_only_run("uninterrupted") / "last.ckpt")

    run_cli("test", "--ckpt_path", checkpoint := get_only_run() / "best.ckpt")
    line = read_jsonl(get_only_run() / "predictions.jsonl")[0]
    record = next(record for record in Phantom(images=16).get_records("test") if record.id == line["id"])
    explanation = dci_lightning.load(checkpoint).explain(record.image, record.question)
    assert explanation.answer.confidence == pytest.approx(line["confidence"], abs=1e-3)
    assert explanation.heatmap.shape == (3, 3)


def test_views_change_training_and_encoder_lr_applies_to_the_last_layers(pair_options):
    args = [*create_arguments(**pair_options, **MODES["split"]), "--trainer.precision=bf16-mixed"]
    for name, option in {
        "one": "encoders.views=1",
        "two": "encoders.views=2",
        "zero": "optimizer.encoder_lr=0",
    }.items():
        run_cli("fit", *args, f"--model.{option}", "--trainer.max_steps=3", f"--trainer.default_root_dir={name}")
    one, two, zero = (load_weights(get_only_run(name) / "last.ckpt") for name in ("one", "two", "zero"))
    for prefix in (
        "vision.first.model.encoder.layer",
        "vision.second.model.encoder.layers",
        "text.model.encoder.layer",
    ):
        for index, is_frozen in enumerate((True, False)):
            names = [name for name in one if name.startswith(f"model.{prefix}.{index}.")]
            assert [all(torch.equal(one[name], other[name]) for name in names) for other in (two, zero)] == [
                is_frozen
            ] * 2


def test_two_ranks_take_the_same_augmented_steps_as_one(pair_options):
    args = create_arguments(**pair_options, **MODES["split"], views=3)
    args += ["--model.network.dropout=0", "--trainer.max_steps=2"]
    run_cli("fit", *args, "--trainer.default_root_dir=one")
    wait_for_process(start_process("fit", *args, "--trainer.devices=2", "--trainer.default_root_dir=two"))
    runs = (torch.load(get_only_run(root) / "last.ckpt", weights_only=True) for root in ("one", "two"))
    moments = ({k: v["exp_avg"] for k, v in run["optimizer_states"][0]["state"].items()} for run in runs)
    assert_close(*moments, atol=1e-5, rtol=1e-2)


def test_run_over_the_cache_limit_is_refused_before_encoding(empty_cache, monkeypatch):
    # 16 training images in 4 views, and 4 validation images, each with 65 vectors of 64 float32 values.
    monkeypatch.setenv(LIMIT_VARIABLE, "0.0011")
    assert "need 0.00113 GB" in run_cli_expecting_error("fit", *create_arguments(freeze_vision=True, views=4))
    assert not list_shards(empty_cache)
