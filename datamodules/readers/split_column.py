"""Find the column in which a table gives its own split."""

import re
from collections.abc import Iterable, Sequence

from dci_lightning.datamodules.readers.schema import Row, format_columns
from dci_lightning.utils.errors import UserError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MAX_SPLIT_VALUES = 20

_SPLIT_WORD = r"(?:.*_)?(?:(?:data)?split|k?fold|partition|hold_?out|held_?out)s?"
_SPLIT_COLUMN_NAME = re.compile(rf"{_SPLIT_WORD}(?:_?v?\d+|_name|_id|_type)?|(?:sub)?set(?:_name|_id)?")
# With any other suffix, as in three_partition_label, the values must be codes such as 1, A or fold2.
_QUALIFIED_COLUMN_NAME = re.compile(rf"{_SPLIT_WORD}_.*")
_CODE_VALUE = re.compile(r"[a-z]|true|false|yes|no|(?:fold|split)?[ _-]?\d+(?:\.0)?")
_FLAG_COLUMN_NAME = re.compile(r"(?:(?:is|in|for|use)_?)*(?:train|training|test|testing|val|validation|eval)(?:_?set)?")
_FLAG_VALUES = frozenset(["0", "1", "0.0", "1.0", "true", "false", "yes", "no", "y", "n", "x"])
_SPLIT_VALUE = re.compile(r"(?:train|training|test|testing|val|validation|eval|hold.?out|held.?out)(?:set)?(?![a-z])")


def parse_split(text: str) -> str | None:
    """Return train, val or test for one of their spellings, such as "Training set"."""
    text = text.casefold()
    return SPLIT_NAMES.get(text) or SPLIT_NAMES.get(text.removesuffix("set").rstrip(" _-"))


def find_split_column(source: str, rows: Sequence[Row], columns: Iterable[str]) -> str | None:
    """Return the one column of `columns` that holds split names. Raise an error if a column only resembles one."""
    candidates = {}
    for column in columns:
        values = _collect_values(rows, column)
        if values and (
            _SPLIT_COLUMN_NAME.fullmatch(column)
            or (_QUALIFIED_COLUMN_NAME.fullmatch(column) and all(map(_CODE_VALUE.fullmatch, values)))
            or (_FLAG_COLUMN_NAME.fullmatch(column) and values <= _FLAG_VALUES)
            or any(map(_SPLIT_VALUE.match, values))
        ):
            candidates[column] = set(map(parse_split, values))
    if not candidates:
        return None
    column, splits = next(iter(candidates.items()))
    if len(candidates) == 1 and len(splits) > 1 and None not in splits:
        return column
    raise UserError(
        f"{source} may give its own split in the column {format_columns(candidates)}.\n"
        "Name the split column with --data.columns '{split: COLUMN}'; its values must be train, val or test. "
        "To generate a split instead, use --data.columns '{split: null}'."
    )


def _collect_values(rows: Sequence[Row], column: str) -> set[str]:
    """Return the distinct non-empty values, or the empty set if there are too many for a split column."""
    values: set[str] = set()
    for row in rows:
        if isinstance(value := row.cells.get(column), str | int | float):
            values.add(str(value).strip().casefold())
            if len(values) > MAX_SPLIT_VALUES:
                return set()
    return values - {"", "nan"}
