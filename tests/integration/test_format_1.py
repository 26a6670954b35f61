"""The run directory that the first release wrote still opens, tests and resumes."""

import shutil
from pathlib import Path

import generated
import pytest
from helpers import CPU, assert_same_predictions, get_only_run, read_json, read_jsonl, run_cli, run_cli_expecting_error
from lightning.pytorch import Trainer

import dci_lightning
from dci_lightning.datamodules import Table
from dci_lightning.module import DCIModule

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("command", "prefix"), [("test", ""), ("validate", "validation_")])
def test_recorded_predictions_are_reproduced(command, prefix):
    assert "has no image hashes" in run_cli(command, "--ckpt_path=run/best.ckpt", "--output=new")
    assert_same_predictions(f"new/{prefix}predictions.jsonl", f"run/{prefix}predictions.jsonl")
    actual, expected = (read_json(f"{directory}/{prefix}metrics.json") for directory in ("new", "run"))
    assert all(actual[name] == expected[name] for name in expected.keys() - {"format", "hardware"})


def test_ask_and_audit_give_the_recorded_results():
    predictor = dci_lightning.load("run/best.ckpt")
    for line in read_jsonl("run/predictions.jsonl"):
        answer = predictor.ask(line["image"], line["question"])
        assert (answer.answer, answer.confidence) == (line["prediction"], pytest.approx(line["confidence"], abs=1e-4))
        assert answer.abstained is None and "cannot tell" in answer.reason
    run_cli("audit", "--ckpt_path=run/best.ckpt", "--output=new")
    actual, expected = read_json("new/audit.json"), read_json("run/audit.json")
    for section in ("accuracy", "leak", "answers", "calibration", "instrument"):
        assert {name: actual[section][name] for name in expected[section]} == pytest.approx(expected[section], abs=0.01)


def test_resuming_gives_the_releases_result():
    run_cli("fit", "--ckpt_path=run/last.ckpt", "--data.table=data/questions.csv")
    run_cli("test", "--ckpt_path=run/last.ckpt", "--output=new")
    assert_same_predictions("new/predictions.jsonl", "expected/resumed_run_predictions.jsonl")
    assert read_json("new/metrics.json")["overlap"]["not_checked"] == []


def test_resuming_checks_the_settings():
    assert "data.batch_size (16, not 32)" in run_cli_expecting_error(
        "fit", "--ckpt_path=run/last.ckpt", "--data.batch_size=32"
    )


def test_a_plain_trainer_resumes_it():
    module = DCIModule(**vars(DCIModule.load_from_checkpoint("run/best.ckpt").settings))
    trainer = Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module, Table("data/questions.csv", batch_size=16), ckpt_path="run/last.ckpt")
    expected = read_jsonl("expected/resumed_run_predictions.jsonl")
    trainer.test(module, Table("data/questions.csv"))
    confidences = [module.evaluator.answers[line["id"]].confidence for line in expected]
    assert confidences == pytest.approx([line["confidence"] for line in expected], abs=1e-3)


def test_it_is_found_by_its_settings(tmp_path):
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("table: data/", f"table: {tmp_path}/data/"))
    args = ["--config=experiments/table.yaml", "--config=tiny.yaml", "--data.table=data/questions.csv"]
    run_cli("test", *args, "--trainer.default_root_dir=.", "--output=new")
    assert read_json("new/metrics.json")["run"] == "run"


def test_without_hashes_other_training_rows_are_refused_and_external_data_is_marked_unchecked():
    assert "other training rows" in run_cli_expecting_error("test", "--ckpt_path=run/best.ckpt", "--data.split_seed=1")
    Path("data/external.csv").write_text("image,question,answer,split\nscan0.png,Is the scan bright?,yes,test\n")
    run_cli("test", "--ckpt_path=run/best.ckpt", "--data.table=data/external.csv", "--output=new")
    assert "were not compared" in read_json("new/metrics.json")["overlap"]["not_checked"][0]


def test_it_can_be_fine_tuned_on_other_data(tmp_path):
    table = generated.write_table(tmp_path / "other")
    run_cli("fit", "--init_from=run/best.ckpt", "--data.table", table, "--trainer.max_epochs=1", *CPU)
    output = run_cli("test", "--ckpt_path", get_only_run() / "best.ckpt")
    assert "were not compared with questions.csv" in output
