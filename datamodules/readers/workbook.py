"""An xlsx workbook's cells, as Excel displays them.

A number keeps all its digits in the General format, and is rounded as displayed in formats such as `0.00` and `0%`. In
a column that is used, any other format is an error. So is a date, since Excel converts `1/2` to one. A merged cell
applies to each of its rows.
"""

import datetime
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path

from openpyxl.cell.read_only import EmptyCell, ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from dci_lightning.datamodules.readers.schema import (
    HEADER_SEARCH_ROWS,
    MAX_TEXT_BYTES,
    InvalidCell,
    Row,
    Schema,
    count_cells,
)
from dci_lightning.utils.errors import quote_cell, require, summarize_items

# openpyxl's streaming mode omits merged ranges, and its other mode allocates every formatted cell.
_MERGED_RANGE = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z0-9:]+)")


def read_workbook(path: Path, schema: Schema) -> Iterator[Row]:
    """Read the one sheet that has the required columns."""
    reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
    with warnings.catch_warnings(action="ignore"), closing(reader.archive):
        byte_count = sum(member.file_size for member in reader.archive.infolist())
        require(byte_count <= MAX_TEXT_BYTES, f"{path} unpacks to over {MAX_TEXT_BYTES:,} bytes. Save it as Parquet.")
        reader.read()
        headers = {}
        for sheet in reader.wb.worksheets:
            # Some programs write wrong dimensions, which would truncate the table.
            sheet.reset_dimensions()
            sample = [_format_line(cells) for cells in sheet.iter_rows(max_row=HEADER_SEARCH_ROWS)]
            headers[sheet.title] = _find_header(path, sample, schema)
        title = _select_sheet(path, {title: header for title, (_, header) in headers.items()}, schema)
        header_index, header = headers[title]
        columns = schema.parse_header(path, header)
        # One surplus column reveals a shifted row. Reading more would cost time for each formatted empty column.
        sheet_rows = reader.wb[title].iter_rows(min_row=header_index + 2, max_col=len(columns) + 1)
        lines = {
            number: line for number, cells in enumerate(sheet_rows, header_index + 2) if (line := _format_line(cells))
        }
        member_name = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == title)
        merged_ranges = [CellRange(text.decode()) for text in _MERGED_RANGE.findall(reader.archive.read(member_name))]
    rows = {
        number: Row(
            f"row {number}",
            dict(zip(columns, line, strict=False)),
            "it has more cells than the header" if len(line) > len(columns) else "",
        )
        for number, line in lines.items()
        if line != header
    }
    _fill_merged_cells(rows, columns, merged_ranges)
    return iter(rows.values())


def _find_header(path: Path, sample: Sequence[Sequence[object]], schema: Schema) -> tuple[int, Sequence[object]]:
    if schema.positions and any(sample):
        return -1, schema.create_header(path, max(map(len, sample)))
    return schema.find_header(sample)


def _select_sheet(path: Path, headers: dict[str, Sequence[object]], schema: Schema) -> str:
    missing_counts = {title: len(schema.find_missing_columns(header)) for title, header in headers.items()}
    titles = [title for title, count in missing_counts.items() if not count]
    require(len(titles) <= 1, f"{path} has questions on several sheets ({summarize_items(titles)}). Keep one.")
    return min(missing_counts, key=missing_counts.__getitem__)


def _fill_merged_cells(rows: dict[int, Row], columns: Sequence[str], merged_ranges: Sequence[CellRange]) -> None:
    """Copy the value of each merged range to its other non-empty rows."""
    last_row_number = max(rows, default=0)
    for merged in merged_ranges:
        if merged.min_row in rows and merged.min_col <= len(columns):
            column = columns[merged.min_col - 1]
            for number in range(merged.min_row + 1, min(merged.max_row, last_row_number) + 1):
                if number in rows:
                    rows[number].cells[column] = rows[merged.min_row].cells.get(column)


def _format_line(cells: Sequence[ReadOnlyCell | EmptyCell]) -> list[object]:
    line = [None if cell.value is None else _format_cell(cell) for cell in cells]
    return line[: count_cells(line)]


def _format_cell(cell: ReadOnlyCell) -> object:
    value = cell.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return InvalidCell("was turned into a date by the spreadsheet; format the column as text and retype it")
    if cell.data_type == "e":
        return InvalidCell(f"is the spreadsheet error {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    if cell.number_format in ("General", "@"):
        # The displayed precision depends on the column width, so all 15 stored digits are kept.
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    if not (match := re.fullmatch(r"0(?:\.(0+))?(%?)", cell.number_format)):
        number_format = quote_cell(cell.number_format)
        return InvalidCell(f"in {cell.coordinate} has the number format {number_format}; save the sheet as CSV")
    with localcontext(rounding=ROUND_HALF_UP):
        return format(Decimal(f"{value:.15g}"), f"z.{len(match[1] or '')}{match[2] or 'f'}")
