"""VQA-RAD, from the authors' release or from the trainset.json and testset.json that most other projects use."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.benchmark import Benchmark, create_record
from dci_lightning.datamodules.download import download_file, extract_archive
from dci_lightning.datamodules.readers.rows import read_rows
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.datamodules.splits import get_patient_groups, split_by_group

RELEASE = "VQA_RAD Dataset Public.json"
IMAGES = "VQA_RAD Image Folder"
COLUMNS = ("qid", "image_name", "question", "answer", "answer_type", "phrase_type")
# Ends the id of a frame: a templated paraphrase of a question.
FRAME_SUFFIX = "-frame"
IMAGE_DISJOINT_TEST_SHARE = 0.2


class VQARAD(Benchmark):
    """VQA-RAD.

    `root` holds the release, `VQA_RAD Dataset Public.json` and `VQA_RAD Image Folder/`. It may instead hold
    `trainset.json` and `testset.json`, with `images/` or a `vqa-rad` directory beside it. Those files do not link the
    paraphrases, so the links are inferred from the row order, and the subset `no_rewording` has 157 questions in place
    of 152. Use the release for figures that you report.

    The published training set is the release's 1,797 non-test rows, and every row's frame: a templated paraphrase. 284
    frames paraphrase a test question, with its image and its answer. The values of `split` are:

    - `clean` omits those 284, and validates on whole groups of paraphrases.
    - `published` validates on questions whose frames stay in training, as the test questions' do. Results also have
        `no_rewording`: the test questions with no paraphrase in training.
    - `image_disjoint` pools all 2,248 questions. With `split_seed` 0, its experiment has 189 training, 60 validation
        and 65 test images. The frames of held-out images are omitted, because each would score a question twice.

    The group columns are `organ` and `question_type`.

    Args:
        split: The published split trains on paraphrases of test questions, and the clean one omits them. In both,
            every test image has training questions. In image_disjoint, no image is in two splits.
    """

    directory_name = "vqa-rad"
    address = "https://osf.io/89kps/"
    questions_url = "https://osf.io/download/6qdas/"
    questions_sha256 = "948b7156059b864cf72344fb10669233526b175c243e5a046d20d4201d297a95"
    images_url = "https://files.osf.io/v1/resources/89kps/providers/osfstorage/5b21453986d8510011c277bc/?zip="
    metadata_columns = ("organ", "question_type")

    def __init__(self, split: Literal["clean", "published", "image_disjoint"] = "clean", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.split = split

    @property
    def variant(self) -> str:
        return f"VQA-RAD, {self.split.replace('_', '-')} split"

    @property
    def published(self) -> dict[str, int]:
        return {} if self.split == "image_disjoint" else {"train": 2780 if self.split == "clean" else 3064, "test": 451}

    @property
    def expected_sizes(self) -> dict[str, int]:
        return self.published or VQARAD("published").published

    def download(self, directory: Path) -> None:
        download_file(self.questions_url, directory / RELEASE, self.questions_sha256)
        extract_archive(download_file(self.images_url, directory / "images.zip"), directory / IMAGES)

    def read_directory(self, directory: Path) -> Splits:
        questions_path = self.find_path(directory, RELEASE, "trainset.json")
        image_directory = self.find_path(directory, IMAGES, "images", f"../{self.directory_name}/{IMAGES}")
        if questions_path.name == RELEASE:
            train, test = _read_release(questions_path, image_directory)
        else:
            train, test = _read_split_files(questions_path, self.find_path(directory, "testset.json"), image_directory)
            self.notes.append("These files do not link paraphrases, so the links are inferred from the row order.")
        if self.split == "clean":
            test_groups = {record.wording_group for record in test}
            train = [record for record in train if record.wording_group not in test_groups]
        elif self.split == "published":
            test = _mark_no_rewording(test, train)
        return {"train": train, "test": test}

    def get_split_groups(self, records: Sequence[Record]) -> list[str]:
        """Return each record's group name. Validation data is held out in whole groups."""
        if self.split == "image_disjoint":
            return get_patient_groups(records)
        return [record.wording_group for record in records]

    def complete_splits(self, splits: Splits) -> Splits:
        if self.split == "image_disjoint":
            return self._split_by_image([*splits["train"], *splits["test"]])
        splits = self.split_validation(splits, self.get_split_groups(splits["train"]), "group of paraphrases")
        if self.split == "published":
            # Like a test question, a validation question leaves its frames in training.
            splits["train"] += [record for record in splits["val"] if record.id.endswith(FRAME_SUFFIX)]
            splits["val"] = _mark_no_rewording(_remove_frames(splits["val"]), splits["train"])
        return splits

    def _split_by_image(self, records: list[Record]) -> Splits:
        groups = self.get_split_groups(records)
        train, test = split_by_group(records, groups, IMAGE_DISJOINT_TEST_SHARE, ["test", self.split_seed])
        self.notes.append("Test is held out from all questions, by image. The frames of held-out images are omitted.")
        splits = self.split_validation({"train": train}, self.get_split_groups(train), "image")
        # As in the published test split, only the clinicians' questions are scored. A frame would count one twice.
        return {"train": splits["train"], "val": _remove_frames(splits["val"]), "test": _remove_frames(test)}


def _remove_frames(records: list[Record]) -> list[Record]:
    return [record for record in records if not record.id.endswith(FRAME_SUFFIX)]


def _mark_no_rewording(held_out: list[Record], train: list[Record]) -> list[Record]:
    train_groups = {record.wording_group for record in train}
    return [r if r.wording_group in train_groups else replace(r, subset="no_rewording") for r in held_out]


def _create_record(row: Row, image_directory: Path, wording_group: str) -> Record:
    question_type = row.get_text("question_type").split(",")[0].strip().lower()
    return create_record(
        row,
        row.get_text("qid"),
        image_directory / row.get_text("image_name"),
        wording_group=wording_group,
        question_type=question_type,
        metadata={"organ": row.get_text("image_organ"), "question_type": question_type},
    )


def _read_release(path: Path, image_directory: Path) -> tuple[list[Record], list[Record]]:
    """The published training set is the rows not marked as test, and every row's frame."""
    train: list[Record] = []
    test: list[Record] = []
    for row in read_rows(path, [*COLUMNS, "qid_linked_id", "question_frame"]):
        record = _create_record(row, image_directory, row.get_text("qid_linked_id"))
        (test if row.get_text("phrase_type").startswith("test") else train).append(record)
        if (frame := row.get_text("question_frame")) not in ("NULL", ""):
            train.append(replace(record, id=record.id + FRAME_SUFFIX, question=frame))
    return train, test


def _read_split_files(train_path: Path, test_path: Path, image_directory: Path) -> tuple[list[Record], list[Record]]:
    """In qid order, a frame follows its question, and a paraphrase is adjacent to it with the same answer."""
    rows = [(row, path == test_path) for path in (train_path, test_path) for row in read_rows(path, COLUMNS)]
    train: list[Record] = []
    test: list[Record] = []
    group, previous_key = "", None
    for row, is_test in sorted(rows, key=lambda pair: pair[0].get_text("qid").zfill(12)):
        is_frame = row.get_text("phrase_type") == "frame"
        if not is_frame:
            key = (row.get_text("image_name"), normalize_text(row.get_text("answer")), is_test)
            group, previous_key = group if key == previous_key else row.get_text("qid"), key
        record = _create_record(row, image_directory, group)
        (test if is_test else train).append(replace(record, id=record.id + FRAME_SUFFIX * is_frame))
    return train, test
