import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from generated_predictions import create_record
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning import UserError
from dci_lightning.datamodules import SLAKE, VQARAD
from dci_lightning.datamodules.readers.prediction_files import read_prediction_file
from dci_lightning.datamodules.readers.prediction_joins import join_rows
from dci_lightning.evaluation.result_files import format_jsonl

QUESTIONS = ["Which organ?", "Which side?", "Which organ?", "Is there a mass?", "Is there a mass on the left?"]
ANSWERS = ["liver", "left", "lung", "yes", "no"]
RECORDS = [
    replace(create_record(500 + index, answer, question=question), image=Path(f"/data/case{index}/source.jpg"))
    for index, (question, answer) in enumerate(zip(QUESTIONS, ANSWERS, strict=True))
]
SUFFIX = "\nAnswer briefly."
# By file name, the row that each program writes.
LAYOUTS = {
    "llava.jsonl": lambda i, r: {"question_id": r.id, "prompt": r.question, "text": r.answer, "metadata": {}},
    "lmms_eval.jsonl": lambda i, r: {"doc_id": i, "input": r.question + SUFFIX, "filtered_resps": r.answer},
    "older_lmms_eval.jsonl": lambda i, r: {"doc_id": i, "doc": {"question": r.question}, "filtered_resps": [r.answer]},
    "vlmevalkit.xlsx": lambda i, r: {"index": i, "question": r.question, "answer": "A", "prediction": r.answer},
    "medevalkit.json": lambda i, r: {"question": r.question.lower(), "answer": r.answer, "response": r.answer},
    "other_numbering.csv": lambda i, r: {"qid": 501 + i, "question": r.question, "answer_pred": r.answer},
}


def write_rows(name, rows):
    path, table = Path(name), pd.DataFrame(rows)
    if path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    else:
        path.write_text(
            {".csv": table.to_csv(index=False), ".json": json.dumps(rows)}.get(path.suffix, format_jsonl(rows))
        )
    return path


def read_texts(path, records=RECORDS, columns=None):
    return join_rows(records, read_prediction_file(path, columns), path, "the data").extract_answers().texts


def load_texts(rows, name="p.jsonl", records=RECORDS, columns=None):
    return read_texts(write_rows(name, rows), records, columns)


def create_rows(name, records=RECORDS):
    return [LAYOUTS[name](*item) for item in enumerate(records)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_programs_file_is_read(name):
    assert load_texts(create_rows(name), name) == ANSWERS


@pytest.mark.parametrize(("name", "misnamed"), [("p.json", "q.jsonl"), ("p.jsonl", "q.json")])
def test_json_is_read_under_either_suffix(name, misnamed):
    path = write_rows(name, create_rows("llava.jsonl")).rename(misnamed)
    assert read_texts(path) == ANSWERS


def test_columns_are_mapped():
    rows = [{"Key": r.id, "id": 7, "question": "Reworded?", "text": "x", "Model Output": r.answer} for r in RECORDS]
    assert load_texts(rows, columns={"id": "Key", "prediction": "Model Output", "question": None}) == ANSWERS
    for columns, cause in (({"prediction": "outptu"}, "no column outptu"), ({"reply": "text"}, "cannot map reply")):
        with pytest.raises(UserError, match=cause):
            load_texts(rows, columns=columns)
    with pytest.raises(UserError, match="--prediction_columns"):
        load_texts([{"id": 1, "output": "yes"}])


@given(st.permutations(range(len(RECORDS))))
def test_shuffled_rows_are_joined_by_position_image_or_answer(order):
    with_images = [
        {"question": r.question, "image": f"D:\\{r.image.parent.name}\\source.png", "prediction": r.answer}
        for r in RECORDS
    ]
    for rows in (with_images, create_rows("medevalkit.json"), create_rows("lmms_eval.jsonl")):
        assert load_texts([rows[index] for index in order]) == ANSWERS


def test_rows_in_another_language_are_ignored():
    rows = create_rows("medevalkit.json")
    assert load_texts([*rows, {"question": "这是CT吗?", "answer": "是", "response": "是"}]) == ANSWERS
    with pytest.raises(UserError, match=r"'Which side\?' in 0 row\(s\) instead of 1"):
        load_texts([rows[0], *rows[2:]])


def test_a_join_is_never_guessed():
    rows = [{"question": r.question, "prediction": r.answer} for r in RECORDS]
    with pytest.raises(UserError, match="2 rows with different predictions have the same question"):
        load_texts(rows[::-1])
    with pytest.raises(UserError, match="do not confirm the order"):
        load_texts([row | {"question": "Q?"} for row in rows], records=[replace(r, question="Q?") for r in RECORDS])
    with pytest.raises(UserError, match="no question column"):
        load_texts([{"prediction": answer} for answer in ANSWERS])
    with pytest.raises(UserError, match="5 unknown id"):
        load_texts([{"id": index, "prediction": answer} for index, answer in enumerate(ANSWERS)])
    with pytest.raises(UserError, match="has the question"):
        load_texts([row | {"id": RECORDS[index - 1].id} for index, row in enumerate(rows)])
    with pytest.raises(UserError, match="may be row numbers"):
        reversed_ids = [replace(record, id=str(4 - index)) for index, record in enumerate(RECORDS)]
        load_texts([{"doc_id": index, "filtered_resps": "yes"} for index in range(5)], records=reversed_ids)


def test_vlmevalkits_option_columns_and_overflow_are_read():
    records = [create_record(index, "left", choices=("left", "right")) for index in (7, 8)]
    options = {"A": "right", "B": "left", "C": None}
    rows = [
        {"index": 7, "prediction": "B", **options},
        {"index": 8, "prediction": "<think>right</thi", "prediction__xlsx_overflow_1": "nk>B", **options},
    ]
    assert load_texts(rows, "p.xlsx", records) == ["left", "left"]


@pytest.mark.slow
def test_published_files_have_their_known_figures(real_data):
    def join_file(name, data):
        path = real_data / "predictions" / name
        return join_rows(data.get_records("test"), read_prediction_file(path), path, "the data")

    scores = join_file("dimed_vqarad.json", VQARAD("published", root=str(real_data / "vqa-rad"))).compute_scores()
    figures = [scores["accuracy"]["closed"], scores["accuracy"]["overall"], scores["normalized_accuracy"]["overall"]]
    assert figures == pytest.approx([84.19, 73.39, 74.06], abs=0.005)

    records, texts, _ = join_file("llava_med_slake.jsonl", SLAKE(root=str(real_data / "slake"))).extract_answers()
    pairs = [(r.answer.lower(), text.lower()) for r, text in zip(records, texts, strict=True)]
    outcomes = [answer == text for answer, text in pairs if {answer, text} <= {"yes", "no"}]
    assert (len(outcomes), sum(outcomes)) == (316, 198)
