"""Every shipped file through the real command line, and the errors that come before training."""

import sys
from pathlib import Path

import generated
import generated_tables
import pytest
import torch
import yaml
from generated_vlms import get_vlm_options, write_vlm
from helpers import (
    SMALL,
    TINY,
    get_only_run,
    load_weights,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.datamodules import CheXpert
from dci_lightning.training.configs import EXPERIMENTS_DIRECTORY


def write_radiology_benchmarks(directory):
    generated.write_vqarad(directory / "vqa-rad")
    # The generators use the same seeds, so SLAKE's images would be VQA-RAD's.
    for number, path in enumerate(generated.write_slake(directory / "slake").glob("imgs/*/source.jpg")):
        generated.write_file(path, generated.encode_image(100 + number))
    return ["--data.root", directory]


DATA = {
    "vqarad": lambda directory: (["--data.root", generated.write_vqarad(directory)], "VQA-RAD, published split", 24),
    "vqarad_clean": lambda directory: (["--data.root", generated.write_vqarad(directory)], "VQA-RAD, clean split", 24),
    "vqarad_image_disjoint": lambda directory: (
        ["--data.root", generated.write_vqarad(directory)],
        "VQA-RAD, image-disjoint split",
        None,
    ),
    "slake_held_out_xray": lambda directory: (
        ["--data.root", generated_tables.write_slake_with_modalities(directory)],
        "SLAKE, en, X-Ray held out",
        16,
    ),
    "slake": lambda directory: (["--data.root", generated.write_slake(directory)], "SLAKE, en", 12),
    "slake_reversed": lambda directory: (
        ["--data.root", generated.write_slake(directory)],
        "SLAKE, en, priors reversed",
        None,
    ),
    "slake_reversed_test": lambda directory: (
        ["--data.root", generated.write_slake(directory)],
        "SLAKE, en, priors reversed at test",
        None,
    ),
    "slake_two_sites": lambda directory: (
        ["--data.root", generated.write_slake(directory), "--data.yes_no_only=false"],
        "SLAKE, en, two sites (noise, agreement 0.9)",
        24,
    ),
    "slake_cp": lambda directory: (
        ["--data.root", generated.write_slake(directory / "slake-cp", directory / "slake")],
        "SLAKE-CP, validated on new pairings",
        12,
    ),
    "pathvqa": lambda directory: (["--data.root", generated.write_pathvqa_jsonl(directory)], "PathVQA", 12),
    "vqarad_and_slake": lambda directory: (
        write_radiology_benchmarks(directory),
        "VQA-RAD, clean split + SLAKE, en",
        24 + 12,
    ),
    "ham10000": lambda directory: (["--data.root", generated_tables.write_ham10000(directory, 40)], "HAM10000", None),
    "ham10000_confounded": lambda directory: (
        ["--data.root", generated_tables.write_ham10000(directory, 120), "--data.subsample_sizes=[8,4,4]"],
        "HAM10000, subsampled by site (agreement 0.9)",
        4,
    ),
    "chestxray14": lambda directory: (
        ["--data.root", generated_tables.write_chestxray14(directory)],
        "ChestXray14, each finding",
        None,
    ),
    "chestxray14_confounded": lambda directory: (
        ["--data.root", generated_tables.write_chestxray14(directory, 120), "--data.subsample_sizes=[8,4,4]"],
        "ChestXray14, subsampled by site (agreement 0.9)",
        4,
    ),
    "chexpert": lambda directory: (
        ["--data.root", generated_tables.write_chexpert(directory, CheXpert.findings)],
        "CheXpert",
        None,
    ),
    "table": lambda directory: (["--data.table", generated.write_table(directory)], "questions.json", 8),
    "phantom": lambda directory: (["--data.images=8"], "phantom", 24),
}


@pytest.mark.parametrize("path", sorted(EXPERIMENTS_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_experiment_trains_and_tests(tmp_path, path):
    data, name, count = DATA[path.stem](tmp_path / "data")
    args = ["--config", f"experiments/{path.name}", *data, *TINY]
    run_cli("fit", *args)
    output = run_cli("test", *args)
    assert run_cli("test", "--ckpt_path", get_only_run() / "best.ckpt") == output
    metrics, lines = read_json(get_only_run() / "metrics.json"), read_jsonl(get_only_run() / "predictions.jsonl")
    assert metrics["data"] == name and name in output
    assert metrics["questions"]["overall"] == len({line["id"] for line in lines}) == (count or len(lines))
    correct_count = sum(line["prediction"].lower() == line["answer"].lower() for line in lines)
    assert metrics["accuracy"]["overall"] == pytest.approx(100 * correct_count / len(lines))
    assert ("no_rewording" in output) == (path.stem == "vqarad")


@pytest.mark.parametrize("path", sorted(EXPERIMENTS_DIRECTORY.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_overlay_and_ablation_trains(path):
    """On tiny models, so that nothing is downloaded."""
    vlm_options = get_vlm_options(write_vlm(Path("vlm"))) if "generative:" in path.read_text() else []
    second_vision = "tiny" if "second_vision" in path.read_text() else "null"
    run_cli(
        "fit",
        *SMALL[:1],
        "--config",
        path,
        *[a for a in SMALL[1:] if "prototypes" not in a],
        f"--model.encoders.second_vision={second_vision}",
        f"--model.encoders.trainable_text_layers={1 if 'trainable_text' in path.read_text() else 'null'}",
        "--data.images=64",
        "--trainer.max_steps=1",
        *vlm_options,
    )
    saved = Checkpoint.open(get_only_run() / "best.ckpt").config["settings"]
    overridden = {"vision", "second_vision", "text", "width", "trainable_text_layers", "model"}
    for group, values in yaml.safe_load(path.read_text()).get("model", {}).items():
        assert all(saved[group][name] == value for name, value in values.items() if name not in overridden)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name an experiment"),
        (["--ckpt_path=absent/last.ckpt"], "absent/last.ckpt is not a file"),
        (["--config", "experiments/vqa.yaml"], "The shipped experiments are"),
        (["--config", "experiments/vqarad.yaml", "--data.root", "nowhere"], "(nowhere) is not a directory"),
        (["--config", "experiments/table.yaml"], "--data.table"),
        ([*SMALL, "--model.network.prototype_count=3"], "prototype_count"),
        ([*SMALL, "--trainer.precision=bf16-true"], "must keep the weights in float32"),
        ([*SMALL, "--trainer.overfit_batches=2"], "Use limit_train_batches"),
        ([*SMALL, "--trainer.callbacks+=EMAWeightAveraging"], "not supported"),
        ([*SMALL, "--model.network.momentum=2"], "momentum must be from 0 to 1"),
        ([*SMALL, "--model.loss.exclusion_form=both"], "exclusion_form"),
        ([*SMALL, "--model.network.prototypes=500"], "too few for 500 prototypes"),
        (
            [*SMALL, "--model.encoders.vision=pmc-clip", "--model.encoders.pmc_clip_weights=absent.pt"],
            "absent.pt is missing",
        ),
        ([*SMALL, "--model.encoders.vision=timm:no_such_model"], "timm has no model"),
    ],
)
def test_a_mistake_gets_one_error_and_leaves_no_run(args, message):
    assert message in run_cli_expecting_error("fit", *args)
    assert not list(Path().glob("runs/*"))


def test_help_imports_nothing_heavy():
    output = wait_for_process(
        start_process("--help", program=[sys.executable, "-X", "importtime", "-m", "dci_lightning"])
    )
    assert "ablate" in output and "torch" not in output


def test_run_directory_and_tensorboard_contents(trained):
    assert {"config.yaml", "best.ckpt", "last.ckpt", "metrics.json"} <= {path.name for path in trained.iterdir()}
    tags = EventAccumulator(str(trained)).Reload().Tags()
    terms = {f"loss/{name}" for name in ("total", "answer", "relevance", "independence", "exclusion", "consistency")}
    others = {
        "val/open",
        "val/closed",
        "val/overall",
        "val/type/size",
        "information/I_C",
        "spread/C",
        "dictionary/drift",
    }
    assert terms | others <= set(tags["scalars"])
    assert set(tags["images"]) == {"dictionary/nearest_training_crops", "attention/image", "attention/question"}
    assert {"dictionary/concepts/text_summary", "validation/sample_answers/text_summary"} <= set(tags["tensors"])
    assert (trained / "projector_config.pbtxt").exists()


def test_figures_are_drawn_once_at_the_last_step(monkeypatch):
    monkeypatch.setattr("dci_lightning.callbacks.tensorboard.TRAINING_TO_DRAWING_RATIO", 0)
    run_cli("fit", *SMALL, "--trainer.max_epochs=2")
    steps = [event.step for event in EventAccumulator(str(get_only_run())).Reload().Images("attention/image")]
    assert len(steps) == len(set(steps)) == 2


def test_the_best_checkpoint_is_chosen_on_validation(trained, tmp_path):
    history = [event.value for event in EventAccumulator(str(trained)).Reload().Scalars("val/overall")]
    run_cli("validate", "--ckpt_path", trained / "best.ckpt", "--output", tmp_path)
    assert len(history) == 4 and len(set(history)) > 1
    assert read_json("validation_metrics.json")["accuracy"]["overall"] == pytest.approx(max(history))


def test_nothing_is_learned_or_chosen_from_the_test_split(tmp_path):
    generated.write_slake(tmp_path)
    for _ in range(2):
        run_cli("fit", "--config=experiments/slake.yaml", "--data.root", tmp_path, *TINY)
        rows = [row | {"answer": "Novel", "question": "Any thyroid?"} for row in read_json("test.json")]
        generated.write_file(tmp_path / "test.json", rows)
        generated.create_image(77).save(tmp_path / "imgs" / "xmlab10" / "source.jpg")
    first, second = (Checkpoint.open(f"runs/slake-{number}/best.ckpt") for number in range(2))
    assert first.config == second.config and set(first.config["answers"]) == {"Left", "Right"}
    torch.testing.assert_close(load_weights(first.path), load_weights(second.path), atol=0, rtol=0)


def test_fast_dev_run_takes_one_step():
    run_cli("fit", *SMALL, "--trainer.fast_dev_run=true")
    assert Checkpoint.open(get_only_run() / "last.ckpt").contents["global_step"] == 1


def test_mixed_precision_with_clipping_and_accumulation():
    options = ["--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=1", "--trainer.accumulate_grad_batches=2"]
    run_cli("fit", *SMALL, *options)
    assert Checkpoint.open(get_only_run() / "last.ckpt").contents["global_step"] == 2
