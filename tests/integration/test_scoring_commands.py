"""`lightning splits`, `score` and `compare`, and the metrics of `test`."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import generated
import pandas as pd
import pytest
from helpers import (
    SMALL,
    get_only_run,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)

from dci_lightning.callbacks import Refit
from dci_lightning.datamodules import Phantom
from dci_lightning.evaluation.result_files import format_jsonl
from dci_lightning.models.fusion.model import DCI
from dci_lightning.training import evaluate

DATA = ["--data.table", "table.csv", "--data.group_columns", "[site]"]
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture
def questions(monkeypatch):
    """Write a table of 40 patients with two images each, export its splits, and return the test questions."""
    monkeypatch.setattr(DCI, "__init__", lambda *args: pytest.fail("a model was built"))
    rows = []
    for index in range(80):
        generated.create_image(index).save(f"{index}.png")
        common = {"image": f"{index}.png", "patient": f"MRN{index // 2}", "site": "AB"[index % 2], "note": "SECRET"}
        rows.append(common | {"question": "Is it bright?", "answer": ("yes", "no")[index % 3 == 0]})
        rows.append(common | {"question": "Which sequence?", "answer": "T2-weighted"})
    pd.DataFrame(rows).to_csv("table.csv", index=False)
    run_cli("splits", *DATA, "--output=splits")
    return read_jsonl("splits/test.jsonl")


def write_predictions(name, questions, prediction=None):
    rows = [{"id": row["id"], "prediction": row["answer"] if prediction is None else prediction} for row in questions]
    Path(name).write_text(format_jsonl(rows))
    return name


def test_splits_are_exported_and_never_overwritten(questions):
    assert all(Path(row["image"]).is_absolute() and Path(row["image"]).is_file() for row in questions)
    assert sum(len(read_jsonl(path)) for path in Path("splits").iterdir()) == 160
    run_cli("splits", *DATA, "--output=splits")
    assert "other contents" in run_cli_expecting_error("splits", *DATA, "--data.split_seed=1", "--output=splits")
    assert read_jsonl("splits/test.jsonl") == questions


def test_formats_and_row_order_do_not_affect_the_scores(questions):
    table = pd.DataFrame({"id": row["id"], "prediction": row["answer"].replace("-", " ")} for row in questions[::-1])
    table.loc[1, "prediction"] = None
    table.astype({"id": float}).to_csv("p.csv", index=False, sep=";")
    table.astype({"id": int}).to_excel("p.xlsx", index=False)
    table.rename(columns={"id": "question_id", "prediction": "text"}).to_json("p.jsonl", orient="records", lines=True)
    for name in ("p.csv", "p.xlsx", "p.jsonl", "out/predictions.jsonl"):
        assert "1 prediction(s) are empty" in run_cli("score", *DATA, "--predictions", name, "--output=out")
        metrics = read_json("out/metrics.json")
        assert (metrics["accuracy"]["overall"], metrics["normalized_accuracy"]["overall"]) == (1500 / 32, 3100 / 32)
        assert metrics["clusters"]["overall"] == 8 and metrics["worst_groups"]["site"]["group"] == "site/B"


def test_mixed_field_names_missing_scores_and_truncated_text_are_read(questions):
    rows = read_jsonl(write_predictions("p.jsonl", questions))
    rows[0] |= {"prediction": "\ud83d", "yes_probability": "NA"}
    rows[1] = {"question_id": rows[1]["id"], "text": rows[1]["prediction"]}
    Path("p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_cli("score", *DATA, "--predictions=p.jsonl", "--output=out")
    assert read_json("out/metrics.json")["accuracy"]["overall"] == 3100 / 32
    assert read_jsonl("out/predictions.jsonl")[0]["prediction"] == "\ud83d"


def test_id_problems_are_one_error(questions):
    write_predictions("p.jsonl", [*questions[7:], questions[8], {"id": "x", "answer": "no"}])
    message = run_cli_expecting_error("score", *DATA, "--predictions=p.jsonl", "--output=out")
    assert all(text in message for text in ("7 missing", "and 2 more", "1 unknown id(s): 'x'", "1 duplicate"))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("field", "value"), [("yes_probability", 70), ("question", "Other?"), ("prediction", ["a", "b"])]
)
def test_an_invalid_cell_is_named(questions, field, value):
    rows = read_jsonl(write_predictions("p.jsonl", questions))
    rows[2][field] = value
    Path("p.jsonl").write_text(format_jsonl(rows))
    message = run_cli_expecting_error("score", *DATA, "--predictions=p.jsonl", "--output=out")
    assert "row 3" in message and field in message


@pytest.mark.parametrize(("split", "files"), [("val", ["val"]), ("all", ["train", "val", "test"])])
def test_other_splits_are_scored(questions, split, files):
    rows = [row for name in files for row in read_jsonl(f"splits/{name}.jsonl")]
    run_cli("score", *DATA, "--predictions", write_predictions("p.jsonl", rows), "--split", split, "--output=out")
    metrics = read_json("out/metrics.json")
    assert (metrics["split"], metrics["questions"]["overall"], metrics["accuracy"]["overall"]) == (
        split,
        len(rows),
        100,
    )


def test_compare_gives_the_same_differences_from_files_and_from_the_data(questions):
    exact, empty = write_predictions("exact.jsonl", questions), write_predictions("empty.jsonl", questions, "")
    assert "No input has reference answers" in run_cli_expecting_error("compare", empty, exact)
    run_cli("score", *DATA, "--predictions", exact, "--output=scored")
    output = run_cli("compare", empty, "scored", empty, "--output=first")
    # With 8 patients, the Clopper-Pearson bound on the share of unseen outcomes is 37%.
    assert "+100.0 (+26.6 to +100.0)" in output and "+0.0 (-36.7 to +36.7) †" in output and "site/B" in output
    run_cli("compare", *DATA, empty, "scored", empty, "--output=second")
    assert read_json("first/comparison.json") == read_json("second/comparison.json")
    assert "<dt>†</dt>" in Path("first/report.html").read_text()
    for path in (path for name in ("splits", "scored", "first") for path in Path(name).iterdir()):
        if path.suffix not in (".pdf", ".png"):
            text = re.sub(r"base64,[^\"]*", "", path.read_text())
            assert "mrn" not in text.lower() and "SECRET" not in text


@pytest.mark.parametrize(
    ("field", "cause"),
    [("id", "1 unknown"), ("image_hash", "another image"), ("question", "the question"), ("answer", "answers")],
)
def test_compare_refuses_other_questions(field, cause):
    rows = read_jsonl(FORMAT_1 / "run" / "predictions.jsonl")
    rows[3][field] = "other"
    Path("other.jsonl").write_text(format_jsonl(rows))
    assert cause in run_cli_expecting_error("compare", FORMAT_1 / "run", "other.jsonl")


def test_compare_names_the_next_step_for_an_untested_run():
    shutil.copytree(FORMAT_1 / "run", "run", ignore=shutil.ignore_patterns("predictions.jsonl"))
    assert "lightning test --ckpt_path run/best.ckpt" in run_cli_expecting_error("compare", FORMAT_1 / "run", "run")


def test_compare_does_not_import_torch():
    pd.DataFrame(read_jsonl(FORMAT_1 / "run" / "predictions.jsonl"))[["id", "prediction"]].to_csv("p.csv", index=False)
    args = json.dumps(["compare", str(FORMAT_1 / "run"), "p.csv", "--output=out"])
    code = f"import sys; from dci_lightning.cli import main; main({args}); assert 'torch' not in sys.modules"
    assert "Model 2 minus model 1" in wait_for_process(start_process("-c", code, program=[sys.executable]))


def test_score_reproduces_the_metrics_of_test(trained):
    run_cli(
        "score", "--ckpt_path", trained / "best.ckpt", "--predictions", trained / "predictions.jsonl", "--output=out"
    )
    actual, expected = read_json("out/metrics.json"), read_json(trained / "metrics.json")
    shared = actual.keys() - {"predictions", "empty_predictions"}
    assert expected["auroc"] and {name: actual[name] for name in shared} == {name: expected[name] for name in shared}


def test_test_says_when_the_question_only_baseline_is_not_beaten(trained, monkeypatch):
    monkeypatch.setattr(evaluate, "predict_question_only", lambda train, test: [record.answer for record in test])
    assert "does not beat the question-only" in run_cli("test", "--ckpt_path", trained / "best.ckpt", "--output=own")
    assert read_json("own/metrics.json")["question_only_accuracy"] == 100
    other_data = ["--data.images=16", "--data.allow_overlap=true", "--output=other"]
    assert "question-only" not in run_cli("test", "--ckpt_path", trained / "best.ckpt", *other_data)
    assert read_json("other/metrics.json")["question_only_accuracy"] is None


def test_findings_are_reported_alike_by_test_validate_score_and_compare(trained, monkeypatch):
    get_records = Phantom.get_records

    def get_records_with_findings(data, split):
        for record in (records := get_records(data, split)):
            record.finding = "marker" if record.answer in ("yes", "no") else ""
            record.metadata = {"site": "AB"[int(record.image_hash, 16) % 2]}
        return records

    monkeypatch.setattr(Phantom, "get_records", get_records_with_findings)
    checkpoint = ["--ckpt_path", trained / "best.ckpt"]
    for command in ("test", "validate"):
        assert "Accuracy balanced over site and label" in run_cli(command, *checkpoint, "--output=own")
    assert Path("own/validation_roc.png").is_file()
    assert "marker, by site" in run_cli("score", *checkpoint, "--predictions=own/predictions.jsonl", "--output=scored")
    assert Path("scored/roc.png").read_bytes() == Path("own/roc.png").read_bytes()
    run_cli("compare", "own", "scored", "--output=compared")
    assert "marker, by site" in Path("compared/report.md").read_text()
    expected = read_json("own/metrics.json")
    for actual in (read_json("scored/metrics.json"), *read_json("compared/comparison.json")["models"]):
        assert all(actual[name] == expected[name] for name in ("findings", "finding_means", "label_groups"))


@pytest.mark.parametrize("is_stopped_in_refit", [True, False])
def test_an_unfinished_refit_is_reported_with_the_command_that_completes_it(is_stopped_in_refit, monkeypatch):
    options = ["--refit=true", "--trainer.max_epochs=2", f"--trainer.max_steps={-1 if is_stopped_in_refit else 1}"]
    with monkeypatch.context() as patch:
        patch.setattr(Refit, "on_train_batch_end", lambda _, trainer, *args: setattr(trainer, "should_stop", True))
        run_cli("fit", *SMALL, *options)
    run = get_only_run()
    command = run_cli("test", "--ckpt_path", run / "best.ckpt").rpartition("To complete it: lightning ")[2]
    assert read_json(run / "metrics.json")["refit_unfinished"] is True
    run_cli(*shlex.split(command))
    assert "refit has not finished" not in run_cli("test", "--ckpt_path", run / "best.ckpt")
    metrics = read_json(run / "metrics.json")
    assert metrics["refit_unfinished"] is False and not (run / "refit" / "last.ckpt").exists()
