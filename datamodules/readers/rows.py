"""Read a table file of any supported format into rows.

- The formats are CSV, TSV, JSON (a list of objects), JSONL, Parquet and xlsx. A text format may be compressed as `.gz`,
    `.bz2`, `.xz` or `.zip`. A table other than Parquet is limited to 500 MB, uncompressed.
- The encodings are UTF-8, UTF-16 with a byte order mark, and Windows-1252. Another Latin code page cannot be told from
    Windows-1252, so save it as UTF-8.
- A header may be in any letter case and below title lines. The delimiter is a comma, a semicolon, `|` or a tab. Empty
    rows and repeated headers are skipped.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dci_lightning.datamodules.readers.delimited import read_delimited
from dci_lightning.datamodules.readers.objects import read_json, read_json_lines, read_parquet
from dci_lightning.datamodules.readers.schema import DECOMPRESSORS, MAX_TEXT_BYTES, Row, Schema
from dci_lightning.utils.errors import UserError, get_first_line, raise_if_problems, require


def _read_workbook(path: Path, schema: Schema) -> Iterator[Row]:
    # openpyxl is slow to import.
    from dci_lightning.datamodules.readers.workbook import read_workbook

    return read_workbook(path, schema)


READERS: dict[str, Callable[[Path, Schema], Iterator[Row]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".tab": read_delimited,
    ".txt": read_delimited,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".parquet": read_parquet,
    ".xlsx": _read_workbook,
}


def read_rows(path: Path, required_columns: Sequence[str | tuple[str, ...]]) -> Iterator[Row]:
    """Yield the non-empty rows of a table. Malformed rows raise one UserError, after the last row.

    Args:
        path: A file with one of the suffixes in `READERS`.
        required_columns: Column names in lower case, with underscores for spaces. A tuple lists alternative
            names, of which one must be present.
    """
    schema = Schema([(column,) if isinstance(column, str) else column for column in required_columns])
    problems = []
    for row in read_unvalidated_rows(path, schema):
        if row.problem:
            problems.append(f"{row.origin}: {row.problem}")
        else:
            yield row
    raise_if_problems(problems, path)


def read_unvalidated_rows(path: Path, schema: Schema) -> Iterator[Row]:
    """Yield malformed rows too. The caller must check `Row.problem`."""
    require(path.is_file(), f"{path} is a directory, not a table." if path.is_dir() else f"{path} is missing.")
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    reader = READERS.get(suffix or ".csv")
    if reader is None or (is_compressed and reader in (read_parquet, _read_workbook)):
        raise UserError(
            f"{path} is not a table. The formats are {', '.join(READERS)}, "
            f"and the text formats compressed as {', '.join(DECOMPRESSORS)}."
        )
    is_too_large = reader is not read_parquet and path.stat().st_size > MAX_TEXT_BYTES
    require(not is_too_large, f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes. Save it as Parquet.")
    try:
        yield from reader(path, schema)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} cannot be read as {path.suffix or '.csv'}: {get_first_line(error)}") from None
