"""The user's own questions and images."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.readers.answers import AnswerLists, find_contradictions
from dci_lightning.datamodules.readers.columns import ColumnMapping
from dci_lightning.datamodules.readers.objects import read_dataset
from dci_lightning.datamodules.readers.records import RecordReader
from dci_lightning.datamodules.readers.rows import READERS, read_unvalidated_rows
from dci_lightning.datamodules.readers.schema import Row, Schema
from dci_lightning.datamodules.readers.split_column import parse_split
from dci_lightning.datamodules.splits import get_patient_groups, require_patients, split_by_group
from dci_lightning.utils.errors import UserError, get_first_line, require, summarize_items
from dci_lightning.utils.hub import HUB_NAME

# The key of the rows that have no split.
UNDIVIDED = ""


class Table(VQADataModule):
    """A table with the columns image, question and answer.

    Args:
        table: A CSV, TSV, JSON, JSONL, Parquet or xlsx file, or a Hub data set as OWNER/NAME.
        root: The directory that image paths are relative to. By default, the table's own directory.
        columns: The table's column for each field, such as {image: file, answer: label}. Null means that the
            field has no column, as in {patient: null}. For a file without a header, give positions from 1.
        test_share: Share of the rows held out for testing when the table has no split column.
        train_table: The training file, when each split has its own file. Replaces table.
        val_table: The validation file, when each split has its own file.
        test_table: The test file, when each split has its own file.
        answer_separator: Separates the accepted answers in one cell: hash for #, other text such as ';', or none.
        answer_lists: What a list of answers means: alternatives that are each correct, or one set-valued answer.
    """

    # The settings that hold file system paths. A table may also be a Hub name.
    path_settings: ClassVar[tuple[str, ...]] = ("table", "root", "train_table", "val_table", "test_table")

    def __init__(
        self,
        table: str | None = None,
        root: str | None = None,
        columns: dict[str, int | str | None] | None = None,
        test_share: float = 0.2,
        train_table: str | None = None,
        val_table: str | None = None,
        test_table: str | None = None,
        answer_separator: str | None = None,
        answer_lists: AnswerLists | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        sources = {UNDIVIDED: table, "train": train_table, "val": val_table, "test": test_table}
        self.sources = {split: str(source) for split, source in sources.items() if source}
        require(self.sources, "Name the table of questions with --data.table FILE.")
        require(
            not table or len(self.sources) == 1,
            f"--data.table ({table}) cannot be combined with train_table, val_table or test_table. "
            "Set those that do not apply to null.",
        )
        require(0 < test_share < 1, f"test_share ({test_share}) must be between 0 and 1.")
        self.root = Path(root).expanduser() if root else None
        self.mapping = ColumnMapping(columns or {})
        self.test_share, self.answer_separator, self.answer_lists = test_share, answer_separator, answer_lists

    @property
    def variant(self) -> str:
        return ", ".join(Path(source).name for source in self.sources.values())

    def read_splits(self) -> Splits:
        reader = self._read_tables(require_answers=True)
        self.notes += reader.notes
        splits: Splits = {}
        for split, record in zip(reader.splits, reader.records, strict=True):
            splits.setdefault(split, []).append(record)
        return splits

    def complete_splits(self, splits: Splits) -> Splits:
        records = [record for split_records in splits.values() for record in split_records]
        if pairs := [f"{first.origin} and {second.origin}" for first, second in find_contradictions(records)]:
            self.notes.append(f"Contradictory answers to one question about one image: {summarize_items(pairs)}.")
        has_patients = any(record.patient for record in records)
        if UNDIVIDED in splits:
            groups = get_patient_groups(records)
            train, test = split_by_group(records, groups, self.test_share, ["test", self.split_seed])
            self.notes.append(f"Test is held out from the table, by {'patient' if has_patients else 'image'}.")
            splits = {"train": train, "test": test}
        elif has_patients:
            if "val" not in splits:
                require_patients(splits.get("train", []))
            if origins := [record.origin for record in records if not record.patient]:
                self.notes.append(f"Not checked for patient overlap, as it is empty: {summarize_items(origins)}.")
        return super().complete_splits(splits)

    def get_records(self, split: str) -> list[Record]:
        return self._prediction_records if split == "predict" else super().get_records(split)

    @cached_property
    def _prediction_records(self) -> list[Record]:
        return self.validate_records({"all": self._read_tables(require_answers=False).records})["all"]

    def _read_tables(self, require_answers: bool) -> RecordReader:
        reader = RecordReader(
            self.mapping,
            self.root,
            self.group_columns,
            self.answer_separator,
            self.answer_lists,
            require_answers,
            self.stratum_columns,
        )
        schema = self.mapping.create_schema(require_answers)
        for split, source in self.sources.items():
            path = Path(source).expanduser()
            is_hub_name = HUB_NAME.fullmatch(source) and path.suffix.lower() not in READERS and not path.exists()
            if path.is_dir() or is_hub_name:
                rows = _read_hub_rows(source if is_hub_name else str(path), schema)
            else:
                rows = read_unvalidated_rows(path, schema)
            if len(self.sources) > 1:
                rows = _add_file_name(rows, path.name)
            reader.add_table(path.name, path if path.is_dir() else path.parent, rows, split)
        self.problems += reader.finalize_records()
        return reader


def _add_file_name(rows: Iterator[Row], file_name: str) -> Iterator[Row]:
    for row in rows:
        row.origin = f"{file_name} {row.origin.removeprefix(f'{file_name} ')}"
        yield row


def _read_hub_rows(source: str, schema: Schema) -> Iterator[Row]:
    import datasets

    try:
        hub_splits = datasets.load_dataset(source)
    except Exception as error:
        raise UserError(f"{source} is neither a file nor a Hub data set: {get_first_line(error)}") from None
    for split, dataset in hub_splits.items():
        # A single split is an undivided table, whatever its name, unless it is a test set.
        is_given_split = len(hub_splits) > 1 or parse_split(split) == "test"
        for row in read_dataset(source, dataset, schema, split):
            if is_given_split:
                row.cells.setdefault("split", split)
            yield row
