from pathlib import Path

import pytest
from generated_predictions import create_record, create_yes_no_predictions
from helpers import read_json, read_jsonl

from dci_lightning import UserError
from dci_lightning.evaluation.predictions import format_predictions, read_predictions
from dci_lightning.evaluation.terminal import format_scores
from dci_lightning.utils.files import compute_hash

FORMAT_1_RUN = Path(__file__).parents[2] / "fixtures" / "format_1" / "run"


def test_a_file_gives_the_same_scores_and_names_no_patient():
    records, texts, probabilities = predictions = create_yes_no_predictions(0)
    records[0] = create_record(
        0, "a\u2028b", question_type="t", subset="s", choices=("a\u2028b", "c"), patient="patient-0"
    )
    outputs = [{"prediction": text, "yes_probability": p} for text, p in zip(texts, probabilities, strict=True)]
    Path("p.jsonl").write_text(contents := format_predictions(records, outputs))
    assert read_predictions(Path("p.jsonl")).compute_scores() == predictions.compute_scores()
    assert "patient" not in contents and compute_hash("patient-0") not in contents


def test_a_cluster_has_the_same_name_in_every_fold():
    records = [create_record(index, patient="p") for index in range(2)]
    Path("p.jsonl").write_text("".join(format_predictions([r], [{"prediction": "no"}], records) for r in records))
    assert [row["cluster"] for row in read_jsonl("p.jsonl")] == [records[0].image_hash] * 2


def test_format_1_gives_the_recorded_accuracy():
    scores = read_predictions(FORMAT_1_RUN / "predictions.jsonl").compute_scores()
    assert scores["accuracy"] == read_json(FORMAT_1_RUN / "metrics.json")["accuracy"]
    assert scores["clusters"]["overall"] == 4


@pytest.mark.parametrize("line", ["{", "[]", '{"id": "1"}'])
def test_a_malformed_line_is_named(line):
    Path("p.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match="line 2"):
        read_predictions(Path("p.jsonl"))


def test_scores_fit_a_terminal_and_have_no_control_characters():
    predictions = create_yes_no_predictions(0)
    for record in predictions.records[:20]:
        record.metadata["note"] = "\x1b[2J" + "x" * 35
    text = format_scores(predictions.compute_scores())
    assert "\x1b" not in text and "AUROC" in text and "token F1" not in text
    assert max(map(len, text.splitlines())) <= 100
