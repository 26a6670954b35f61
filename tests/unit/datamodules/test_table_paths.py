"""What a table's image paths reveal, and where their files are found."""

import generated
import pytest
from generated_tables import create_rows, create_table

from dci_lightning.utils.errors import UserError


def create_path_rows(directory, template):
    """A patient has four images."""
    rows = create_rows(directory, 40)
    for index, row in enumerate(rows):
        path = template.format(patient=index // 4, image=index % 4, index=index)
        generated.write_file(directory / path, (directory / row["image"]).read_bytes())
        row |= {"image": path, "id": index}
    return rows


def count_divided_patients(table):
    patients = [{int(record.id) // 4 for record in records} for records in table.splits.values()]
    return sum(map(len, patients)) - len(set().union(*patients))


@pytest.mark.parametrize(
    "template",
    [
        "train/patient{patient:05}/study{image}/view1_frontal.jpg",
        "files/p10/p1000{patient:04}/s5{index:07}/{index:x}.jpg",
        "subject2/sub-{patient:02}/anat/sub-{patient:02}_run-{image}.png",
        "PNEUMONIA/person{patient}_bacteria_{index}.jpeg",
        "TCGA-A1-A0S{patient}-01Z-00-DX{image}.png",
    ],
)
def test_patient_in_the_path_is_kept_in_one_split(tmp_path, template):
    rows = create_path_rows(tmp_path, template)
    assert count_divided_patients(create_table(tmp_path, rows)) == 0
    assert count_divided_patients(create_table(tmp_path, rows, columns={"patient": None})) > 0
    with pytest.raises(UserError, match=r"overlap: test shares .* patients"):
        create_table(tmp_path, [r | {"split": "train" if r["id"] % 4 else "test"} for r in rows]).get_records("test")


@pytest.mark.parametrize(
    "template", ["scans/{patient}/{image}.png", "case{patient}/{index}/a.png", "{patient:08}_{image:03}.png"]
)
def test_possible_patient_in_the_path_must_be_declared(tmp_path, template):
    rows = create_path_rows(tmp_path, template)
    with pytest.raises(UserError, match="may identify patients in its image paths") as error:
        create_table(tmp_path, rows).get_records("train")
    suggested_pattern = str(error.value).partition("patient_pattern '")[2].partition("'")[0]
    assert count_divided_patients(create_table(tmp_path, rows, patient_pattern=suggested_pattern)) == 0


@pytest.mark.parametrize("template", ["patient1/images/{index}.png", "xmlab{index}/source.jpg", "ISIC_{index:07}.jpg"])
def test_other_paths_name_no_patient(tmp_path, template):
    assert not any(r.patient for r in create_table(tmp_path, create_path_rows(tmp_path, template)).get_records("train"))


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("nobody", "matches no image")])
def test_invalid_patient_pattern_is_refused(tmp_path, pattern, message):
    with pytest.raises(UserError, match=message):
        create_table(tmp_path, create_rows(tmp_path), patient_pattern=pattern).get_records("train")


def test_converted_images_are_found_in_a_subdirectory(tmp_path, summary):
    rows = create_path_rows(tmp_path, "images/scan{index}.jpg")
    table = create_table(tmp_path, [row | {"image": f"scan{row['id']}.dcm"} for row in rows])
    assert f"scan0.dcm is read from {tmp_path / 'images/scan0.jpg'}" in summary(table)


def test_one_missing_image_is_not_replaced_by_its_mask(tmp_path):
    rows = create_rows(tmp_path)
    (tmp_path / "masks").mkdir()
    (tmp_path / "3.png").rename(tmp_path / "masks/3.png")
    with pytest.raises(UserError, match=r"3\.png is missing"):
        create_table(tmp_path, rows).get_records("train")


def test_directory_is_not_reported_as_missing(tmp_path):
    rows = create_rows(tmp_path)
    (tmp_path / "series").mkdir()
    with pytest.raises(UserError, match="series has no DICOM image; give an image file"):
        create_table(tmp_path, [*rows, rows[0] | {"image": "series"}]).get_records("train")
