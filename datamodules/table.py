"""The user's own questions and images."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.readers.answers import AnswerLists, find_contradictions
from dci_lightning.datamodules.readers.columns import ColumnMapping
from dci_lightning.datamodules.readers.labels import LabelReader, UncertainLabels, mark_findings
from dci_lightning.datamodules.readers.objects import read_dataset
from dci_lightning.datamodules.readers.path_patients import compile_patient_pattern
from dci_lightning.datamodules.readers.records import RecordReader
from dci_lightning.datamodules.readers.rows import READERS, read_unvalidated_rows
from dci_lightning.datamodules.readers.schema import DECOMPRESSORS, Row, Schema
from dci_lightning.datamodules.readers.split_column import parse_split
from dci_lightning.datamodules.readers.wordings import Wordings, sample_wording
from dci_lightning.datamodules.splits import get_patient_groups, require_patients, split_by_group
from dci_lightning.utils.errors import UserError, get_first_line, require, summarize_items
from dci_lightning.utils.hub import HUB_NAME

# The key of the rows that have no split.
UNDIVIDED = ""


class Table(VQADataModule):
    """A table with the columns image, question and answer, or with an image column and labels.

    Args:
        table: A CSV, TSV, JSON, JSONL, Parquet or xlsx file, or a Hub data set as OWNER/NAME.
        root: The directory that image paths are relative to. By default, the table's own directory.
        columns: The table's column for each field, such as {image: file, answer: label}. Null means that the
            field has no column, as in {patient: null}. For a file without a header, give positions from 1.
            For several images, list their columns in order, as in {image: [frontal, lateral]}.
        test_share: Share of the rows held out for testing when the table has no split column.
        train_table: The training file, when each split has its own file. Replaces table.
        val_table: The validation file, when each split has its own file.
        test_table: The test file, when each split has its own file.
        answer_separator: Separates the accepted answers in one cell: hash for #, other text such as ';', or none.
        answer_lists: What a list of answers means: alternatives that are each correct, or one set-valued answer.
        patient_pattern: A regular expression that finds the patient in an image's path, as its first group if any.
        label_columns: Columns to make questions from. Each holds 1 and 0, categories, or lists of findings.
        label_separator: Separates the findings in one cell of a label column, such as '|'.
        question_templates: The question about a label, such as {Edema: "Is there edema?"}. In a list, the further
            questions are paraphrases for training.
        uncertain_labels: What the label -1 means. With ignore, it is not asked about.
        vary_wording: Whether training questions about labels include paraphrases and negations.
    """

    # The settings that hold file system paths. A table may also be a Hub name.
    path_settings: ClassVar[tuple[str, ...]] = ("table", "root", "train_table", "val_table", "test_table")

    def __init__(
        self,
        table: str | None = None,
        root: str | None = None,
        columns: dict[str, int | str | list[int | str] | None] | None = None,
        test_share: float = 0.2,
        train_table: str | None = None,
        val_table: str | None = None,
        test_table: str | None = None,
        answer_separator: str | None = None,
        answer_lists: AnswerLists | None = None,
        patient_pattern: str | None = None,
        label_columns: list[str] | None = None,
        label_separator: str | None = None,
        question_templates: dict[str, str | list[str]] | None = None,
        uncertain_labels: UncertainLabels | bool | None = None,
        vary_wording: bool = True,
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
        require(
            not patient_pattern or "patient" not in self.mapping.explicit_columns,
            "patient_pattern cannot be combined with a patient in --data.columns.",
        )
        self.patient_pattern = compile_patient_pattern(patient_pattern) if patient_pattern else None
        # YAML reads an unquoted yes or no as a boolean.
        if isinstance(uncertain_labels, bool):
            uncertain_labels = "yes" if uncertain_labels else "no"
        require(
            label_columns or not (label_separator or question_templates or uncertain_labels),
            "label_separator, question_templates and uncertain_labels require --data.label_columns.",
        )
        self.label_columns, self.label_separator = label_columns or [], label_separator
        self.question_templates, self.uncertain_labels = question_templates or {}, uncertain_labels
        self.vary_wording = vary_wording
        self._wordings: dict[str, Wordings] = {}

    @property
    def variant(self) -> str:
        return ", ".join(Path(source).name for source in self.sources.values())

    def read_splits(self) -> Splits:
        reader = self._read_tables(require_answers=True)
        self.notes += reader.notes
        self._wordings = reader.labels.wordings if reader.labels and self.vary_wording else {}
        if not reader.labels:
            mark_findings(reader.records)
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

    def reword_training_record(self, record: Record) -> Record:
        wordings = self._wordings.get(record.finding)
        return sample_wording(record, wordings, self.split_seed) if wordings else record

    def read_table(self, source: str, schema: Schema) -> Iterator[Row]:
        """Return the rows of a file, or of a Hub data set."""
        path = Path(source).expanduser()
        if path.is_dir():
            return _read_hub_rows(str(path), schema)
        if HUB_NAME.fullmatch(source) and path.suffix.lower() not in (*READERS, *DECOMPRESSORS) and not path.exists():
            return _read_hub_rows(source, schema)
        return read_unvalidated_rows(path, schema)

    def get_records(self, split: str) -> list[Record]:
        return self._prediction_records if split == "predict" else super().get_records(split)

    @cached_property
    def _prediction_records(self) -> list[Record]:
        return self.validate_records({"all": self._read_tables(require_answers=False).records})["all"]

    def _read_tables(self, require_answers: bool) -> RecordReader:
        labels = LabelReader(self.label_columns, self.label_separator, self.question_templates, self.uncertain_labels)
        reader = RecordReader(
            self.mapping,
            self.root,
            self.group_columns,
            self.answer_separator,
            self.answer_lists,
            require_answers,
            self.stratum_columns,
            labels if self.label_columns else None,
            self.patient_pattern,
        )
        schema = self.mapping.create_schema(require_answers, list(labels.names))
        for split, source in self.sources.items():
            path, rows = Path(source).expanduser(), self.read_table(source, schema)
            if len(self.sources) > 1:
                rows = _add_file_name(rows, path.name)
            reader.add_table(path.name, path if path.is_dir() else path.parent, rows, split)
        self.problems += reader.finalize_records(self.variant)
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
