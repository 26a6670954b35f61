import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL,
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
from dci_lightning.training.experiment import DCICLI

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
    with monkeypatch.context() as patch:
        patch.setattr(Refit, "on_train_batch_end", lambda _, trainer, *args: setattr(trainer, "should_stop", True))
        run_cli("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps=-1")
    assert_same_weights(run / "best.ckpt", run / "selected.ckpt")
    for _ in range(2):
        run_cli("fit", "--ckpt_path", run / "last.ckpt")
        assert_same_weights(run / "best.ckpt", get_only_run("whole") / "best.ckpt")


def test_refit_option_runs_on_two_ranks():
    wait_for_process(start_process("fit", *REFIT, "--trainer.devices=2"))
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
