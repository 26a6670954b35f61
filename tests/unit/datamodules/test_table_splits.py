"""A table's splits never divide a patient or an image, and never ignore the user's own split."""

from pathlib import Path

import generated
import pytest
from generated_tables import create_rows, create_table, encode_delimited
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.data.records import Record
from dci_lightning.datamodules import Table
from dci_lightning.datamodules.readers.patients import canonicalize_patient
from dci_lightning.datamodules.splits import get_patient_groups
from dci_lightning.utils.errors import UserError


def get_image_indices(table):
    return {name: [int(record.image.stem) for record in records] for name, records in table.splits.items()}


def assert_groups_are_whole(directory, rows, images_per_group, **settings):
    for seed in range(4):
        splits = get_image_indices(create_table(directory, rows, split_seed=seed, **settings))
        groups = [{index // images_per_group for index in indices} for indices in splits.values()]
        assert len(groups) == 3 and sum(map(len, groups)) == len(set().union(*groups))


@pytest.mark.parametrize("column", ["patient", "PatientID", "Patient No.", "subject_id", "MRN", "Participant-Number"])
def test_patient_column_is_recognized(tmp_path, column):
    assert_groups_are_whole(tmp_path, create_rows(tmp_path, **{column: lambda index: f"p{index // 3}"}), 3)


@pytest.mark.parametrize(
    ("column", "template"),
    [("case", "{}"), ("Study ID", "{}"), ("subject", "{}"), ("anon_patient", "{}"), ("who", "AB{}"), ("x", "9000{}")],
)
def test_possible_patient_column_must_be_declared(tmp_path, column, template):
    rows = create_rows(tmp_path, **{column: lambda index: template.format(index // 3)})
    with pytest.raises(UserError, match=r"(?s)may identify patients.*patient: null"):
        create_table(tmp_path, rows).get_records("train")
    assert_groups_are_whole(tmp_path, rows, 3, columns={"patient": column})
    expected = get_image_indices(create_table(tmp_path, create_rows(tmp_path)))
    assert get_image_indices(create_table(tmp_path, rows, columns={"patient": None})) == expected


@pytest.mark.parametrize(("get_patient", "column"), [(str, "mrn"), (lambda _: "", "case_id")])
def test_patient_column_does_not_hide_a_conflicting_one(tmp_path, get_patient, column):
    rows = create_rows(tmp_path, patient=get_patient, **{column: lambda index: index // 3})
    with pytest.raises(UserError, match=f"may identify patients in the column {column}"):
        create_table(tmp_path, rows).get_records("train")


def test_attribute_columns_do_not_change_the_splits(tmp_path):
    rows = create_rows(
        tmp_path,
        patient_age=lambda index: 40 + index // 3,
        patient_sex=lambda index: "FM"[index % 2],
        site_id=lambda index: index % 5,
        sequence=lambda index: f"T{index % 2 + 1}",
        case_id=str,
        acquired=lambda index: f"2020-01-{10 + index // 3}",
        hospital_code=lambda index: f"H{index % 6}",
        procedure=lambda index: ("stress test", "biopsy")[index % 2],
    )
    expected = get_image_indices(create_table(tmp_path, create_rows(tmp_path)))
    assert get_image_indices(create_table(tmp_path, rows)) == expected


@pytest.mark.parametrize(
    "templates", [["{}", "{:03}", "{}.0"], ["P{}", "p-{:03}", " P {} "], ["1,10{}", "1.10{}", "1.10{}E+03"]]
)
def test_spellings_of_one_identifier_are_one_patient(tmp_path, templates):
    rows = create_rows(tmp_path, patient=lambda index: templates[index % len(templates)].format(index // 3))
    assert_groups_are_whole(tmp_path, rows, 3)
    assert len({record.patient for record in create_table(tmp_path, rows).get_records("predict")}) == 8


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**6)), unique=True))
def test_distinct_identifiers_stay_distinct(pairs):
    identifiers = {canonicalize_patient(f"s{first}-{second}") for first, second in pairs}
    assert len(identifiers) == len(pairs) and identifiers == set(map(canonicalize_patient, identifiers))


@pytest.mark.parametrize(("cell", "cause"), [("1.23457E+14", "scientific notation"), ("7.000", "may be 7 or 7000")])
def test_ambiguous_identifier_is_an_error(tmp_path, cell, cause):
    with pytest.raises(UserError, match=cause):
        create_table(tmp_path, create_rows(tmp_path, patient=lambda _: cell)).get_records("train")


@pytest.mark.parametrize("empty_cell", ["", "N/A", "#REF!", "-"])
@pytest.mark.parametrize("split_names", [[""], ["train"], ["train", "test"]])
def test_empty_patient_is_an_error_wherever_a_split_is_generated(tmp_path, empty_cell, split_names):
    rows = create_rows(
        tmp_path, patient=lambda index: index or empty_cell, split=lambda index: split_names[index % len(split_names)]
    )
    with pytest.raises(UserError, match="row 2: the patient is empty"):
        create_table(tmp_path, rows).get_records("train")


def test_empty_patient_in_a_complete_split_is_reported(tmp_path, summary):
    rows = create_rows(tmp_path, patient=lambda index: index or "", split=lambda i: ("train", "val", "test")[i % 3])
    assert "Not checked for patient overlap, as it is empty: row 2." in summary(create_table(tmp_path, rows))


def test_one_image_in_two_formats_stays_in_one_split(tmp_path):
    rows = create_rows(tmp_path)
    for index in range(24):
        generated.write_file(tmp_path / f"{index}.bmp", generated.encode_image(index, "BMP"))
    assert_groups_are_whole(tmp_path, rows + [row | {"image": row["image"][:-3] + "bmp"} for row in rows], 1)


def test_groups_are_transitive_and_named_by_the_smallest_file_hash():
    records = [
        Record("", Path(), "", "", "", patient=patient, image_hash=image_hash, pixel_hash=pixel_hash)
        for patient, image_hash, pixel_hash in [("1", "f", "0"), ("1", "e", "1"), ("2", "d", "1"), ("3", "c", "2")]
    ]
    assert get_patient_groups(records) == ["d", "d", "d", "c"]


@pytest.mark.parametrize("column", ["set", "Partition", "usage"])
def test_split_column_of_any_name_is_used(tmp_path, column):
    rows = create_rows(tmp_path, split=lambda _: "", **{column: lambda index: "Test" if index < 9 else "training set"})
    assert get_image_indices(create_table(tmp_path, rows))["test"] == list(range(9))


@pytest.mark.parametrize(
    ("column", "values"),
    [("fold", [0, 1, 2]), ("is_test", [True, False]), ("cohort", ["train", "external"]), ("kind", ["a", "test_a"])],
)
def test_possible_split_column_must_be_declared(tmp_path, column, values):
    rows = create_rows(tmp_path, **{column: lambda index: values[index % len(values)]})
    with pytest.raises(UserError, match=f"may give its own split in the column {column}"):
        create_table(tmp_path, rows).get_records("train")
    assert len(create_table(tmp_path, rows, columns={"split": None}).splits) == 3


def test_each_split_can_have_its_own_file(tmp_path):
    train_rows, test_rows = create_rows(tmp_path / "a")[:20], create_rows(tmp_path / "b")[20:]
    paths = {
        "train_table": str(generated.write_file(tmp_path / "a" / "first.csv", encode_delimited(train_rows))),
        "test_table": str(generated.write_file(tmp_path / "b" / "second.json", test_rows)),
    }
    table = Table(**paths)
    assert table.variant == "first.csv, second.json" and get_image_indices(table)["test"] == [20, 21, 22, 23]
    assert len({record.id for records in table.splits.values() for record in records}) == 24
    generated.write_file(tmp_path / "b" / "second.json", [row | {"split": "train"} for row in test_rows])
    with pytest.raises(UserError, match=r"second.json row 1.*the split is train, but the file is --data.test_table"):
        Table(**paths).get_records("test")
    with pytest.raises(UserError, match="cannot be combined"):
        Table("t.csv", **paths)
