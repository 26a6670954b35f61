"""SLAKE, and SLAKE-CP: other splits of its English questions."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Box, Record, Splits
from dci_lightning.datamodules.benchmark import Benchmark, create_record
from dci_lightning.datamodules.download import download_file, download_hub_files, extract_archive
from dci_lightning.datamodules.readers.rows import read_rows
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.datamodules.splits import get_patient_groups
from dci_lightning.utils.errors import UserError, require

FILES = {"train": ["train.json"], "val": ["validate.json", "validation.json"], "test": ["test.json"]}
COLUMNS = ("qid", "img_name", "question", "answer", "answer_type", "q_lang")
SIZES = {"en": {"train": 4919, "val": 1053, "test": 1061}, "zh": {"train": 4916, "val": 1046, "test": 1033}}
MODALITIES = {"ct": "CT", "mri": "MRI", "xray": "X-Ray"}
METADATA_COLUMNS = ("modality", "organ", "question_type")


class SLAKE(Benchmark):
    """SLAKE.

    `root` holds `train.json`, `validate.json` or `validation.json`, `test.json` and `imgs/`. The boxes in each
    `detection.json` are the regions of the visual dictionary, and supervise the heat maps. One training question has an
    empty answer, and is omitted. The group columns are `modality`, `organ` (the files' `location`) and `question_type`.

    Chinese needs a multilingual text encoder, such as `sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2`.

    With `held_out_modality`, the test split is that modality's test and training questions, and its validation
    questions are unused, as in [SURE-VQA](https://github.com/IML-DKFZ/sure-vqa). For X-Ray that is 361 + 1,423
    questions on 152 images, and 25% of their answers are absent from training. Unlike in SURE-VQA, there is no
    in-distribution test split, and answers are scored by exact match, not by a language model.

    Args:
        language: The language of the questions.
        held_out_modality: CT, MRI or X-Ray. Trains and validates on the other two, and tests on this one.
    """

    directory_name = "slake"
    address = "https://huggingface.co/datasets/BoKelvin/SLAKE"
    metadata_columns = METADATA_COLUMNS

    def __init__(
        self, language: Literal["en", "zh", "both"] = "en", held_out_modality: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.languages: list[str] = list(SIZES) if language == "both" else [language]
        self.held_out_modality = MODALITIES.get((held_out_modality or "").lower().replace("-", ""))
        require(
            self.held_out_modality or not held_out_modality,
            f"held_out_modality ({held_out_modality}) must be one of {', '.join(MODALITIES.values())}.",
        )
        self._held_out_ids: set[str] = set()

    @property
    def variant(self) -> str:
        name = f"SLAKE, {' and '.join(self.languages)}"
        return f"{name}, {self.held_out_modality} held out" if self.held_out_modality else name

    @property
    def published(self) -> dict[str, int]:
        return {} if self.held_out_modality else self._get_language_sizes()

    @property
    def expected_sizes(self) -> dict[str, int]:
        return self.published or self._get_language_sizes()

    def _get_language_sizes(self) -> dict[str, int]:
        return {split: sum(SIZES[language][split] for language in self.languages) for split in FILES}

    def download(self, directory: Path) -> None:
        download_hub_files(self.hub, "BoKelvin/SLAKE", ["*.json", "imgs.zip"], directory)
        extract_archive(directory / "imgs.zip", directory)

    def read_directory(self, directory: Path) -> Splits:
        splits = _read_splits(self, directory, self.find_path(directory, "imgs"), self.languages)
        self._held_out_ids = {
            record.id
            for records in splits.values()
            for record in records
            if record.metadata["modality"] == self.held_out_modality
        }
        return splits

    def complete_splits(self, splits: Splits) -> Splits:
        if self.held_out_modality:
            # As in SURE-VQA, the modality's training questions join the test split.
            test = [record for name in ("test", "train") for record in splits[name] if record.id in self._held_out_ids]
            require(test, f"held_out_modality is {self.held_out_modality}, but no question has that modality.")
            splits = {name: [r for r in splits[name] if r.id not in self._held_out_ids] for name in ("train", "val")}
            splits["test"] = test
        return super().complete_splits(splits)


class SLAKECP(Benchmark):
    """SLAKE-CP. Its images are in a `slake` directory beside its own.

    `root` holds `train.json`, `validate.json` and `test.json`. The test split pairs questions with new answers. One
    test question has an empty answer, and counts as wrong. A few frequent pairs dominate the `new_pairings` validation
    split, so its accuracy is noisy.

    Args:
        validation: The published validation split does not shift as the test split does. new_pairings
            replaces it with question-answer pairs held out of training.
    """

    directory_name = "slake-cp"
    address = "https://github.com/miccai20231/SLAKE-CP"
    metadata_columns = METADATA_COLUMNS
    files_url = "https://raw.githubusercontent.com/miccai20231/SLAKE-CP/37a8b27ad941257c0aa73f81ee3b613fa2c4c10a"
    sha256: ClassVar[dict[str, str]] = {
        "train.json": "e8686e1ddef9633d44de68b52338b0c45330ed12b0a1abedcdf007453f2e990b",
        "validate.json": "65de49221500cfcc710b8a514a42a4d1482a054ea67e5287baecf4f6ac69a071",
        "test.json": "fb61d3eb160b0dee35682e2a23fd19393614cd2c8510273cfeda5d2d71b8818b",
    }

    def __init__(self, validation: Literal["published", "new_pairings"] = "published", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.validation = validation

    @property
    def variant(self) -> str:
        return "SLAKE-CP" if self.validation == "published" else "SLAKE-CP, validated on new pairings"

    @property
    def published(self) -> dict[str, int]:
        return {"train": 4919, "val": 1045, "test": 1069}

    def get_directory(self) -> Path:
        if self.root is None:
            SLAKE().get_directory()
        return super().get_directory()

    def download(self, directory: Path) -> None:
        for name, sha256 in self.sha256.items():
            download_file(f"{self.files_url}/{name}", directory / name, sha256)

    def read_directory(self, directory: Path) -> Splits:
        image_directory = self.find_path(directory, "imgs", f"../{SLAKE.directory_name}/imgs")
        return _read_splits(self, directory, image_directory.resolve(), ["en"])

    def get_split_groups(self, records: Sequence[Record]) -> list[str]:
        """Return each record's group name. Validation data is held out in whole groups."""
        if self.validation == "published":
            return get_patient_groups(records)
        return [f"{normalize_text(record.question)} {normalize_text(record.answer)}" for record in records]

    def complete_splits(self, splits: Splits) -> Splits:
        if self.validation == "published":
            return splits
        return self.split_validation(splits, self.get_split_groups(splits["train"]), "question-answer pair")


def _read_boxes(image: Path) -> tuple[tuple[str, Box], ...]:
    """Read the organs and diseases that SLAKE's authors annotated on an image."""
    path = image.with_name("detection.json")
    try:
        annotations = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
        return tuple((name, (x, y, x + w, y + h)) for item in annotations for name, (x, y, w, h) in item.items())
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f'{path} is malformed. The expected format is [{{"Liver": [x, y, w, h]}}].') from error


def _read_splits(datamodule: Benchmark, directory: Path, image_directory: Path, languages: list[str]) -> Splits:
    @cache
    def resolve_image(name: str) -> tuple[Path, tuple[tuple[str, Box], ...]]:
        return image_directory / name, _read_boxes(image_directory / name)

    def convert_row(row: Row) -> Record:
        image, boxes = resolve_image(row.get_text("img_name"))
        question_type = row.get_text("content_type").lower()
        values = (row.get_text("modality"), row.get_text("location"), question_type)
        metadata = dict(zip(METADATA_COLUMNS, values, strict=True))
        return create_record(
            row, row.get_text("qid"), image, boxes=boxes, question_type=question_type, metadata=metadata
        )

    return {
        split: [
            convert_row(row)
            for row in read_rows(datamodule.find_path(directory, *names), COLUMNS)
            if row.get_text("q_lang") in languages
        ]
        for split, names in FILES.items()
    }
