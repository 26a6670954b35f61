import shutil
from pathlib import Path

import generated
import pytest
import torch
from helpers import (
    SMALL,
    TINY,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_json,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)

from dci_lightning.callbacks import Refit, RunCheckpoint
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.datamodules import Phantom
from dci_lightning.models.fusion.model import DCI
from dci_lightning.training import refit as refit_module
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.run_directory import read_config

EARLY_STOPPING = "--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val/overall, patience: 9}}]"
CALIBRATION = {"model.temperature": 1.75, "model.network.intervention.strengths": [0.0, 3.0]}


@pytest.fixture
def selected():
    """A checkpoint whose run selected the second of four epochs, with a calibration that is not the default."""
    run_cli("fit", *SMALL, "--trainer.max_epochs=4", EARLY_STOPPING, "--trainer.default_root_dir=selection")
    path = get_only_run("selection") / "best.ckpt"
    contents = torch.load(path, weights_only=True)
    contents["state_dict"] |= {key: torch.tensor(value) for key, value in CALIBRATION.items()}
    torch.save(contents | {"epoch": 1}, path)
    return path


def refit(selected, root, *options):
    run_cli("fit", "--refit_from", selected, f"--trainer.default_root_dir={root}", *options)
    return get_only_run(root)


def test_train_on_validation_merges_the_splits_and_keeps_the_test_split():
    separate, merged = Phantom(images=16), Phantom(images=16, train_on_validation=True)
    assert merged.splits == {
        "train": separate.splits["train"] + separate.splits["val"],
        "test": separate.splits["test"],
    }
    assert merged.val_dataloader() == []


def test_refit_takes_the_selected_epoch_and_calibration_and_keeps_the_schedule(selected):
    run = refit(selected, "refit")
    weights = load_weights(run / "best.ckpt")
    assert {key: weights[key].tolist() for key in CALIBRATION} == CALIBRATION
    run_cli("test", "--ckpt_path", run / "best.ckpt")
    metrics = read_json(run / "metrics.json")
    assert metrics["epoch"] == 2 and metrics["data"].endswith("trained on validation")

    step_count = torch.load(run / "last.ckpt", weights_only=True)["global_step"]
    options = ["--trainer.max_epochs=4", f"--trainer.max_steps={step_count}", "--data.train_on_validation=true"]
    run_cli("fit", *SMALL, *options)
    calibration = {f"model.{key}": weights[f"model.{key}"] for key in DCI.calibration_keys}
    expected = load_weights(get_only_run() / "best.ckpt") | calibration
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)

    assert "has no val split" in run_cli_expecting_error("validate", "--ckpt_path", run / "best.ckpt")
    assert "overlap" in run_cli_expecting_error("validate", *SMALL, "--ckpt_path", run / "best.ckpt")
    assert "itself a refit" in run_cli_expecting_error("fit", "--refit_from", run / "best.ckpt")


def test_refit_is_reproduced_by_its_config_and_resumes_without_the_selected_checkpoint(selected):
    uninterrupted = refit(selected, "uninterrupted")
    run_cli("fit", "--config", uninterrupted / "config.yaml", "--trainer.default_root_dir=repeated")
    assert_same_weights(uninterrupted / "best.ckpt", get_only_run("repeated") / "best.ckpt")

    interrupted = refit(selected, "interrupted", "--trainer.max_steps=1")
    shutil.rmtree("selection")
    message = run_cli_expecting_error("fit", "--ckpt_path", interrupted / "last.ckpt", "--refit_from=null")
    assert "refit_from (set, not unset)" in message
    for _ in range(2):
        run_cli("fit", "--ckpt_path", interrupted / "last.ckpt", "--trainer.max_steps=-1")
        assert_same_weights(uninterrupted / "best.ckpt", interrupted / "best.ckpt")


def test_refit_refuses_other_settings_and_data(selected):
    for option, message in [
        ("--model.optimizer.lr=0.5", "optimizer.lr"),
        ("--data.images=24", "not the training and validation images"),
        ("--data.train_on_validation=false", "train_on_validation"),
    ]:
        args = ["--refit_from", selected, option, "--trainer.default_root_dir=runs"]
        assert message in run_cli_expecting_error("fit", *args)
        assert not list(Path("runs").iterdir())


def test_refit_runs_on_two_ranks(selected):
    options = ["--trainer.devices=2", "--trainer.default_root_dir=runs"]
    wait_for_process(start_process("fit", "--refit_from", selected, *options))
    contents = torch.load(get_only_run() / "best.ckpt", weights_only=True)
    assert contents["epoch"] == 1 and contents["state_dict"]["model.temperature"] == 1.75


REFIT = [*SMALL, "--refit=true", "--trainer.max_epochs=3", "--model.encoders.freeze_vision=true"]
CONTINUATION = [*REFIT, "--model.encoders.freeze_text=true", "--continue_refit=true"]


def interrupt_refit(monkeypatch, *args):
    with monkeypatch.context() as patch:
        patch.setattr(Refit, "on_train_batch_end", lambda _, trainer, *args: setattr(trainer, "should_stop", True))
        run_cli("fit", *args)


def test_continuation_starts_from_the_selected_weights_and_adds_the_validation_answers(tmp_path):
    rows = generated.create_table_rows(tmp_path)
    for row in rows:
        row["split"] = {"p4": "val", "p5": "test"}.get(row["patient"], "train")
        if row["split"] == "val":
            row |= {"question": "Which novel finding is there?", "answer": "atelectasis"}
    options = ["--data.table", generated.write_table(tmp_path, rows), "--model.network.intervention=true"]
    # With this rate and momentum, training changes no weight. Every epoch ties, so the last is selected.
    options += ["--model.optimizer.lr=1e-30", "--model.network.momentum=1", "--trainer.max_epochs=6"]
    run_cli("fit", *TINY, *CONTINUATION[len(SMALL) :], *options)
    run = get_only_run()
    selected, refitted = (Checkpoint.open(run / name) for name in ("selected.ckpt", "best.ckpt"))
    assert set(refitted.config["answers"]) - set(selected.config["answers"]) == {"atelectasis"}
    assert refitted.contents["epoch"] + 1 == 2 and refitted.settings.optimizer.lr == 5e-31
    assert [stage.is_refit for stage in refitted.load_provenance().stages] == [True]
    parts = ("text.", "fusion.", "projection.", "visual_dictionary.", "intervention.", "temperature", "threshold")
    for key in (key for key in selected.weights if any(part in key for part in parts) and ".answer." not in key):
        torch.testing.assert_close(refitted.weights[key], selected.weights[key], msg=key)
    run_cli("test", "--ckpt_path", run / "best.ckpt")
    assert read_json(run / "metrics.json")["overlap"]["not_checked"] == []


@pytest.mark.parametrize("is_continued", [True, False])
def test_unfinished_refit_resumes_with_the_method_that_started_it(is_continued, monkeypatch):
    with monkeypatch.context() as patch:
        if not is_continued:
            # As in formats 1 and 2, which had no continuation.
            patch.setattr(refit_module, "can_continue", lambda _: False)
        run_cli("fit", *CONTINUATION, "--trainer.default_root_dir=whole")
        interrupt_refit(monkeypatch, *CONTINUATION)
    run = get_only_run().rename("moved")
    run_cli("fit", "--ckpt_path", run / "last.ckpt")
    assert bool(read_config(run / "refit")["init_from"]) == is_continued
    assert_same_weights(run / "best.ckpt", get_only_run("whole") / "best.ckpt")


def test_run_with_confounders_is_repeated():
    run_cli("fit", *CONTINUATION, "--trainer.max_epochs=1", "--data.confounder_columns=[question]")
    assert read_config(get_only_run() / "refit")["init_from"] is None


@pytest.mark.parametrize("options", [REFIT, CONTINUATION])
def test_refit_of_a_fine_tuned_run_keeps_the_earlier_stage(options):
    run_cli("fit", *options, "--refit=false", "--trainer.max_epochs=1", "--trainer.default_root_dir=earlier")
    run_cli("fit", *options, "--trainer.max_epochs=1", "--init_from", get_only_run("earlier") / "best.ckpt")
    stages = Checkpoint.open(get_only_run() / "best.ckpt").load_provenance().stages
    assert [stage.is_refit for stage in stages] == [False, True]


def test_refit_option_replaces_the_best_checkpoint_and_keeps_the_selected_one():
    run_cli("fit", *REFIT)
    run = get_only_run()
    assert_same_weights(run / "best.ckpt", refit(run / "selected.ckpt", "separate") / "best.ckpt")
    assert sorted(path.name for path in run.rglob("*.ckpt")) == ["best.ckpt", "last.ckpt", "selected.ckpt"]
    for command in ("validate", "test"):
        run_cli(command, "--ckpt_path", run / "best.ckpt")
    assert read_json(run / "validation_metrics.json")["checkpoint"] == "selected.ckpt"
    metrics = read_json(run / "metrics.json")
    assert (
        metrics["checkpoint"] == "best.ckpt" and metrics["question_only_accuracy"] and metrics["coverage"]["answered"]
    )
    shutil.copy(run / "best.ckpt", "alone.ckpt")
    assert "overlap" in run_cli_expecting_error("validate", *SMALL, "--ckpt_path", "alone.ckpt")


def test_a_run_resumes_in_either_stage_of_its_refit(monkeypatch):
    run_cli("fit", *REFIT, "--trainer.default_root_dir=whole")
    run_cli("fit", *REFIT, "--trainer.max_steps=4")
    run = get_only_run()
    assert not (run / "selected.ckpt").exists()
    interrupt_refit(monkeypatch, "--ckpt_path", run / "last.ckpt", "--trainer.max_steps=-1")
    assert_same_weights(run / "best.ckpt", run / "selected.ckpt")
    for _ in range(2):
        run_cli("fit", "--ckpt_path", run / "last.ckpt")
        assert_same_weights(run / "best.ckpt", get_only_run("whole") / "best.ckpt")


@pytest.mark.parametrize("freeze_text", [False, True])
def test_refit_option_runs_on_two_ranks(freeze_text):
    wait_for_process(
        start_process("fit", *CONTINUATION, f"--model.encoders.freeze_text={freeze_text}", "--trainer.devices=2")
    )
    assert Checkpoint.open(get_only_run() / "best.ckpt").load_provenance().stages[-1].is_refit


@pytest.mark.parametrize(
    ("steps", "epochs", "expected"), [(60, "null", 20), (1, "null", 12), (9999, "null", 60), (60, 2, 2)]
)
def test_training_steps_set_the_epoch_count_unless_it_is_given(steps, epochs, expected):
    experiment = DCICLI("fit", [*SMALL, f"--training_steps={steps}", f"--trainer.max_epochs={epochs}"])
    assert experiment.settings["trainer"]["max_epochs"] == experiment.create_trainer(Path()).max_epochs == expected


def test_frozen_weights_are_stored_once_until_training_ends(monkeypatch):
    with monkeypatch.context() as patch:
        # As if the process had been killed.
        patch.setattr(RunCheckpoint, "on_train_end", lambda *_: None)
        run_cli("fit", *REFIT, "--trainer.max_steps=4")
    run = get_only_run()
    assert not any(key.startswith("model.vision") for key in load_weights(run / "last.ckpt"))
    run_cli("test", "--ckpt_path", run / "best.ckpt")
    assert "requires frozen-" in run_cli_expecting_error(
        "test", *SMALL, "--ckpt_path", shutil.copy(run / "best.ckpt", ".")
    )
    run_cli("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps=-1")
    assert not list(run.rglob("frozen-*"))
    assert all(any(key.startswith("model.vision") for key in load_weights(path)) for path in run.glob("*.ckpt"))
