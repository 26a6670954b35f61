"""Compressed tables, and the column names and object cells of published ones."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pytest
from generated_tables import create_rows, create_table, encode_delimited

from dci_lightning.datamodules.readers import schema
from dci_lightning.utils.errors import UserError


def compress_zip(contents, names=("t.csv", "__MACOSX/._t.csv")):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, contents)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"), [("GZ", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", compress_zip)]
)
def test_compressed_table_equals_the_plain_one(tmp_path, suffix, compress):
    rows = create_rows(tmp_path)
    contents = compress(encode_delimited(rows))
    assert create_table(tmp_path, contents, f"t.csv.{suffix}").splits == create_table(tmp_path, rows).splits
    assert len(create_table(tmp_path, compress(json.dumps(rows).encode()), f"t.json.{suffix}").splits) == 3
    with pytest.raises(UserError, match="cannot be read as"):
        create_table(tmp_path, contents[:-30], f"t.csv.{suffix}").get_records("train")


def test_oversized_or_ambiguous_archive_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to over 1,000 bytes"):
        create_table(tmp_path, gzip.compress(b"a" * 1001), "t.csv.gz").get_records("train")
    with pytest.raises(UserError, match="holds 2 files"):
        create_table(tmp_path, compress_zip(b"a", ["a.csv", "b.csv"]), "t.zip").get_records("train")


@pytest.mark.parametrize("column", ["question_id", "Question ID", "qid"])
def test_question_id_is_the_id(tmp_path, column):
    records = create_table(tmp_path, create_rows(tmp_path, **{column: lambda index: 24 - index})).get_records("train")
    assert all(int(record.id) == 24 - int(record.image.stem) for record in records)


@pytest.mark.parametrize("name", ["t.json", "t.csv"])
def test_object_cells_give_the_image_and_the_choices(tmp_path, name):
    options = [{"letter": "B", "content": "no"}, {"letter": "A", "content": "yes"}]
    rows = [
        {"images": [{"image_path": row["image"]}], "question": "<image 1> Mass?\n<image>", "options": options}
        | {"answer": "AB"[row["answer"] == "no"]}
        for row in create_rows(tmp_path)
    ]
    records = create_table(tmp_path, rows, name).get_records("predict")
    expected = [(f"{index}.png", "Mass?", ("yes", "no")[index % 2], ("no", "yes")) for index in range(24)]
    assert [(r.image.name, r.question, r.answer, r.choices) for r in records] == expected
    with pytest.raises(UserError, match="its keys are location"):
        create_table(tmp_path, [rows[0] | {"images": [{"location": "0.png"}]}], name).get_records("train")


def test_label_named_after_a_partition_is_not_the_split(tmp_path):
    rows = create_rows(tmp_path, three_partition_label=lambda index: ("benign", "malignant")[index % 2])
    assert create_table(tmp_path, rows).splits == create_table(tmp_path, create_rows(tmp_path)).splits
    with pytest.raises(UserError, match="may give its own split"):
        create_table(tmp_path, create_rows(tmp_path, split_random=lambda index: index % 3)).get_records("train")
