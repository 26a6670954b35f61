"""Generated table files, in the formats that users save."""

import csv
import io
import json

import generated
import openpyxl

from dci_lightning.datamodules import Table


def encode_delimited(rows, delimiter=",", format_header=str, title_lines=(), blank_lines=(), encoding="utf-8"):
    file = io.StringIO()
    body = [line for row in rows for line in (row.values(), *blank_lines)]
    csv.writer(file, delimiter=delimiter).writerows([*title_lines, map(format_header, rows[0]), *body])
    return file.getvalue().encode(encoding)


def encode_workbook(lines, number_formats=(), merged_ranges=()):
    """The table is on the second sheet."""
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["Notes about the study"])
    sheet = workbook.create_sheet("Questions")
    for line in lines:
        sheet.append(list(line))
    for cell, number_format in number_formats:
        sheet[cell].number_format = number_format
    for merged_range in merged_ranges:
        sheet.merge_cells(merged_range)
    workbook.save(file)
    return file.getvalue()


def create_table(directory, contents, name="t.csv", **settings):
    """Return a `Table` of `contents`: bytes, text, or rows that are encoded according to the suffix of `name`."""
    if isinstance(contents, str):
        contents = contents.encode()
    elif isinstance(contents, list) and not name.endswith(".json"):
        contents = encode_delimited(contents, "," if name.endswith(".csv") else "\t")
    return Table(str(generated.write_file(directory / name, contents)), **settings)


def create_rows(directory, image_count=24, **column_functions):
    """One row for each image. Each keyword is a column, whose function maps the image's index to its cell."""
    rows = []
    for index in range(image_count):
        generated.write_file(directory / f"{index}.png", generated.encode_image(index, "PNG"))
        row = {"image": f"{index}.png", "question": "Is there a mass?", "answer": ("yes", "no")[index % 2]}
        rows.append(row | {column: get_cell(index) for column, get_cell in column_functions.items()})
    return rows


def write_slake_with_modalities(directory):
    """Images are X-Ray, CT and MRI in turn. Each has two boxes, so that a few images can fill a dictionary."""
    for path in generated.write_slake(directory).glob("*.json"):
        rows = json.loads(path.read_text())
        for row in rows:
            row |= {"modality": ("X-Ray", "CT", "MRI")[row["qid"] // 100 % 3], "location": "Abdomen"}
        generated.write_file(path, rows)
    for path in directory.glob("imgs/*/detection.json"):
        generated.write_file(path, [{"Liver": [12, 10, 24, 20]}, {"Spleen": [2, 4, 16, 12]}])
    return directory
