"""Generated volumes and tables of image pairs."""

import csv

import generated
import nibabel
import numpy as np
from PIL import Image

AXIAL = (1, 0, 0, 0, 1, 0)
QUESTION = "Is the lesion at its next stage?"


def write_series(directory, slices, orientation=AXIAL, step=(0, 0, 3), prefix="", **fields):
    """File names and instance numbers are shuffled. A callable field gets the slice's index."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, number in enumerate(np.random.default_rng(0).permutation(len(slices)).tolist()):
        attributes = {
            "SeriesInstanceUID": "1.2.3",
            "InstanceNumber": number,
            "ImageOrientationPatient": list(orientation),
            "ImagePositionPatient": [index * value for value in step],
        } | {name: value(index) if callable(value) else value for name, value in fields.items()}
        generated.write_dicom(directory / f"{prefix}{number}.dcm", np.ascontiguousarray(slices[index]), **attributes)
    return directory


def write_nifti(path, values, affine):
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_lesion(path, stage, generator):
    """A small, medium or large lesion."""
    rows, columns = np.indices((64, 64)) - generator.integers(28, 37, (2, 1, 1))
    pixels = 40 + 150 * (np.hypot(rows, columns) < 6 + 8 * stage) + generator.normal(0, 6, (64, 64))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path.name


def create_pair_rows(directory, pair_count, stage_count=2):
    """Each pair is asked about in both orders, so both images without their order give 50%.

    With three stages, the first follows the last. Each then has both answers equally often at either index, so either
    image alone gives 50% too.
    """
    generator, rows = np.random.default_rng(0), []
    for index in range(pair_count):
        stages = (index % 3, (index + 1) % 3) if stage_count == 3 else (0, 1)
        earlier, later = (write_lesion(directory / f"scan{index}-{s}.png", s, generator) for s in stages)
        rows += [
            {"current": later, "prior": earlier, "question": QUESTION, "answer": "yes"},
            {"current": earlier, "prior": later, "question": QUESTION, "answer": "no"},
        ]
    return rows
