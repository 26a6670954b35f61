"""Numeric group and confounder columns."""

from collections import Counter

import pytest
from generated_tables import create_rows, create_table

from dci_lightning.data.records import merge_validation

RANGES = ["under 30", "30 to under 40", "40 to under 50", "50 and over"]


def create_age_rows(directory, template="{}"):
    """Training ages are 20 to 59, and the others are 60 to 79."""
    splits = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
    return create_rows(directory, 60, age=lambda index: template.format(20 + index), split=splits.__getitem__)


@pytest.mark.parametrize("template", ["{}", "{}.0", "{},0", "0{}Y"])
def test_training_quartiles_are_the_edges_in_every_split(tmp_path, template):
    rows, settings = create_age_rows(tmp_path, template), {"group_columns": ["age"], "confounder_columns": ["age"]}
    rows[-2]["age"], rows[-1]["age"] = "90+", "unknown"
    splits = create_table(tmp_path, rows, **settings).splits
    assert Counter(record.confounders["age"] for record in splits["train"]) == dict.fromkeys(RANGES, 10)
    assert [record.metadata["age"] for record in splits["val"] + splits["test"]] == [RANGES[-1]] * 19 + ["unknown"]
    assert create_table(tmp_path, rows, **settings, train_on_validation=True).splits == merge_validation(splits)


def test_every_fold_has_the_same_ranges(tmp_path):
    rows = create_age_rows(tmp_path)
    for fold in (1, 2):
        splits = create_table(tmp_path, rows, group_columns=["age"], folds=2, fold=fold).splits
        assert {record.metadata["age"] for records in splits.values() for record in records} == set(RANGES)


@pytest.mark.parametrize(("column", "value_count"), [("grade", 5), ("site", 20), ("scanner_id", 20)])
def test_numeric_codes_stay_categories(tmp_path, column, value_count):
    rows = create_rows(tmp_path, 60, **{column: lambda index: index % value_count})
    splits = create_table(tmp_path, rows, group_columns=[column]).splits
    assert all(r.metadata[column] == str(int(r.image.stem) % value_count) for r in splits["train"])


def test_many_rare_categories_are_accepted(tmp_path):
    rows = create_rows(tmp_path, 300, site=lambda index: f"clinic {index}", split=lambda _: "train")
    records = create_table(tmp_path, rows, confounder_columns=["site"]).get_records("train")
    assert len({record.confounders["site"] for record in records}) == 270
