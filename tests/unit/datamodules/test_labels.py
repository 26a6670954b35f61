"""Questions that are made from label columns."""

from collections import Counter

import pytest
from generated_tables import create_rows, create_table

from dci_lightning.data.records import merge_validation
from dci_lightning.datamodules import Combined, Phantom
from dci_lightning.utils.errors import UserError


def create_label_table(directory, cells, column="Edema", name="t.csv", image_count=24, **settings):
    rows = create_rows(directory, image_count, **{column: lambda index: cells[index % len(cells)]})
    rows = [{"image": row["image"], column: row[column]} for row in rows]
    return create_table(directory, rows, name, **{"label_columns": [column], "vary_wording": False} | settings)


def get_questions(table, image_index):
    records = [r for records in table.splits.values() for r in records if r.image.stem == str(image_index)]
    return {record.finding: (record.question, record.answer) for record in records}


@pytest.mark.parametrize(
    "cells", [["1", "0", ""], ["1.0", "0.0", "NaN"], ["1,0", "0,0", " "], ["TRUE", "False", "NA"], ["Y", "no", ""]]
)
def test_binary_column_gives_yes_or_no_and_skips_empty_cells(tmp_path, cells):
    table = create_label_table(tmp_path, cells)
    expected = [{"Edema": ("Is there edema?", "yes")}, {"Edema": ("Is there edema?", "no")}, {}]
    assert [get_questions(table, index) for index in range(3)] == expected
    assert len(table.get_records("predict")) == 24


@pytest.mark.parametrize(("policy", "expected"), [("ignore", []), ("yes", ["yes"]), ("no", ["no"]), (False, ["no"])])
def test_uncertain_label_requires_a_policy(tmp_path, policy, expected):
    with pytest.raises(UserError, match=r"row 4.*uncertain_labels"):
        create_label_table(tmp_path, ["1", "0", "-1.0"]).get_records("train")
    table = create_label_table(tmp_path, ["1", "0", "-1.0"], uncertain_labels=policy)
    assert [answer for _, answer in get_questions(table, 2).values()] == expected


@pytest.mark.parametrize(
    ("cells", "expected"), [(["mel", "nv", "mel", " MEL"], ["mel", "nv", "mel", "mel"]), (["0", "1.0", "2"], [*"012"])]
)
def test_category_column_gives_one_open_question(tmp_path, cells, expected):
    table = create_label_table(tmp_path, cells, "dx")
    questions = [get_questions(table, index) for index in range(len(cells))]
    assert questions == [{"dx": ("What is the diagnosis?", answer)} for answer in expected]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("t.csv", ["Mass | Pleural_Effusion", "No Finding", "Mass", "", "pleural effusion|Mass", "Pleural_Effusion"]),
        ("t.json", [["Mass", "Pleural_Effusion"], ["No Finding"], ["Mass"], None]),
    ],
)
def test_list_column_asks_about_every_finding(tmp_path, name, cells):
    table = create_label_table(tmp_path, cells, "labels", name, label_separator="|")
    assert get_questions(table, 2) == {
        "Mass": ("Is there mass?", "yes"),
        "any finding": ("Is there any finding?", "yes"),
        "Pleural_Effusion": ("Is there pleural effusion?", "no"),
    }
    assert [answer for _, answer in get_questions(table, 1).values()] == ["no"] * 3
    assert not get_questions(table, 3)


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["1", "0", "?"], {}, r"mixes yes/no labels with categories: row 4 \('\?'\)"),
        (["1", "", "?"], {}, "mixes yes/no labels with categories"),
        (["1", "\N{MINUS SIGN}1"], {}, "uncertain_labels"),
        (["a", "b", "-1"], {"uncertain_labels": "yes"}, "mixes yes/no labels with categories"),
        (["a|b", "a"], {}, "label_separator"),
        ([""], {}, "empty in every row"),
        (["1", "0"], {"label_columns": ["Oedema"]}, "no column oedema"),
        (["1", "0"], {"question_templates": {"Oedema": "Any?"}}, "names oedema, but the labels are Edema"),
        (["1", "0"], {"label_columns": None, "label_separator": "|"}, "require --data.label_columns"),
        (["a|b"], {"label_separator": "|", "question_templates": {"a": "Any?", "b": "Any?"}}, "Several labels"),
    ],
)
def test_ambiguous_labels_are_refused(tmp_path, cells, settings, message):
    with pytest.raises(UserError, match=message):
        create_label_table(tmp_path, cells, **settings).get_records("train")


def test_summary_names_a_label_without_negatives(tmp_path, summary):
    assert "only one answer (an empty cell is not a no): Edema" in summary(create_label_table(tmp_path, ["1", ""]))


def test_only_training_is_reworded_and_a_negation_inverts_the_answer(tmp_path):
    settings = {"cells": ["1", "0"], "image_count": 120, "vary_wording": True}
    splits = create_label_table(tmp_path, **settings).splits
    records = [record for records in splits.values() for record in records]
    assert len(records) == 120
    assert all(((r.answer == "yes") != r.is_negated) == (int(r.image.stem) % 2 == 0) for r in records)
    assert {record.question for record in splits["val"] + splits["test"]} == {"Is there edema?"}
    negations = {record.question for record in records if record.is_negated}
    assert negations == {"Is there no edema?", "Is edema absent?", "Is the image free of edema?"}
    counts = Counter(record.question for record in splits["train"])
    assert len(counts) == 8 and counts.most_common(1)[0][0] == "Is there edema?"
    assert create_label_table(tmp_path, **settings, train_on_validation=True).splits == merge_validation(splits)


def test_folds_of_combined_data_are_tested_in_the_plain_wording(tmp_path):
    table = create_label_table(tmp_path, ["1", "0"], image_count=60, vary_wording=True)
    splits = Combined([table, Phantom(images=20)], folds=2, fold=1).splits
    assert {record.question for record in splits["test"] if record.finding} == {"Is there edema?"}
    assert any(record.is_negated for record in splits["train"])


def test_templates_replace_every_default_wording(tmp_path):
    templates = {"edema": ["Any fluid {0}?", "Wet lungs?"]}
    table = create_label_table(tmp_path, ["1", "0"], vary_wording=True, question_templates=templates)
    assert {record.question for record in table.get_records("train")} == {"Any fluid {0}?", "Wet lungs?"}
    assert {record.question for record in table.get_records("test")} == {"Any fluid {0}?"}
