"""Convert the rows of a user's tables to records."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.choices import is_choice_letter, resolve_choice
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers import answers
from dci_lightning.datamodules.readers.boxes import read_boxes
from dci_lightning.datamodules.readers.columns import FIELD_COLUMNS, ColumnMapping
from dci_lightning.datamodules.readers.image_columns import check_unused_image_columns
from dci_lightning.datamodules.readers.images import (
    ImageResolver,
    extract_embedded_image,
    list_cell_items,
    resolve_index_references,
)
from dci_lightning.datamodules.readers.labels import LabelCell, LabelReader
from dci_lightning.datamodules.readers.lists import expand_conversations, remove_image_tags
from dci_lightning.datamodules.readers.metadata import select_metadata, validate_columns
from dci_lightning.datamodules.readers.path_patients import find_path_patients
from dci_lightning.datamodules.readers.patients import canonicalize_patient, check_unused_columns
from dci_lightning.datamodules.readers.schema import BINARY_CELL, Row, RowError, normalize_column_name
from dci_lightning.datamodules.readers.split_column import find_split_column, parse_split
from dci_lightning.utils.errors import quote_cell, raise_if_problems, require, summarize_items

DITTO_MARKS = frozenset(['"', "''", "”", "〃"])
# The key of a field that has no column. Header cells cannot have it, because they are stripped.
NO_COLUMN = " "
# Without a patient, a split at least keeps the images of one lesion together.
LESION_COLUMN = "lesion_id"


class RecordReader:
    """Collects the records of one data set from one or more tables.

    Args:
        mapping: The `columns` setting.
        root: The directory that image paths are relative to. None means each table's own.
        group_columns: The columns to copy into `Record.metadata`.
        confounder_columns: The columns to copy into `Record.confounders`. A table need not have them.
        answer_separator: The setting of `Table`.
        answer_lists: The setting of `Table`.
        require_answers: False for prediction, which needs neither answers nor splits.
        labels: For a table of labels, what converts them to questions.
        patient_pattern: The setting of `Table`.

    Attributes:
        records: The records so far, in row order.
        splits: Each record's split. Empty if it has none.
        notes: Messages for the data summary.
    """

    def __init__(
        self,
        mapping: ColumnMapping,
        root: Path | None,
        group_columns: Sequence[str],
        answer_separator: str | None,
        answer_lists: answers.AnswerLists | None,
        require_answers: bool,
        confounder_columns: Sequence[str] = (),
        labels: LabelReader | None = None,
        patient_pattern: re.Pattern[str] | None = None,
    ) -> None:
        self.labels, self.patient_pattern = labels, patient_pattern
        self._label_cells: list[list[LabelCell]] = []
        self.mapping, self.root, self.require_answers = mapping, root, require_answers
        self.group_columns = [normalize_column_name(name) for name in group_columns]
        self.confounder_columns = confounder_columns
        self.answer_separator, self.answer_lists = answer_separator, answer_lists
        self.records: list[Record] = []
        self.splits: list[str] = []
        self.notes: list[str] = []
        self._origins_by_problem: dict[str, list[str]] = defaultdict(list)
        self._implicitly_typed: list[Record] = []
        self._row_count = 0

    def add_table(self, source: str, directory: Path, rows: Iterable[Row], file_split: str = "") -> None:
        """Add a table's rows. `file_split` is the split that the whole table was given for, if any."""
        rows, columns = self._load_rows(rows)
        require(rows, f"{source} has no rows.")
        fields = self.mapping.resolve_columns(columns)
        validate_columns(source, self.group_columns, dict.fromkeys([*columns, *fields]))
        resolve_index_references(rows, fields.get("image", NO_COLUMN))
        choice_columns = [] if self.labels else self._find_choice_columns(columns, fields)
        label_columns = self.labels.names if self.labels else {}
        used_columns = {*fields.values(), *choice_columns, *label_columns, *FIELD_COLUMNS["image"]}
        unused_columns = [column for column in columns if column not in used_columns]
        if self.require_answers and not file_split:
            self._infer_split_column(source, rows, unused_columns, fields)
        if fields.get("patient", "patient") != "patient":
            self.notes.append(f"The patient column of {source} is {quote_cell(fields['patient'])}.")
        fields = dict.fromkeys(FIELD_COLUMNS, NO_COLUMN) | fields
        prefer_letter = bool(choice_columns) and 2 * sum(
            is_choice_letter(str(row.cells.get(fields["answer"])).strip()) for row in rows
        ) > len(rows)
        image_cells = (row.cells.get(column) for row in rows for column in self._get_image_columns(fields))
        resolver = ImageResolver(self.root or directory, chain.from_iterable(map(list_cell_items, image_cells)))
        valid_rows, records = [], []
        for row in rows:
            self._row_count += 1
            try:
                record = self._create_record(row, fields, resolver, choice_columns, prefer_letter)
                split = self._read_split(row, fields["split"], file_split) if self.require_answers else ""
                if self.labels:
                    self._label_cells.append(self.labels.read_cells(row))
            except RowError as error:
                self._origins_by_problem[error.reason].append(row.origin)
                continue
            records.append(record)
            self.splits.append(split)
            valid_rows.append(row)
        self.records += records
        if resolver.relocation:
            self.notes.append(
                "No image of {} is at its stated path. {} is read from {}.".format(source, *resolver.relocation)
            )
        if not self.mapping.lists_image_columns:
            other_columns = [c for c in columns if c not in {*fields.values(), *choice_columns, *label_columns}]
            pairs = list(zip(valid_rows, records, strict=True))
            check_unused_image_columns(source, pairs, other_columns, fields["image"], resolver)
        if records and self.require_answers and "patient" not in self.mapping.explicit_columns:
            has_patient_column = any(record.patient for record in records)
            if self.patient_pattern or not has_patient_column:
                self._infer_patients(source, valid_rows, records, fields["image"])
            unused_columns = [column for column in unused_columns if column != fields["split"]]
            groups = [record.patient or record.image for record in records]
            check_unused_columns(source, valid_rows, groups, unused_columns, has_patient_column)

    def _get_image_columns(self, fields: dict[str, str]) -> list[str]:
        return [fields.get(name, NO_COLUMN) for name in self.mapping.image_fields]

    def _infer_patients(self, source: str, rows: Sequence[Row], records: Sequence[Record], image_column: str) -> None:
        cells = (list_cell_items(row.cells.get(image_column))[0] for row in rows)
        paths = [cell if isinstance(cell, str) else "" for cell in cells]
        if patients := find_path_patients(source, paths, self.patient_pattern):
            self.notes.append(f"The patients of {source} are read from its image paths.")
        elif all(patients := [canonicalize_patient(row.get_text(LESION_COLUMN)) for row in rows]):
            self.notes.append(f"{source} names no patients, so {LESION_COLUMN} identifies them.")
        else:
            return
        for record, patient in zip(records, patients, strict=True):
            record.patient = patient
            record.metadata |= {"patient": patient} if "patient" in record.metadata else {}

    def finalize_records(self, source: str) -> list[str]:
        """Apply the steps that depend on all rows, and return the problems, one for each cause."""
        select_metadata(self.records, self.group_columns, self.confounder_columns)
        if respelled := answers.find_boolean_spellings(self.records):
            spellings = sorted({f"{quote_cell(record.answer)} as {meaning}" for record, meaning in respelled})
            self.notes.append(f"{len(respelled):,} answer(s) are respelled: {summarize_items(spellings)}.")
            for record, meaning in respelled:
                record.answer = meaning
        for record in self._implicitly_typed:
            record.answer_type = "closed" if record.choices else answers.infer_answer_type(record.answer)
        if any(self.splits) and not all(self.splits):
            pairs = zip(self.records, self.splits, strict=True)
            self._origins_by_problem["the split is empty"] += [record.origin for record, split in pairs if not split]
        problems = [f"{summarize_items(origins)}: {reason}" for reason, origins in self._origins_by_problem.items()]
        problems = self._find_duplicate_ids() + problems
        if self.labels:
            # An invalid row may be the only one that shows a column's kind.
            raise_if_problems(problems, source)
            questions = self.labels.create_questions(self.records, self._label_cells, not self.require_answers)
            if unlabeled_count := questions.count([]):
                self.notes.append(f"{unlabeled_count:,} row(s) have no label, and so no question.")
            if constant := summarize_items(self.labels.constant_findings):
                self.notes.append(f"Labels with only one answer (an empty cell is not a no): {constant}.")
            self.splits = [split for split, records in zip(self.splits, questions, strict=True) for _ in records]
            self.records = [record for records in questions for record in records]
        return problems

    def _load_rows(self, rows: Iterable[Row]) -> tuple[list[Row], list[str]]:
        """Return the rows and their columns. Embedded images go to the cache row by row, to bound memory."""
        loaded_rows = []
        columns: dict[str, None] = {}
        image_columns: list[str] = []
        for row in expand_conversations(rows):
            cells = row.cells
            if not cells.keys() <= columns.keys():
                columns |= dict.fromkeys(cells)
                image_columns = self._get_image_columns(self.mapping.resolve_columns(columns))
            if not row.problem:
                cells |= {column: extract_embedded_image(cells[column]) for column in image_columns if column in cells}
            for column, cell in cells.items():
                if type(cell) is not str and (isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)):
                    cells[column] = BINARY_CELL
            loaded_rows.append(row)
        return loaded_rows, [column for column in columns if column]

    def _find_choice_columns(self, columns: Sequence[str], fields: dict[str, str]) -> list[str]:
        if "choices" in fields:
            return [fields["choices"]]
        if "choices" in self.mapping.explicit_columns:
            return []
        return answers.find_choice_columns(set(columns) - set(fields.values()))

    def _infer_split_column(
        self, source: str, rows: Sequence[Row], unused_columns: Sequence[str], fields: dict[str, str]
    ) -> None:
        if "split" in self.mapping.explicit_columns:
            return
        if "split" in fields and any(str(row.cells.get("split") or "").strip() for row in rows):
            return
        if column := find_split_column(source, rows, unused_columns):
            fields["split"] = column
            self.notes.append(f"The split column of {source} is {quote_cell(column)}.")

    def _create_record(
        self, row: Row, fields: dict[str, str], resolver: ImageResolver, choice_columns: list[str], prefer_letter: bool
    ) -> Record:
        if row.problem:
            raise RowError(row.problem)
        image, *further_images = resolver.resolve_images(row, self._get_image_columns(fields))
        question, accepted = "", []
        if not self.labels:
            question = remove_image_tags(row.get_text(fields["question"]))
            accepted = answers.read_answers(row, fields["answer"], self.answer_separator, self.answer_lists)
            if self.require_answers and not accepted:
                raise RowError("the answer is empty")
        choices: tuple[str, ...] = ()
        if choice_columns:
            accepted, choices = _apply_choices(row, accepted, choice_columns, prefer_letter)
        answer, *alternatives = accepted or [""]
        if question in DITTO_MARKS or answer in DITTO_MARKS:
            raise RowError("a cell is only a quotation mark; write out the text that it repeats")
        answer_type = row.get_text(fields["answer_type"]).lower()
        if answer_type not in ("", "open", "closed"):
            raise RowError(f"the answer_type is {quote_cell(answer_type)}, not open or closed")
        record = Record(
            row.get_text(fields["id"]) or str(self._row_count),
            image,
            question,
            answer,
            answer_type,
            row.get_text(fields["question_type"]).lower(),
            row.origin,
            canonicalize_patient(row.get_text(fields["patient"])),
            boxes=() if fields["box"] == NO_COLUMN else read_boxes(row, fields["box"]),
            alternative_answers=tuple(alternatives),
            choices=choices,
            further_images=tuple(further_images),
        )
        for name in (*self.group_columns, *self.confounder_columns):
            column = name if fields.get(name, NO_COLUMN) == NO_COLUMN else fields[name]
            record.metadata[name] = record.patient if column == fields["patient"] else row.get_text(column)
        if not answer_type and not self.labels:
            self._implicitly_typed.append(record)
        return record

    @staticmethod
    def _read_split(row: Row, column: str, file_split: str) -> str:
        if not (text := row.get_text(column)):
            return file_split
        if (split := parse_split(text)) is None:
            raise RowError(f"the split is {quote_cell(text)}, not train, val or test")
        if file_split and split != file_split:
            raise RowError(
                f"the split is {split}, but the file is --data.{file_split}_table; "
                "to ignore the column, use --data.columns '{split: null}'"
            )
        return split

    def _find_duplicate_ids(self) -> list[str]:
        if len({record.id for record in self.records}) == len(self.records):
            return []
        origins_by_id = defaultdict(list)
        for record in self.records:
            origins_by_id[record.id].append(record.origin)
        duplicates = [
            f"{quote_cell(identifier)} ({summarize_items(origins, limit=3)})"
            for identifier, origins in origins_by_id.items()
            if len(origins) > 1
        ]
        return [
            f"duplicate ids: {summarize_items(duplicates)}; make them unique, or number the rows with "
            "--data.columns '{id: null}', adding 'patient: id' if the column identifies patients"
        ]


def _apply_choices(
    row: Row, accepted: Sequence[str], choice_columns: Sequence[str], prefer_letter: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Return the accepted answers as the text of choices, and the distinct choices."""
    choices = answers.read_choices(row, choice_columns)
    if not choices:
        return list(accepted), ()
    resolved = []
    for answer in accepted:
        text = resolve_choice(answer, choices, prefer_letter)
        # PMC-VQA's first version has a free-text answer, and its letter in this column.
        text = text or resolve_choice(row.get_text("answer_label"), choices, prefer_letter=True)
        if text is None:
            raise RowError(
                "the answer is neither the letter nor the text of a choice; "
                "to ignore the choices, use --data.columns '{choices: null}'"
            )
        resolved.append(text)
    return resolved, tuple({normalize_text(text): text for text in choices.values()}.values())
