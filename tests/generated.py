"""Small data sets and images, generated in each one's true format."""

import io
import json

import numpy as np
import pydicom
from PIL import Image
from pydicom.dataset import FileMetaDataset

ORGANS = ("liver", "lung", "heart", "spleen")
PATIENT = "Phantom^Case7731"


def create_image(seed, size=(48, 40)):
    low_resolution = np.random.default_rng(seed).integers(256, size=(6, 6), dtype=np.uint8)
    return Image.fromarray(low_resolution).resize(size, Image.Resampling.BICUBIC)


def encode_image(seed, image_format="JPEG"):
    file = io.BytesIO()
    create_image(seed).save(file, image_format)
    return file.getvalue()


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
    return path


def write_dicom(path, values, photometric="MONOCHROME2", **fields):
    dataset = pydicom.Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.PatientName = PATIENT
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    dataset.update(fields)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_vqarad(directory):
    """12 images with 4 pairs of linked questions each. One pair is for testing. Each pair has one frame."""
    rows = []
    for image in range(12):
        write_file(directory / "VQA_RAD Image Folder" / f"synpic{image}.jpg", encode_image(image))
        for number, organ in enumerate(ORGANS):
            for kind, question in (("freeform", f"How many {organ} masses?"), ("para", f"Count the {organ} masses")):
                rows.append(
                    {
                        "qid": len(rows) or "0",
                        "phrase_type": "test_" * (number == image % 4) + kind,
                        "qid_linked_id": f"{image}-{number}",
                        "image_name": f"synpic{image}.jpg",
                        "question": question,
                        "question_frame": f"Number of {organ} masses?" if kind == "para" and image < 9 else "NULL",
                        "question_type": "COUNT, POS",
                        "answer": (image + number) % 5,
                        "answer_type": "CLOSED " if number == 1 else "OPEN",
                    }
                )
    write_file(directory / "VQA_RAD Dataset Public.json", rows)
    return directory


def write_slake(directory, images=None, validation="validate.json"):
    """4 English and 4 Chinese questions for each image: 8 images to train, 2 to validate and 3 to test."""
    for name, numbers in (("train.json", range(8)), (validation, range(8, 10)), ("test.json", range(10, 13))):
        rows = []
        for image in numbers:
            write_file((images or directory) / "imgs" / f"xmlab{image}" / "source.jpg", encode_image(image))
            write_file(
                (images or directory) / "imgs" / f"xmlab{image}" / "detection.json", [{"Liver": [12, 10, 24, 20]}]
            )
            for number, organ in enumerate(ORGANS):
                for language, question in (("en", f"Where is the {organ}?"), ("zh", f"{'肝肺心脾'[number]}在哪里?")):
                    rows.append(
                        {
                            "qid": 100 * image + len(rows),
                            "img_name": f"xmlab{image}/source.jpg",
                            "question": question,
                            "answer": ("Left", "Right")[(image + number) % 2],
                            "q_lang": language,
                            "answer_type": "CLOSED" if number else "OPEN",
                            "content_type": "Position",
                        }
                    )
        write_file(directory / name, rows)
    return directory


def _pathvqa_rows(images):
    return [
        (i, f"Is {organ} present?", ("yes", "no", "cells")[(i + n) % 3])
        for i in images
        for n, organ in enumerate(ORGANS)
    ]


def write_pathvqa_jsonl(directory):
    for split, images in (("train", range(10)), ("test", range(10, 13))):
        lines = [{"img_id": f"{split}_{i}", "question": q, "answer": a} for i, q, a in _pathvqa_rows(images)]
        write_file(directory / f"{split}.jsonl", "\n".join(map(json.dumps, [*lines, lines[0]])).encode())
        for image in images:
            write_file(directory / "images" / split / f"{split}_{image}.jpg", encode_image(image))
    return directory


def write_pathvqa_parquet(directory):
    import datasets

    (directory / "data").mkdir(parents=True)
    for split, images in (("train", range(8)), ("validation", range(8, 10)), ("test", range(10, 13))):
        rows = [
            {"image": {"bytes": encode_image(i), "path": None}, "question": q, "answer": a}
            for i, q, a in _pathvqa_rows(images)
        ]
        dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
        dataset.to_parquet(directory / "data" / f"{split}-00000-of-00001-0a1b.parquet")
    return directory


def create_table_rows(directory, images=12):
    """Two images for each patient, and answers that type inference would turn into numbers or nulls."""
    rows = []
    for image in range(images):
        write_file(directory / f"scan {image}.png", encode_image(image, "PNG"))
        for number, organ in enumerate(ORGANS):
            answer = ("None", "NA", "2", "03", "yes", "2.50")[(image + number) % 6]
            question = f'Is the {organ}; "große", seen?'
            rows.append(
                {"image": f"scan {image}.png", "question": question, "answer": answer, "patient": f"p{image // 2}"}
            )
    return rows


def write_table(directory, rows=None, name="questions.json"):
    return write_file(directory / name, create_table_rows(directory) if rows is None else rows)


SAVED_AS = (
    "grey.png", "palette.png", "rgba.png", "16-bit.png", "12-bit.tif", "cmyk.tif", "cmyk.jpg", "rotated.jpg",
    "plain.dcm", "inverted.dcm",
)  # fmt: skip


def save_image_variant(directory, grey, name):
    """Save one grayscale image in the format variant `name`."""
    path, image, deep = directory / name, Image.fromarray(grey), grey.astype(np.uint16)
    orientation = Image.Exif()
    orientation[0x0112] = 6
    window = {"WindowCenter": 2041, "WindowWidth": 4081}
    {
        "grey.png": lambda: image.save(path),
        "palette.png": lambda: image.convert("P").save(path),
        "rgba.png": lambda: image.convert("RGBA").save(path),
        "16-bit.png": lambda: Image.fromarray(deep * 257).save(path),
        "12-bit.tif": lambda: Image.fromarray(deep * 16).save(path),
        "cmyk.tif": lambda: image.convert("CMYK").save(path),
        "cmyk.jpg": lambda: image.convert("CMYK").save(path, quality=100),
        "rotated.jpg": lambda: image.rotate(90, expand=True).save(path, quality=100, exif=orientation),
        "plain.dcm": lambda: write_dicom(path, deep * 16, **window),
        "inverted.dcm": lambda: write_dicom(path, (255 - deep) * 16, "MONOCHROME1", **window),
    }[name]()
    return path
