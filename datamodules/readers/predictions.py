"""Join the rows of a predictions file with records by id."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_checks import JoinValidator
from dci_lightning.datamodules.readers.schema import Row, RowError
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.evaluation.scoring import resolve_prediction
from dci_lightning.utils.errors import UserError, quote_cell, raise_if_problems, require, summarize_items

MISSING_VALUES = ("", "na", "n/a", "#n/a", "null", "none")
_INTEGER = re.compile(r"(\d+)(\.0+)?")


class IdMismatchError(UserError):
    """The ids of a predictions file are not those of the questions."""


def join_predictions(records: Sequence[Record], rows: Sequence[Row], source: Path, reference: str) -> Predictions:
    """Return the predictions in the order of `records`, which `rows` must answer exactly once each.

    Args:
        records: The questions.
        rows: The result of `read_prediction_file`.
        source: The file of `rows`, for error messages.
        reference: A name for `records`, for error messages.
    """
    texts, probabilities, problems = [], [], []
    validator = JoinValidator(records, rows, reference)
    for record, row in zip(records, _match_rows(records, rows, source, reference), strict=True):
        try:
            validator.validate_row(record, row)
            texts.append(resolve_prediction(record, row.get_text("prediction")))
            probabilities.append(_parse_probability(row))
        except RowError as error:
            problems.append(str(error))
    raise_if_problems(problems, source)
    return Predictions(list(records), texts, probabilities)


def _match_rows(records: Sequence[Record], rows: Sequence[Row], source: Path, reference: str) -> list[Row]:
    # Spreadsheets and data frames turn 007 into 7, and 7 into 7.0. Such an id matches if it is unambiguous.
    expected_ids = dict.fromkeys(record.id for record in records)

    def list_ids(column: str) -> list[str]:
        texts = [row.get_text(column if column in row.cells else "id") for row in rows]
        if expected_ids.keys() >= set(texts):
            return texts
        counts = Counter(map(_canonicalize_id, expected_ids))
        aliases = {key: identifier for identifier in expected_ids if counts[key := _canonicalize_id(identifier)] == 1}
        return [aliases.get(_canonicalize_id(text), text) for text in texts]

    row_ids = list_ids("id")
    if rows[0].cells.keys() >= {"id", "question_id"}:
        other_ids = list_ids("question_id")
        require(
            other_ids == row_ids or set(other_ids) != expected_ids.keys(),
            f"The columns id and question_id of {source} differ, and question_id has the ids of {reference}. "
            "Remove the column that is not the question's id.",
        )
    rows_by_id = defaultdict(list)
    for identifier, row in zip(row_ids, rows, strict=True):
        rows_by_id[identifier].append(row)
    ids_by_problem = {
        "missing": [identifier for identifier in expected_ids if identifier not in rows_by_id],
        "unknown": [identifier for identifier in rows_by_id if identifier not in expected_ids],
        "duplicate": [identifier for identifier, matches in rows_by_id.items() if len(matches) > 1],
    }
    lines = [
        f"{len(ids):,} {problem} id(s): {summarize_items([quote_cell(identifier) for identifier in ids])}"
        for problem, ids in ids_by_problem.items()
        if ids
    ]
    if lines:
        heading = (
            f"{source} must have one prediction for each of the {len(records):,} questions of {reference}. It has:"
        )
        raise IdMismatchError("\n  ".join([heading, *lines]))
    return [rows_by_id[record.id][0] for record in records]


def _canonicalize_id(identifier: str) -> str:
    return match[1].lstrip("0") or "0" if (match := _INTEGER.fullmatch(identifier)) else identifier


def _parse_probability(row: Row) -> float | None:
    text = row.get_text("yes_probability")
    try:
        # A comma in a number from 0 to 1 can only be a decimal separator.
        value = math.nan if text.casefold() in MISSING_VALUES else float(text.replace(",", "."))
    except ValueError:
        value = math.inf
    if value < 0 or value > 1:
        raise RowError(f"the yes_probability is {quote_cell(text)}, not a number from 0 to 1", row.origin)
    return None if math.isnan(value) else value
