"""The runs, export and sweep that release 0.2.0 wrote still open, test and resume."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_predictions, read_json, read_jsonl, read_point_estimates, run_cli

import dci_lightning
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.sweeps.report import write_report

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_2"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("command", "prefix"), [("test", ""), ("validate", "validation_")])
def test_recorded_predictions_are_reproduced(command, prefix):
    run_cli(command, "--ckpt_path=run/best.ckpt", "--output=new")
    assert_same_predictions(f"new/{prefix}predictions.jsonl", f"run/{prefix}predictions.jsonl")
    actual, expected = (read_json(f"{directory}/{prefix}metrics.json") for directory in ("new", "run"))
    assert all(actual[name] == expected[name] for name in ("checkpoint", "epoch", "scored_rows", "overlap"))


@pytest.mark.parametrize("path", ["run/best.ckpt", "export"])
def test_ask_gives_the_recorded_answers(path):
    predictor = dci_lightning.load(path, abstain=False)
    for line in read_jsonl("run/predictions.jsonl"):
        answer = predictor.ask(Path("data", Path(line["image"]).name), line["question"])
        assert (answer.answer, answer.confidence) == (line["prediction"], pytest.approx(line["confidence"], abs=1e-4))


def test_audit_gives_the_recorded_results():
    run_cli("audit", "--ckpt_path=run/best.ckpt", "--output=new")
    actual, expected = read_json("new/audit.json"), read_json("run/audit.json")
    for section in ("accuracy", "answers", "calibration", "instrument", "faithfulness"):
        assert {name: actual[section][name] for name in expected[section]} == pytest.approx(expected[section], abs=0.01)


def test_resuming_gives_the_releases_result_and_then_refits():
    run_cli("fit", "--ckpt_path=interrupted/last.ckpt")
    run_cli("test", "--ckpt_path=interrupted/selected.ckpt")
    assert_same_predictions("interrupted/predictions.jsonl", "expected/resumed_selected_predictions.jsonl")
    assert Checkpoint.open("interrupted/best.ckpt").load_provenance().stages[-1].is_refit


def test_the_sweep_reports_its_recorded_accuracies():
    Path("sweep/results.csv").unlink()
    write_report(Path("sweep"))
    assert read_point_estimates("sweep/results.csv") == read_point_estimates(FIXTURES / "sweep/results.csv")


def test_only_the_sweeps_variant_whose_mechanisms_changed_reruns():
    output = run_cli(
        "ablate",
        "--table=data/questions.csv",
        "--overlay=tiny.yaml",
        "--rows=baseline full group_dro",
        "--seeds=1",
        "--out=sweep",
    )
    assert "2 finished, 1 to do.\n  table full seed 0" in output
