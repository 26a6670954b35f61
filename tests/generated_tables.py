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


def write_ham10000(directory, image_count=240):
    """The authors' layout: images in two directories. A lesion has two images, and the four sources alternate."""
    sources, diagnoses = ("vidir_modern", "rosendahl", "vidir_modern", "rosendahl", "vienna_dias"), ("nv", "mel", "bkl")
    rows = []
    for index in range(image_count):
        name, lesion = f"ISIC_{index:07}", index // 2
        generated.write_file(
            directory / f"HAM10000_images_part_{index % 2 + 1}/{name}.jpg", generated.encode_image(index)
        )
        row = {"lesion_id": f"HAM_{lesion:07}", "image_id": name, "dx": diagnoses[lesion % 3], "dx_type": "histo"}
        rows.append(row | {"age": f"{lesion % 17 * 5}.0" if lesion else "", "dataset": sources[lesion % 5]})
    generated.write_file(directory / "HAM10000_metadata.csv", encode_delimited(rows))
    return directory


def write_chestxray14(directory, image_count=48):
    """The layout of the published archives, whose header ends with a comma. A patient has three images."""
    lines = ["Image Index,Finding Labels,Follow-up #,Patient ID,View Position,OriginalImage[Width,Height],"]
    for index in range(image_count):
        name, labels = f"{index // 3:08}_{index % 3:03}.png", ("No Finding", "Effusion|Mass", "No Finding", "Mass")
        generated.write_file(
            directory / f"images_00{index % 2 + 1}/images/{name}", generated.encode_image(index, "PNG")
        )
        lines.append(f"{name},{labels[index % 4]},{index % 3},{index // 3},{('AP', 'PA')[index // 4 % 2]},2048,2500,")
    generated.write_file(directory / "Data_Entry_2017.csv", "\n".join(lines).encode())
    return directory


def write_chexpert(directory, findings):
    """Paths start with the archive's name. Every finding cycles through positive, negative, uncertain and empty."""
    for split, indices in (("train", range(40)), ("valid", range(40, 48))):
        rows = []
        for index in indices:
            path = f"{split}/patient{index // 4:05}/study{index % 4 + 1}/view1_frontal.jpg"
            generated.write_file(directory / path, generated.encode_image(index))
            row = {"Path": f"CheXpert-v1.0-small/{path}", "Frontal/Lateral": ("Frontal", "Lateral")[index % 2]}
            row |= {"AP/PA": ("AP", "")[index % 2], "No Finding": ""}
            rows.append(row | dict.fromkeys(findings, ("1.0", "0.0", "-1.0", "")[index % 4]))
        generated.write_file(directory / f"{split}.csv", encode_delimited(rows))
    return directory
