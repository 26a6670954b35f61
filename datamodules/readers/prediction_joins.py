"""Join any model's predictions with records: by id, or else by what the rows say about their questions."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_checks import JoinValidator, get_optional_text
from dci_lightning.datamodules.readers.prediction_files import (
    IS_POSITION,
    MISSING_COLUMN_HINT,
)
from dci_lightning.datamodules.readers.predictions import IdMismatchError, join_predictions
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.utils.errors import UserError, escape_control_characters, quote_cell, require, summarize_items

log = logging.getLogger(__name__)
# The most trailing components of an image's path that are compared.
MAX_PATH_DEPTH = 4
Keys = Sequence[Hashable]


def join_matching_data(
    data: Sequence[tuple[str, Sequence[Record]]], rows: Sequence[Row], source: Path
) -> dict[int, Predictions]:
    """Join `rows` with each of the named data sets that they answer, and return the results by index in `data`."""
    results, errors = {}, {}
    for index, (reference, records) in enumerate(data):
        try:
            results[index] = join_rows(records, rows, source, reference)
        except UserError as error:
            errors[abs(len(records) - len(rows))] = error
    if not results:
        raise errors[min(errors)]
    require(
        _has_questions(rows)
        or len({frozenset((r.id, r.image_hash, r.question) for r in data[i][1]) for i in results}) == 1,
        f"The ids of {source} fit several data sets: {summarize_items([data[index][0] for index in results])}. "
        "Add a question column, or give the output directory of `lightning score`.",
    )
    return results


def join_rows(records: Sequence[Record], rows: Sequence[Row], source: Path, reference: str) -> Predictions:
    """Return the unchanged texts of `rows`, from `read_prediction_file`, in the order of `records`."""
    has_questions = _has_questions(rows)
    ids = [row.get_text("id").removesuffix(".0") for row in rows]
    positions = [[str(start + index) for index in range(len(rows))] for start in (0, 1)]
    is_numbered = ids in positions or (bool(rows[0].cells.get(IS_POSITION)) and set(ids) in map(set, positions))
    id_error = None
    if any(ids):
        try:
            joined = join_predictions(records, rows, source, reference)
        except UserError as error:
            # If the ids are the data's own, a row with another question is a mistake, and not another numbering.
            if not has_questions or not (is_numbered or isinstance(error, IdMismatchError)):
                raise
            id_error = error
        else:
            is_unconfirmed = is_numbered and rows[0].cells.get(IS_POSITION) and not has_questions
            require(
                not is_unconfirmed or [record.id for record in records] in positions,
                f"The ids of {source} may be row numbers, and no question column confirms them. Add one, or if they "
                f"are the ids of {reference}, rename their column to id.",
            )
            return joined
    require(has_questions, f"{source} has no id column, and no question column to join by. {MISSING_COLUMN_HINT}")
    if is_numbered:
        rows = sorted(rows, key=lambda row: float(row.get_text("id")))
    try:
        matches, method = _QuestionJoiner(records, rows, reference).match_rows(rows)
    except UserError as error:
        if id_error and not is_numbered:
            raise IdMismatchError(f"{id_error}\nNor can it be joined by question: {error}") from None
        raise IdMismatchError(f"{source} cannot be joined with {reference}: {error}") from None
    joined = join_predictions(records, [*map(_replace_id, matches, records)], source, reference)
    ignored = f" {len(rows) - len(records):,} row(s) about other questions are ignored." if rows[len(records) :] else ""
    log.info(escape_control_characters(f"{source} lacks the ids of {reference}, and is joined by {method}.{ignored}"))
    return joined


def _has_questions(rows: Sequence[Row]) -> bool:
    return any(row.cells.get("question") or row.cells.get("prompt") for row in rows)


def _replace_id(row: Row, record: Record) -> Row:
    return Row(row.origin, row.cells | {"id": record.id, "question_id": record.id})


class _QuestionJoiner(JoinValidator):
    def match_rows(self, rows: Sequence[Row]) -> tuple[list[Row], str]:
        """Return each record's row, and a description of the join."""
        texts = [get_optional_text(row, "question") or get_optional_text(row, "prompt") for row in rows]
        questions = {
            text: max(sorted(self._find_questions(text)), key=len, default=None)
            for text in {*texts, *(record.question for record in self.records)}
        }
        # A file may also cover another language, as those for SLAKE do.
        rows = [row for row, text in zip(rows, texts, strict=True) if questions[text]]
        row_keys: Keys = [questions[text] for text in texts if questions[text]]
        record_keys: Keys = [questions[record.question] for record in self.records]
        self._require_same_questions(row_keys, record_keys)
        names = ["question"]
        for name, row_values, record_values in self._iterate_fields(rows):
            keys = [*zip(row_keys, row_values, strict=True)], [*zip(record_keys, record_values, strict=True)]
            # A column in another notation, such as renamed images or answer letters, tells nothing.
            if Counter(keys[0]) == Counter(keys[1]):
                (row_keys, record_keys), names = keys, [*dict.fromkeys([*names, name])]
        if row_keys == record_keys and self._is_order_confirmed(record_keys):
            return rows, "order, which the questions confirm"
        groups = defaultdict(list)
        for key, row in zip(row_keys, rows, strict=True):
            groups[key].append(row)
        ambiguous = [row.origin for group in groups.values() if _has_different_outputs(group) for row in group]
        require(
            not ambiguous,
            f"{len(ambiguous):,} rows with different predictions have the same {' and '.join(names)} as another "
            f"({summarize_items(ambiguous)}), and the questions do not confirm the order. Add an id or image column.",
        )
        return [groups[key].pop() for key in record_keys], " and ".join(names)

    def _require_same_questions(self, row_keys: Keys, record_keys: Keys) -> None:
        row_counts, record_counts = Counter(row_keys), Counter(record_keys)
        texts = {key: record.question for key, record in zip(record_keys, self.records, strict=True)}
        differences = [
            f"{quote_cell(texts[key])} in {row_counts[key]:,} row(s) instead of {count:,}"
            for key, count in record_counts.items()
            if row_counts[key] != count
        ]
        require(not differences, f"it has {summarize_items(differences, 3)}.")

    def _iterate_fields(self, rows: Sequence[Row]) -> Iterator[tuple[str, Keys, Keys]]:
        """Yield the fields that may distinguish equal questions, with the values of `rows` and of the records."""
        records, columns = self.records, rows[0].cells
        if "image_hash" in columns:
            yield "image", [get_optional_text(row, "image_hash") for row in rows], [r.image_hash for r in records]
        if "image" in columns:
            paths = (
                [get_optional_text(row, "image") for row in rows],
                [str(record.sources[-1].path) for record in records],
            )
            row_parts, record_parts = ([*map(_split_path, texts)] for texts in paths)
            for depth in range(1, MAX_PATH_DEPTH + 1):
                yield "image", [parts[-depth:] for parts in row_parts], [parts[-depth:] for parts in record_parts]
        if "answer" in columns:
            answers = [normalize_text(get_optional_text(row, "answer")) for row in rows]
            yield "answer", answers, [normalize_text(record.answer) for record in records]

    def _is_order_confirmed(self, keys: Keys) -> bool:
        """Where most images have the same questions, any order of the images gives the same sequence."""
        keys_by_image = defaultdict(list)
        for key, record in zip(keys, self.records, strict=True):
            keys_by_image[record.image_hash or record.image].append(key)
        return 2 * max(Counter(map(tuple, keys_by_image.values())).values()) <= len(keys_by_image)


def _split_path(text: str) -> tuple[str, ...]:
    """Return the components of the last path in `text`, without the file extension."""
    *directories, name = text.rpartition("\n")[2].strip().replace("\\", "/").split("/")
    return (*directories, name.rpartition(".")[0] or name)


def _has_different_outputs(rows: Sequence[Row]) -> bool:
    return (
        len(
            {
                (normalize_text(get_optional_text(row, "prediction")), get_optional_text(row, "yes_probability"))
                for row in rows
            }
        )
        > 1
    )
