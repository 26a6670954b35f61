"""What all table formats share: rows, column names and the header."""

import bz2
import gzip
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from bs4.dammit import UnicodeDammit

from dci_lightning.utils.errors import UserError, quote_cell, require, summarize_items

HEADER_SEARCH_ROWS = 50
MAX_LISTED_COLUMNS = 30
MAX_TEXT_BYTES = 500_000_000


def _open_zip_member(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds a hidden file of attributes for each member.
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        require(len(names) == 1, f"{path} holds {len(names):,} files, not one table. Extract it.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def read_text(path: Path) -> str:
    with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        contents = file.read(MAX_TEXT_BYTES + 1)
    require(len(contents) <= MAX_TEXT_BYTES, f"{path} unpacks to over {MAX_TEXT_BYTES:,} bytes. Save it as Parquet.")
    return UnicodeDammit(contents, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def normalize_column_name(name: object) -> str:
    """Return `name` in lower case, with underscores for spaces and hyphens."""
    return "" if name is None else re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def format_columns(columns: Iterable[object]) -> str:
    names = [name for name in map(normalize_column_name, columns) if name]
    printable = [name if re.fullmatch(r"\w{1,60}", name) else quote_cell(name) for name in names]
    return summarize_items(printable, MAX_LISTED_COLUMNS) or "none"


class RowError(UserError):
    """A problem with one row. `reason` omits the location, so that rows with one cause can be reported together."""

    def __init__(self, reason: str, origin: str = "") -> None:
        super().__init__(f"{origin}: {reason}" if origin else reason)
        self.reason = reason


@dataclass(frozen=True, slots=True)
class InvalidCell:
    """A cell that cannot be read as text. It is an error only if its column is used."""

    reason: str


BINARY_CELL = InvalidCell("is binary data, not text")


@dataclass(slots=True)
class Row:
    """One row of a table.

    Attributes:
        origin: The row's location for error messages, such as "train.json row 7".
        cells: The values, by normalized column name.
        problem: Why the cells may be in the wrong columns. Empty for a well-formed row.
    """

    origin: str
    cells: dict[str, object]
    problem: str = ""

    def get_text(self, column: str) -> str:
        """Return the cell as it was typed, without surrounding spaces. A missing cell is the empty string."""
        value = self.cells.get(column)
        if type(value) is str:
            return value.strip()
        return "" if value is None else convert_to_text(value, column, self.origin)


def convert_to_text(value: object, column: str, origin: str = "") -> str:
    if isinstance(value, float):
        # Data frames store a missing cell as NaN, and then integers as floats.
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, InvalidCell):
        raise RowError(f"the {column} {value.reason}", origin)
    if isinstance(value, list | dict | bytes):
        raise RowError(f"the {column} holds several values, not one text", origin)
    return "" if value is None else str(value).strip()


@dataclass(frozen=True)
class Schema:
    """The columns that a caller expects.

    Attributes:
        required_columns: For each required column, its accepted names.
        positions: For a file without a header, each column's position. 1 is the first, and -1 the last.
        non_empty_columns: Optional columns in which every row has a value.
        hint: Appended to the error for a missing column.
        sparse_columns: Further required columns, whose cells may be empty.
    """

    required_columns: Sequence[tuple[str, ...]]
    positions: Mapping[str, int] = field(default_factory=dict)
    non_empty_columns: Collection[str] = ()
    hint: str = ""
    sparse_columns: Sequence[str] = ()

    def find_missing_columns(self, names: Iterable[object]) -> list[str]:
        columns = set(map(normalize_column_name, names))
        missing = [aliases[0] for aliases in self.required_columns if columns.isdisjoint(aliases)]
        return missing + [name for name in self.sparse_columns if name not in columns]

    def find_header(self, lines: Sequence[Sequence[object]]) -> tuple[int, Sequence[object]]:
        """Return the index and cells of the first line with the most required columns, or else of the widest line."""

        def score_line(index: int) -> tuple[int, int]:
            match_count = len(self.find_missing_columns(())) - len(self.find_missing_columns(lines[index]))
            return match_count, match_count or len(lines[index])

        index = max(range(len(lines)), key=score_line, default=0)
        return index, lines[index] if lines else []

    def parse_header(self, source: object, names: Sequence[object]) -> list[str]:
        """Return the normalized column names, after checking that the required ones are present."""
        if missing := self.find_missing_columns(names):
            message = f"{source} has no column {', '.join(missing)}. Its columns are: {format_columns(names)}."
            raise UserError(f"{message}\n{self.hint}".strip())
        return normalize_header(source, names)

    def create_header(self, source: object, column_count: int) -> list[str]:
        """Return the column names of a file without a header."""
        columns = [f"column_{index + 1}" for index in range(column_count)]
        for name, position in self.positions.items():
            require(abs(position) <= column_count, f"{source} has {column_count} column(s), but {name} is {position}.")
            columns[position - (position > 0)] = name
        return self.parse_header(source, columns)


def normalize_header(source: object, names: Iterable[object]) -> list[str]:
    columns = list(map(normalize_column_name, names))
    duplicates = sorted(name for name, count in Counter(columns).items() if name and count > 1)
    require(not duplicates, f"{source} has more than one column named {format_columns(duplicates)}.")
    return columns


def count_cells(cells: Sequence[object]) -> int:
    """Return the number of cells up to the last non-empty one."""
    count = len(cells)
    while count and (cells[count - 1] is None or not str(cells[count - 1]).strip()):
        count -= 1
    return count
