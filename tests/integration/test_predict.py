"""`lightning predict`, on a directory and on a table."""

import csv
import shutil
from pathlib import Path

import generated
import pytest
from helpers import read_jsonl, run_cli, run_cli_expecting_error

from dci_lightning.inference.predictor import Predictor


@pytest.fixture
def tested(trained):
    """Three lines of the run's predictions that share a question. Their images are copied to `scans`."""
    lines = read_jsonl(trained / "predictions.jsonl")
    lines = [line for line in lines if line["question"] == lines[0]["question"]][:3]
    Path("scans").mkdir()
    for index, line in enumerate(lines):
        shutil.copy(line["image"], f"scans/{index}.png")
    return lines


@pytest.fixture
def command(trained):
    return ["predict", "--ckpt_path", shutil.copy(trained / "best.ckpt", "model.ckpt"), "--images=scans"]


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_an_unreadable_file_fails_the_command_and_the_rest_are_answered_as_in_test(command, tested):
    Path("scans/0_truncated.png").write_bytes(Path("scans/0.png").read_bytes()[:100])
    error = run_cli_expecting_error(*command, "--question", tested[0]["question"], "--abstain=false")
    assert "1 problem(s)" in error and "0_truncated.png is damaged" in error
    rows, lines = read_csv("predict-0/predictions.csv"), read_jsonl("predict-0/predictions.jsonl")
    assert [row["prediction"] for row in rows] == [line["prediction"] for line in lines]
    assert "is damaged" in (failed := rows.pop(1))["error"] and not failed["prediction"]
    for row, line in zip(rows, tested, strict=True):
        assert (row["prediction"], row["error"]) == (line["prediction"], "")
        assert float(row["confidence"]) == pytest.approx(line["confidence"], abs=1e-4)


def test_questions_stay_text_and_earlier_output_is_kept(command, tested, capsys):
    Path("scans/notes.txt").touch()
    for _ in range(2):
        output = run_cli(*command, "--question==1+1", "--question=[肺]", "--output=out")
    assert "Answered 0 of 6 questions" in output
    assert "not images: notes.txt\nAnswering about 3 image(s)" in capsys.readouterr().err
    assert [row["question"] for row in read_csv("out/predictions.csv")] == ["'=1+1", "[肺]"] * 3
    lines = read_jsonl("out/predict-0/predictions.jsonl")
    assert [(line["id"], line["question"]) for line in lines[2:4]] == [("3", "=1+1"), ("4", "[肺]")]


def test_an_interrupt_keeps_the_answers_so_far(command, tested, monkeypatch):
    ask_many = Predictor.ask_many

    def interrupt_second_call(*args):
        if Path("predict-0").exists():
            raise KeyboardInterrupt
        return ask_many(*args)

    monkeypatch.setattr(Predictor, "ask_many", interrupt_second_call)
    with pytest.raises(SystemExit, match="130"):
        run_cli(*command, "--question", tested[0]["question"])
    assert len(read_csv("predict-0/predictions.csv")) == 1


def test_invalid_input_gets_one_error_and_no_output(command):
    assert "does not exist" in run_cli_expecting_error(*command, "--question=What?")
    Path("scans").mkdir()
    assert "has no image files" in run_cli_expecting_error(*command, "--question=What?")
    generated.create_image(0).save("scans/0.png")
    assert "question is empty" in run_cli_expecting_error(*command, "--question= ")
    assert not Path("predict-0").exists()


def test_a_table_gets_csv_and_progress_too(command, tested, tmp_path, capsys):
    table = generated.write_table(tmp_path, [{"image": line["image"], "question": line["question"]} for line in tested])
    run_cli(*command[:-1], "--data.table", table, "--abstain=false")
    assert [row["prediction"] for row in read_csv("predict-0/predictions.csv")] == [x["prediction"] for x in tested]
    assert "answering 3 questions..." in capsys.readouterr().err
