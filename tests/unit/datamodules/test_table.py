"""The user's own table, in the formats that users save."""

import datetime
import json

import generated
import pandas as pd
import pytest
from generated_tables import create_rows, create_table, encode_delimited, encode_workbook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dci_lightning.datamodules import Table
from dci_lightning.datamodules.readers import workbook
from dci_lightning.datamodules.readers.rows import read_rows
from dci_lightning.utils.errors import UserError

HEADER = ["image", "question", "answer"]


@pytest.fixture
def rows(tmp_path):
    return generated.create_table_rows(tmp_path)


def describe_splits(table):
    return {
        name: [(r.id, r.image_hash, r.question, r.answer, r.patient) for r in records]
        for name, records in table.splits.items()
    }


def read_cells(path, contents):
    return [list(row.cells.values()) for row in read_rows(generated.write_file(path, contents), HEADER)]


ENCODERS = {
    "commas.csv": encode_delimited,
    "semicolons.csv": lambda rows: encode_delimited(rows, ";"),
    "tabs.tsv": lambda rows: encode_delimited(rows, "\t"),
    "bom.csv": lambda rows: encode_delimited(rows, encoding="utf-8-sig"),
    "windows-1252.csv": lambda rows: encode_delimited(rows, encoding="cp1252"),
    "utf-16.txt": lambda rows: encode_delimited(rows, "\t", encoding="utf-16"),
    "CASE.CSV": lambda rows: encode_delimited(rows, format_header=lambda name: f" {name.upper()} "),
    "empty-rows.csv": lambda rows: encode_delimited(rows, blank_lines=[[], ["", "", "", ""]]),
    "title.csv": lambda rows: encode_delimited(rows, ";", title_lines=[["Image, question and answer export"], []]),
    "concatenated.csv": lambda rows: encode_delimited(rows[:9]) + encode_delimited(rows[9:]),
    "trailing-commas.csv": lambda rows: encode_delimited(rows).replace(b"\r", b",\r").replace(b",\r", b"\r", 1),
    "lines.jsonl": lambda rows: "\n\n".join(map(json.dumps, rows)).encode(),
    "utf-16.json": lambda rows: json.dumps(rows, ensure_ascii=False).encode("utf-16"),
    "numbers.json": lambda rows: json.dumps({"data": rows}).replace('"2.50"', "2.50").replace('"2"', "2").encode(),
    "columns.parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    "sheet.xlsx": lambda rows: encode_workbook([["Title"], [], map(str.title, rows[0]), *(r.values() for r in rows)]),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_every_format_gives_the_same_records(tmp_path, rows, name):
    splits = describe_splits(create_table(tmp_path, ENCODERS[name](rows), name))
    assert splits == describe_splits(create_table(tmp_path, rows, "expected.json"))
    assert sorted(line[3] for lines in splits.values() for line in lines) == sorted(row["answer"] for row in rows)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["é", "Ü", "5 µm", "l’œdème", "37 °C ± 1", "“ÉTÉ” – ½"])
def test_short_files_with_few_accents_are_decoded(tmp_path, encoding, text):
    contents = f"image,question,answer\na,b,{text}\n".encode(encoding)
    assert read_cells(tmp_path / "t.csv", contents) == [["a", "b", text]]


@pytest.mark.parametrize(("encoding", "question"), [("gbk", "肺在哪里?"), ("cp1251", "Какой орган?")])
def test_another_legacy_encoding_is_refused_and_not_misread(tmp_path, encoding, question):
    generated.create_image(0).save(tmp_path / "scan.png")
    path = generated.write_file(tmp_path / "t.csv", f"image,question\nscan.png,{question}\n".encode(encoding))
    with pytest.raises(UserError, match=r"row 2: the text is garbled.*UTF-8"):
        Table(str(path)).get_records("predict")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    cells=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")).map("x{}".format), min_size=2),
    delimiter=st.sampled_from(",;\t|"),
)
def test_quoted_utf_8_text_round_trips(tmp_path, cells, delimiter):
    expected = [["a.png", cell, cells[0]] for cell in cells]
    contents = encode_delimited([dict(zip(HEADER, line, strict=True)) for line in expected], delimiter)
    assert read_cells(tmp_path / "t.csv", contents) == expected


@pytest.mark.parametrize(
    ("line", "delimiter", "expected_question"),
    [
        ('a.png\t"Ground glass" present?\tyes', "\t", '"Ground glass" present?'),
        ('a.png,Is it 2" wide?,yes', ",", 'Is it 2" wide?'),
        ('a.png,"Which, left\nor right, or both?",yes', ",", "Which, left\nor right, or both?"),
    ],
)
def test_unambiguous_quotation_marks_are_accepted(tmp_path, line, delimiter, expected_question):
    contents = f"{delimiter.join(HEADER)}\n{line}\n".encode()
    assert read_cells(tmp_path / "t.txt", contents) == [["a.png", expected_question, "yes"]]


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        (["0.png,Mass, or nodule?,yes,", "1.png,Size?,2,5,"], "row 2, row 3: it has more cells"),
        (["0.png,Mass?,yes", "1.png,Mass, or nodule?,yes"], "row 3: an unquoted comma"),
        (["0.png,Mass?,yes,a", "1.png,no,b", "2.png,Mass?,no,c"], "row 3: it has fewer cells"),
        (["0.png,Mass?,yes,", '1.png,",no,', '2.png,",yes,'], "row 3: it has stray quotation marks"),
        (['0.png,"Mass?,yes,', "1.png,Mass?,no,", '2.png,Is it 2",no,'], "row 2: it has stray quotation marks"),
        (["0.png,Mass?,yes,", '1.png,"Mass?,no,', "2.png,Mass?,no,"], "row 3: it has stray quotation marks"),
        (['0.png,Mass?,yes,"', '1.png,Mass?,no,"'], "row 2: it has stray quotation marks"),
        (["0.png,Mass?,yes,", '1.png,"""",no,'], "row 3: a cell is only a quotation mark"),
    ],
)
def test_shifted_cells_and_stray_quotes_name_the_row(tmp_path, lines, expected_message):
    create_rows(tmp_path, 3)
    with pytest.raises(UserError, match=expected_message):
        create_table(tmp_path, "\n".join(["image,question,answer,notes", *lines])).get_records("train")


def test_read_rows_accepts_alternative_names_and_refuses_malformed_rows(tmp_path):
    path = generated.write_file(tmp_path / "predictions.csv", b"Question ID,Text\n1,yes\n2,left, upper\n")
    iterator = read_rows(path, [("id", "question_id"), "text"])
    assert next(iterator).get_text("question_id") == "1"
    with pytest.raises(UserError, match="row 3: it has more cells"):
        next(iterator)


def test_workbook_numbers_are_read_as_displayed(tmp_path):
    cases = [
        (-5, "0", "-5"),
        (2.5, "0", "3"),
        (0.125, "0.00", "0.13"),
        (0.4, "0%", "40%"),
        (0.285, "0%", "29%"),
        (0.12345, "0.00%", "12.35%"),
        (1.1 + 2.2, "General", "3.3"),
        (123456789012345, "General", "123456789012345"),
    ]
    create_rows(tmp_path, 1)
    lines = [HEADER, *(["0.png", "How much?", case[0]] for case in cases)]
    contents = encode_workbook(lines, [(f"C{number}", case[1]) for number, case in enumerate(cases, 2)])
    records = create_table(tmp_path, contents, "t.xlsx").get_records("predict")
    assert [record.answer for record in records] == [case[2] for case in cases]
    lines[2][2] = datetime.date(2026, 1, 2)
    with pytest.raises(UserError, match="row 3: the answer was turned into a date"):
        create_table(tmp_path, encode_workbook(lines), "t.xlsx").get_records("train")


@pytest.mark.parametrize("number_format", ["000", '0.0" cm"', "#,##0", "# ?/?", "0.00E+00"])
def test_other_number_formats_are_refused_only_in_used_columns(tmp_path, number_format):
    create_rows(tmp_path, 1)
    lines = [[*HEADER, "cost"], ["0.png", "How much?", 2.5, 2.5]]
    table = create_table(tmp_path, encode_workbook(lines, [("D2", number_format)]), "t.xlsx")
    assert table.get_records("predict")[0].answer == "2.5"
    with pytest.raises(UserError, match=r"the answer in C2 has the number format .*save the sheet as CSV"):
        create_table(tmp_path, encode_workbook(lines, [("C2", number_format)]), "t.xlsx").get_records("predict")


def test_merged_cells_apply_to_each_row(tmp_path):
    lines = [["Title"], HEADER, ["a.png", "Mass?", "yes"], [None, "Side?", "left"], ["b.png", "Mass?", "no"]]
    contents = encode_workbook(lines, merged_ranges=["A1:C1", "A3:A4", "A5:A9"])
    assert [cells[0] for cells in read_cells(tmp_path / "t.xlsx", contents)] == ["a.png", "a.png", "b.png"]


def test_formatted_empty_columns_are_not_read(tmp_path, monkeypatch):
    widths, format_line = [], workbook._format_line
    monkeypatch.setattr(workbook, "_format_line", lambda cells: widths.append(len(cells)) or format_line(cells))
    contents = encode_workbook([HEADER, *[["a", "b", "c"]] * 300], [(f"XFD{row}", "0") for row in range(1, 302)])
    assert len(read_cells(tmp_path / "t.xlsx", contents)) == 300
    assert sum(width > 4 for width in widths) <= workbook.HEADER_SEARCH_ROWS


def test_columns_can_be_mapped(tmp_path, rows):
    contents = encode_delimited(rows, format_header=lambda name: {"image": "File Name"}.get(name, name))
    with pytest.raises(UserError, match=r"no column image. Its columns are: file_name, question"):
        create_table(tmp_path, contents).get_records("train")
    mapped = create_table(tmp_path, contents, columns={"image": "File name"})
    assert describe_splits(mapped) == describe_splits(create_table(tmp_path, rows, "expected.json"))


def test_hub_data_set_keeps_its_splits_and_stores_each_image_once(tmp_path, empty_cache):
    splits = Table(str(generated.write_pathvqa_parquet(tmp_path / "hub"))).splits
    assert {name: len(records) for name, records in splits.items()} == {"train": 32, "val": 8, "test": 12}
    assert len(list((empty_cache / "embedded").iterdir())) == 13


def test_all_invalid_rows_are_in_one_error(tmp_path, rows):
    rows[0]["question"], rows[1]["question"], rows[2]["answer"] = " ", "x" * 2001, ""
    rows[3]["image"], rows[4]["image"] = "absent.png", ""
    (tmp_path / "scan 11.png").write_bytes(b"not an image")
    with pytest.raises(UserError) as error:
        create_table(tmp_path, encode_delimited(rows) + b"scan 0.png,Left, or right?,left,p0\n").get_records("train")
    for expected in (
        "row 2: the question is empty",
        "row 3: the question has 2,001 characters",
        "row 4: the answer is empty",
        f"row 5: {tmp_path / 'absent.png'} is missing",
        "row 6: the image is empty",
        f"row 46, row 47, row 48, row 49: {tmp_path / 'scan 11.png'} is not an image",
        "row 50: it has more cells than the header",
    ):
        assert expected in str(error.value)


def test_errors_are_short_and_have_no_control_characters(tmp_path):
    rows = [
        {"image": f"\x1b[2J\n{index}.png", "question": "Mass?", "answer": "x" * (index % 2)} for index in range(900)
    ]
    with pytest.raises(UserError, match=r"and 445 more: the answer is empty") as error:
        create_table(tmp_path, rows, "t.json").get_records("train")
    lines = str(error.value).split("\n")
    assert len(lines) == 12 and all(map(str.isprintable, lines)) and r"\x1b[2J\n1.png" in lines[2]


def test_duplicate_ids_are_an_error(tmp_path):
    rows = create_rows(tmp_path, id=lambda index: index % 23)
    with pytest.raises(UserError, match=r"duplicate ids: '0' \(row 2, row 25\)"):
        create_table(tmp_path, rows).get_records("train")
    records = create_table(tmp_path, rows, columns={"id": None}).get_records("predict")
    assert [record.id for record in records] == [str(number) for number in range(1, 25)]


def test_contradictory_rows_are_reported(tmp_path, summary):
    rows = create_rows(tmp_path)
    printed = summary(create_table(tmp_path, [*rows, rows[0] | {"answer": "no"}, rows[1] | {"answer": "No."}]))
    assert "Contradictory answers to one question about one image: row 2 and row 26." in printed


@pytest.mark.parametrize(
    ("question", "answers", "expected_answers"),
    [
        ("Mass?", ["yes", "Y", "n", "TRUE", "False", "1"], ["yes", "yes", "no", "yes", "no", "yes"]),
        ("Is it large?", ["Y", "N"], ["yes", "no"]),
        ("Which view?", ["Y"], ["Y"]),
        ("Stage?", ["T", "N", "M"], ["T", "N", "M"]),
        ("How many?", ["0", "1"], ["0", "1"]),
    ],
)
def test_yes_and_no_spellings_are_unified(tmp_path, question, answers, expected_answers):
    rows = create_rows(tmp_path, 2)
    rows += [rows[0] | {"question": question, "answer": answer} for answer in answers]
    records = create_table(tmp_path, rows).get_records("predict")[2:]
    assert [record.answer for record in records] == expected_answers
    assert all((record.answer_type == "closed") == (record.answer in ("yes", "no")) for record in records)


def test_only_declared_columns_reach_the_metadata(tmp_path):
    sites = ["St Mary", "St Mary", " st  mary", "North", ""]
    rows = create_rows(tmp_path, 5, **{"Site Name": sites.__getitem__, "sex": lambda _: "F", "patient": str})
    assert not any(record.metadata for record in create_table(tmp_path, rows).get_records("predict"))
    records = create_table(tmp_path, rows, group_columns=["site name"]).get_records("predict")
    assert [r.metadata for r in records] == [{"site_name": site} for site in [*["St Mary"] * 3, "North", "(missing)"]]
    with pytest.raises(UserError, match=r"group_columns names site, .* Its columns are: .*site_name, sex"):
        create_table(tmp_path, rows, group_columns=["site"]).get_records("train")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("t.csv", b"image,question,answer,Answer\na,b,c,d", "more than one column named answer"),
        ("t.csv", b"image,question,answer\n", "has no rows"),
        ("t.csv", b"", "has no column image, question, answer"),
        ("t.jsonl", b'{"image": "a", "question": "b", "answer": "c"}\n{oops', "line 2 is not JSON"),
        ("t.json", b'[{"image": "a", "question": ["b", "c"], "answer": "d"}]', "holds several values"),
        ("t.xlsx", b"plain text", "cannot be read as .xlsx"),
        ("t.pkl", b"", "is not a table"),
    ],
)
def test_unreadable_file_error_names_the_cause(tmp_path, name, contents, cause):
    with pytest.raises(UserError, match=cause):
        create_table(tmp_path, contents, name).get_records("train")
