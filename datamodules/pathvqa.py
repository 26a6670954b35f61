"""PathVQA, from the Hub's Parquet files or from JSONL files beside image directories."""

from pathlib import Path

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.benchmark import Benchmark, create_record
from dci_lightning.datamodules.download import download_hub_files
from dci_lightning.datamodules.readers.images import ImageResolver, extract_embedded_image
from dci_lightning.datamodules.readers.rows import read_rows
from dci_lightning.datamodules.readers.schema import Row

STEMS = {"train": ["train"], "val": ["validation", "val"], "test": ["test"]}
JSON_LINES_COLUMNS = ("img_id", "question", "answer")
QUESTION_WORDS = ("what", "where", "how", "why", "when", "whose", "who")


class PathVQA(Benchmark):
    """PathVQA.

    `root` holds `data/{train,validation,test}-*.parquet`. It may instead hold `{train,test}.jsonl`, with the fields
    `img_id`, `question` and `answer`, and `images/{train,test}/<img_id>.jpg`. Identical JSONL rows count once, as in
    the Parquet files. Without a validation file, that split is held out from training by image.

    A closed question is one whose answer is yes or no. The group column is `question_type`.
    """

    directory_name = "pathvqa"
    address = "https://huggingface.co/datasets/flaviagiammarino/path-vqa"
    metadata_columns = ("question_type",)

    @property
    def variant(self) -> str:
        return "PathVQA"

    @property
    def published(self) -> dict[str, int]:
        return {"train": 19654, "val": 6259, "test": 6719}

    def download(self, directory: Path) -> None:
        download_hub_files(self.hub, "flaviagiammarino/path-vqa", ["data/*.parquet"], directory)

    def read_directory(self, directory: Path) -> Splits:
        is_parquet = any(directory.glob("train-*.parquet")) or self.find_path(directory, "train.jsonl", "data").is_dir()
        read_split = self._read_parquet if is_parquet else self._read_json_lines
        return {
            split: records
            for split, stems in STEMS.items()
            for stem in stems
            if (records := read_split(directory, stem))
        }

    def _read_parquet(self, directory: Path, stem: str) -> list[Record]:
        paths = sorted([*directory.glob(f"{stem}-*.parquet"), *directory.glob(f"data/{stem}-*.parquet")])
        rows = (row for path in paths for row in read_rows(path, ["image", "question", "answer"]))
        resolver = ImageResolver(directory)
        records = []
        for index, row in enumerate(rows):
            row.cells["image"] = extract_embedded_image(row.cells["image"])
            records.append(_create_record(row, f"{stem}-{index}", resolver.resolve_image(row, "image")))
        return records

    def _read_json_lines(self, directory: Path, stem: str) -> list[Record]:
        path = directory / f"{stem}.jsonl"
        rows = list(read_rows(path, JSON_LINES_COLUMNS)) if path.exists() else []
        # The Hub's files, which the published counts come from, have no exact duplicates.
        unique_rows: dict[tuple[object, ...], Row] = {}
        for row in rows:
            unique_rows.setdefault(tuple(row.cells.get(name) or "" for name in JSON_LINES_COLUMNS), row)
        if duplicate_count := len(rows) - len(unique_rows):
            self.notes.append(f"{path.name}: {duplicate_count} rows are exact duplicates, and count once.")
        images = {name: directory / "images" / stem / f"{name}.jpg" for name in {key[0] for key in unique_rows}}
        return [
            _create_record(row, f"{stem}-{index}", images[key[0]])
            for index, (key, row) in enumerate(unique_rows.items())
        ]


def _create_record(row: Row, identifier: str, image: Path) -> Record:
    record = create_record(row, identifier, image)
    first_word = record.question.lower().partition(" ")[0]
    record.question_type = (
        "yes or no" if record.answer_type == "closed" else first_word if first_word in QUESTION_WORDS else "other"
    )
    record.metadata["question_type"] = record.question_type
    return record
