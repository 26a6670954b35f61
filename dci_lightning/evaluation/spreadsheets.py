"""CSV files whose text a spreadsheet does not evaluate."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

from dci_lightning.utils.errors import escape_control_characters


def format_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """None is an empty cell, and a list is written as JSON."""
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(map(_escape_cell, row) for row in (header, *rows))
    return file.getvalue()


def _escape_cell(value: object) -> object:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    # Where the locale's delimiter is a semicolon, the text after one starts a cell.
    return re.sub(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@])", "'", escape_control_characters(value))
