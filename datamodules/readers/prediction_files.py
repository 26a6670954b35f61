"""Read the prediction files of LLaVA, lmms-eval, VLMEvalKit, MedEvalKit and others into rows with our column names."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from string import ascii_lowercase

from dci_lightning.data.choices import resolve_choice
from dci_lightning.datamodules.readers.objects import read_json, read_json_lines
from dci_lightning.datamodules.readers.rows import read_unvalidated_rows
from dci_lightning.datamodules.readers.schema import Row, Schema, format_columns, normalize_column_name, read_text
from dci_lightning.evaluation.final_answers import list_final_texts
from dci_lightning.utils.errors import UserError, raise_if_problems, require

# The column names that are recognized for each field, in order of precedence.
FIELD_COLUMNS = {
    "id": ("id", "question_id", "qid", "doc_id", "index"),
    "prediction": ("prediction", "text", "response", "filtered_resps", "answer_pred"),
    "yes_probability": ("yes_probability",),
    "question": ("question",),
    "prompt": ("prompt",),
    "image": ("image", "image_path", "image_name", "img_name"),
    "image_hash": ("image_hash",),
    "answer": ("answer", "target", "gt_answer"),
}
# The cell that is true if the row's id is from a column that numbers the questions.
IS_POSITION = "is position"
POSITION_COLUMNS = ("doc_id", "index")
MISSING_COLUMN_HINT = "Name the file's columns with --prediction_columns, such as '{id: qid, prediction: output}'."
# VLMEvalKit continues a prediction that exceeds Excel's cell limit in further columns.
_OVERFLOW_PREFIX = "prediction_xlsx_overflow_"
_TWO_JSON_LINES = re.compile(r"\{[^\n]*\}\s*\n\s*\{")
PredictionColumns = Mapping[str, str | None]


def parse_named_path(argument: str) -> tuple[str, Path]:
    """Parse NAME=PATH or PATH, whose name is empty. An existing path may contain an equals sign."""
    name, separator, path = argument.partition("=")
    if not separator or Path(argument).expanduser().exists():
        name, path = "", argument
    return name, Path(path).expanduser()


def read_prediction_file(path: Path, columns: PredictionColumns | None = None) -> list[Row]:
    """Return rows whose cells are named as the keys of `FIELD_COLUMNS`.

    Args:
        path: A table in any supported format.
        columns: `--prediction_columns`: for a field, the file's column, or None to read no column.
    """
    explicit = {normalize_column_name(name): normalize_column_name(column) for name, column in (columns or {}).items()}
    unknown = sorted(explicit.keys() - FIELD_COLUMNS.keys())
    require(not unknown, f"--prediction_columns cannot map {format_columns(unknown)}, only {', '.join(FIELD_COLUMNS)}.")
    require(explicit.get("prediction", True), "--prediction_columns maps prediction to null, but it is required.")
    aliases = {
        name: (explicit[name],) if name in explicit else tuple(c for c in defaults if c not in explicit.values())
        for name, defaults in FIELD_COLUMNS.items()
        if explicit.get(name, True)
    }
    required = [aliases[name] for name in aliases if name in explicit or name == "prediction"]
    require(all(required), f"--prediction_columns leaves no column for the prediction: {dict(columns or {})}.")
    rows = _read_rows(path, Schema(required, non_empty_columns=aliases.get("id", ()), hint=MISSING_COLUMN_HINT))
    raise_if_problems([f"{row.origin}: {row.problem}" for row in rows if row.problem], path)
    require(rows, f"{path} has no predictions.")
    return [_rename_cells(row, aliases) for row in rows]


def _read_rows(path: Path, schema: Schema) -> list[Row]:
    """Evaluation scripts often write one JSON array to a .jsonl file, or JSON lines to a .json file."""
    suffix = path.suffix.lower()
    text = read_text(path).lstrip() if suffix in (".json", ".jsonl") and path.is_file() else ""
    if suffix == ".json" and _TWO_JSON_LINES.match(text):
        return list(read_json_lines(path, schema))
    if suffix == ".jsonl" and text.startswith("["):
        try:
            return list(read_json(path, schema))
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from None
    return list(read_unvalidated_rows(path, schema))


def _rename_cells(row: Row, aliases: Mapping[str, tuple[str, ...]]) -> Row:
    source, cells = row.cells, dict[str, object]()
    # lmms-eval calls the prompt `input`, and its older versions nest the data set's row.
    if "filtered_resps" in source and "input" in source:
        source = {"prompt": source["input"]} | source
    if isinstance(document := source.get("doc"), dict):
        source = {key: document[key] for key in ("question", "answer") if key in document} | source
    for name, columns in aliases.items():
        for column in columns:
            if column in source:
                cells[name] = source[column]
                if name == "id":
                    cells[IS_POSITION] = column in POSITION_COLUMNS
                break
    # `join_predictions` checks that these two do not contradict each other.
    if "id" in source and "question_id" in source and "question_id" in aliases.get("id", ())[1:]:
        cells["question_id"] = source["question_id"]
    cells["prediction"] = _get_prediction(cells.get("prediction"), row)
    return Row(row.origin, cells)


def _get_prediction(value: object, row: Row) -> object:
    # lmms-eval has a list of requests, each with a list of responses.
    while isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if not isinstance(value, str):
        return value
    text = value + "".join(str(cell or "") for name, cell in row.cells.items() if name.startswith(_OVERFLOW_PREFIX))
    if "a" not in row.cells or "b" not in row.cells:
        return text
    # A letter refers to the file's own option columns, whose order may differ from the data's.
    options = {letter: cell for letter in ascii_lowercase if (cell := row.get_text(letter))}
    if option := resolve_choice(text.strip(), options, False):
        return option
    # The label keeps a wrapped letter from counting as a whole-answer match.
    option = resolve_choice(list_final_texts(text)[0], options, False)
    return f"Answer: {option}" if option else text
