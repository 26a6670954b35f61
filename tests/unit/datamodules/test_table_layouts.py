"""The layouts in which other medical VQA data sets are published."""

import base64

import generated
import pandas as pd
import pytest
from generated_tables import create_rows, create_table
from helpers import TINY, get_only_run, read_jsonl, run_cli

from dci_lightning.datamodules import Table
from dci_lightning.utils.errors import UserError


def read_records(directory, contents, name="t.csv", **settings):
    return create_table(directory, contents, name, **settings).get_records("predict")


def test_imageclef_files_load_through_the_command_line(tmp_path):
    create_rows(tmp_path / "Train_images", 12)
    train_text = "".join(f"{index}|which organ, if any?|lung\n" for index in range(10))
    generated.write_file(tmp_path / "train.txt", train_text.encode())
    generated.write_file(tmp_path / "test.txt", b"10|organ|which organ?|heart#lung\n11|organ|which organ?|heart\n")
    options = ["--config=experiments/table.yaml", *TINY, "--data.train_table=train.txt", "--data.test_table=test.txt"]
    run_cli("fit", *options, "--data.columns={image: 1, question: -2, answer: -1}", "--data.answer_separator=hash")
    run_cli("test", f"--ckpt_path={get_only_run() / 'best.ckpt'}")
    lines = read_jsonl(get_only_run() / "predictions.jsonl")
    assert [(line["question"], line["answer"]) for line in lines] == [("which organ?", "heart")] * 2


def test_opt_outs_are_kept_in_the_run_configuration(tmp_path):
    create_table(tmp_path, create_rows(tmp_path, case=lambda index: index // 3, answer=lambda _: "a#b"))
    options = ["--data.table=t.csv", "--data.columns={patient: null}", "--data.answer_separator=none"]
    run_cli("fit", "--config=experiments/table.yaml", *TINY, *options)
    run_cli("test", f"--ckpt_path={get_only_run() / 'best.ckpt'}")
    assert [line["answer"] for line in read_jsonl(get_only_run() / "predictions.jsonl")] == ["a#b"] * 5


def test_file_without_header_asks_for_positions(tmp_path):
    with pytest.raises(UserError, match="no header row, give positions"):
        read_records(tmp_path, "0.png|mass?|yes\n", "t.txt")


def test_hash_in_an_answer_must_be_declared(tmp_path):
    rows = create_rows(tmp_path, 2, answer=["lung#heart", "rib #5"].__getitem__)
    with pytest.raises(UserError, match=r"  row 2: the answer contains #; use --data.answer_separator"):
        read_records(tmp_path, rows)
    assert read_records(tmp_path, rows, answer_separator="#")[0].accepted_answers == ("lung", "heart")
    assert read_records(tmp_path, rows, answer_separator="none")[0].accepted_answers == ("lung#heart",)


def test_image_without_extension_is_found_unless_ambiguous(tmp_path):
    generated.write_file(tmp_path / "Fig.1.jpg", generated.encode_image(0))
    rows = [{"img_id": "Fig.1", "question": "Mass?", "answer": "yes"}]
    assert read_records(tmp_path, rows)[0].image.name == "Fig.1.jpg"
    generated.write_file(tmp_path / "Fig.1.png", generated.encode_image(1, "PNG"))
    with pytest.raises(UserError, match="matches several files"):
        read_records(tmp_path, rows)


def test_urls_are_matched_to_local_files(tmp_path):
    for directory in "ab":
        rows = create_rows(tmp_path / directory, 1)

    def resolve_urls(*paths):
        url_rows = [rows[0] | {"image": f"https://images.example/{path}?size=full"} for path in paths]
        return [record.image for record in read_records(tmp_path, url_rows)]

    assert resolve_urls("b/0.png", "a/0.png") == [tmp_path / "b" / "0.png", tmp_path / "a" / "0.png"]
    with pytest.raises(UserError, match="URLs are not fetched"):
        resolve_urls("a/1.png")
    with pytest.raises(UserError, match="different image URLs match"):
        resolve_urls("x/a/0.png", "y/a/0.png")


@pytest.mark.parametrize("name", ["t.json", "t.csv"])
def test_list_answers(tmp_path, name):
    rows = create_rows(tmp_path, 3, answer=[["yes"], ["lung", "heart"], []].__getitem__)
    rows = [{"image_path": row.pop("image"), **row} for row in rows]
    assert read_records(tmp_path, rows[:1], name)[0].answer == "yes"
    with pytest.raises(UserError, match=r"--data.answer_lists"):
        read_records(tmp_path, rows, name)
    assert [r.answer for r in read_records(tmp_path, rows, name, answer_lists="set")] == ["yes", "heart, lung", "none"]
    assert read_records(tmp_path, rows, name, answer_lists="alternatives")[1].accepted_answers == ("lung", "heart")


@pytest.mark.parametrize(
    "cells",
    [
        {"Choice A": " A: left ", "Choice B": " B:right ", "Choice C": "", "Answer": "B"},
        {"Answer": "on the right", "Choice A": " A:left", "Choice B": " B:right", "Answer_label": "B"},
        {"option_A": "left", "option_B": "right", "gt_answer": "Right."},
        {"A": "left", "B": "right", "answer": "(b)"},
        {"choices": ["A. left", "B. right"], "answer": "B. right"},
    ],
)
@pytest.mark.parametrize("name", ["t.json", "t.csv"])
def test_choices_are_read_as_text(tmp_path, cells, name):
    create_rows(tmp_path, 1)
    (record,) = read_records(tmp_path, [{"Figure_path": "0.png", "Question": "Side?", **cells}], name)
    assert (record.answer, record.choices, record.answer_type) == ("right", ("left", "right"), "closed")


def test_choice_text_that_resembles_a_letter_or_label(tmp_path):
    rows = create_rows(
        tmp_path, 2, a=["B", "A. fumigatus"].__getitem__, b=["A", "Mucor"].__getitem__, answer=lambda _: "A"
    )
    assert [record.answer for record in read_records(tmp_path, rows)] == ["B", "A. fumigatus"]
    rows[1]["answer"] = "C"
    with pytest.raises(UserError, match="row 3: the answer is neither the letter nor the text of a choice"):
        read_records(tmp_path, rows)
    assert read_records(tmp_path, rows, columns={"choices": None})[1].choices == ()


@pytest.mark.parametrize("column", ["conversations", "conversatons"])
def test_conversation_gives_one_record_for_each_question(tmp_path, column):
    create_rows(tmp_path, 1)
    texts = ["<image>\nMass?", "yes", "Side?\n<image>", "left"]
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    records = read_records(tmp_path, [{"id": "a", "image": "0.png", column: turns}], "t.json")
    assert [(r.id, r.question, r.answer) for r in records] == [("a-1", "Mass?", "yes"), ("a-2", "Side?", "left")]
    with pytest.raises(UserError, match="row 1: the conversation must alternate"):
        read_records(tmp_path, [{"image": "0.png", column: turns[1:]}], "t.json")


def test_base64_images_and_index_references(tmp_path):
    # Larger than the csv module's default cell limit.
    image_bytes = generated.encode_image(0, "PNG") + bytes(200_000)
    encoded = base64.b64encode(image_bytes).decode()
    cells = ["1", encoded, f"data:image/png;base64,{encoded}"]
    rows = [{"index": index, "image": cell, "question": "Mass?", "answer": "no"} for index, cell in enumerate(cells)]
    assert [record.image.read_bytes() for record in read_records(tmp_path, rows, "t.tsv")] == [image_bytes] * 3


@pytest.mark.parametrize("template", ["image\tquestion\tanswer\n{}!\tMass?\tno", "{}\tMass?\tno"])
def test_errors_never_print_an_embedded_image(tmp_path, template):
    encoded = base64.b64encode(generated.encode_image(0, "PNG")).decode()
    with pytest.raises(UserError) as error:
        read_records(tmp_path, template.format(encoded), "t.tsv")
    assert encoded[:12].lower() not in str(error.value).lower()


@pytest.mark.parametrize(("name", "expected_splits"), [("raw", ["train", "val", "test"]), ("test", ["test"])])
def test_single_hub_split_is_undivided_unless_it_is_a_test_set(tmp_path, name, expected_splits):
    rows = create_rows(tmp_path, image=lambda index: {"bytes": generated.encode_image(index), "path": None})
    generated.write_file(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet", pd.DataFrame(rows).to_parquet())
    assert list(Table(str(tmp_path / "hub")).splits) == expected_splits
