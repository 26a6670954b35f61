"""CSV and other delimited text. A row whose cells may have shifted is flagged, never repaired."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dci_lightning.datamodules.readers.schema import (
    HEADER_SEARCH_ROWS,
    MAX_TEXT_BYTES,
    Row,
    Schema,
    count_cells,
    read_text,
)

DELIMITERS = "\t|;,"
EXTRA_CELLS = "it has more cells than the header; quote any text that contains the delimiter"
MISSING_CELLS = "it has fewer cells than the other rows; write a delimiter for each empty cell"
POSSIBLE_SHIFT = "an unquoted comma may have shifted its cells; quote any text that contains a comma"
STRAY_QUOTE = 'it has stray quotation marks; quote the whole cell, and write each mark inside it as ""'


class ParsedLine(NamedTuple):
    """One row of the file. `text` is its first physical line."""

    cells: list[str]
    text: str
    problem: str = ""


def read_delimited(path: Path, schema: Schema) -> Iterator[Row]:
    # A cell may hold a base64-encoded image.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    text_lines = io.StringIO(read_text(path), newline=None).readlines()
    samples = {
        delimiter: [line.cells for line in islice(_parse_lines(text_lines, delimiter), HEADER_SEARCH_ROWS)]
        for delimiter in DELIMITERS
    }
    delimiter = max(samples, key=lambda candidate: _score_sample(samples[candidate], schema))
    if schema.positions:
        header_index, header = -1, None
        columns = schema.create_header(path, _find_modal_width(samples[delimiter])[0])
    else:
        header_index, header = schema.find_header(samples[delimiter])
        columns = schema.parse_header(path, header)
    lines = {
        number: line
        for number, line in enumerate(_parse_lines(text_lines, delimiter), 1)
        # Concatenated files repeat the header.
        if number > header_index + 1 and line.cells != header and (line.problem or count_cells(line.cells))
    }
    problems = _find_shifted_rows(lines, columns, schema, delimiter)
    for number, line in lines.items():
        cells: dict[str, object] = dict(zip(columns, line.cells, strict=False))
        yield Row(f"row {number}", cells, line.problem or problems.get(number, ""))


def _score_sample(sample: Sequence[Sequence[str]], schema: Schema) -> tuple[int, int]:
    """Score a delimiter by the first rows that it gives."""
    if schema.positions:
        width, frequency = _find_modal_width(sample)
        return width >= len(schema.positions), frequency
    header = schema.find_header(sample)[1]
    return -len(schema.find_missing_columns(header)), len(header)


def _find_modal_width(sample: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Return the most frequent cell count, and its frequency."""
    return next(iter(Counter(filter(None, map(count_cells, sample))).most_common(1)), (0, 0))


def _parse_lines(text_lines: Sequence[str], delimiter: str) -> Iterator[ParsedLine]:
    """Parse each row. After a quoting error, parsing resumes at the next physical line."""
    start = 0
    while start < len(text_lines):
        offset = start
        remaining_lines = (text_lines[index] for index in range(offset, len(text_lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = offset + reader.line_num
                is_merged = end - start > 1 and _has_merged_rows(text_lines[start:end], delimiter, len(cells))
                yield ParsedLine(cells, text_lines[start], STRAY_QUOTE if is_merged else "")
                start = end
        except csv.Error:
            text = text_lines[start]
            cells = text.rstrip("\n").split(delimiter)
            # Tab- and pipe-delimited files are often written without quoting, so paired marks are text.
            is_literal = delimiter in "\t|" and not any(cell.count('"') % 2 for cell in cells)
            yield ParsedLine(cells, text, "" if is_literal else STRAY_QUOTE)
            start += 1


def _has_merged_rows(text_lines: Sequence[str], delimiter: str, column_count: int) -> bool:
    """Whether a multi-line quoted cell is really several rows, joined by two stray quotation marks.

    Two of the physical lines are then complete rows, with a file name or identifier in the same column.
    """
    first, *others = (line.rstrip("\n").split(delimiter) for line in text_lines)
    return len(first) >= column_count and any(
        len(other) >= column_count and _find_identifier_indices(first) & _find_identifier_indices(other)
        for other in others
    )


def _find_identifier_indices(cells: Sequence[str]) -> set[int]:
    return {index for index, cell in enumerate(cells) if re.fullmatch(r'\S*\d[^\s"]*|.*\w\.\w+', cell.strip()[-200:])}


def _find_shifted_rows(
    lines: dict[int, ParsedLine], columns: Sequence[str], schema: Schema, delimiter: str
) -> dict[int, str]:
    """Return the problem of each row, by number, whose cell count suggests a lost or an extra delimiter."""
    width = count_cells(columns)
    irregular = {number: line for number, line in lines.items() if len(line.cells) != width}
    # An empty surplus cell may be the last column's own cell, shifted, unless that column is never empty.
    is_last_filled = columns[width - 1] in set(schema.non_empty_columns).union(*schema.required_columns)
    problems = {
        number: EXTRA_CELLS
        for number, line in irregular.items()
        if count_cells(line.cells) > width or (len(line.cells) > len(columns) and not is_last_filled)
    }
    if short_rows := {number: line for number, line in irregular.items() if len(line.cells) < width}:
        if 2 * sum(count_cells(line.cells) >= width for line in lines.values()) > len(lines):
            problems |= dict.fromkeys(short_rows, MISSING_CELLS)
        elif delimiter == "," and not all(_has_prose_comma(line.text) for line in short_rows.values()):
            # Rows omit their trailing empty cells, so an extra comma does not show in the cell count.
            min_width = min(len(line.cells) for line in short_rows.values())
            problems |= {
                number: POSSIBLE_SHIFT
                for number, line in lines.items()
                if len(line.cells) > min_width and _has_prose_comma(line.text)
            }
    return problems


def _has_prose_comma(text: str) -> bool:
    """Whether a comma outside quotation marks is followed by a space."""
    return any(", " in part for part in text.split('"')[::2])
