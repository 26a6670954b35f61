"""Formats whose rows are objects with named fields: JSON, JSONL, Parquet and Hub data sets."""

import glob
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dci_lightning.datamodules.readers.schema import Row, Schema, normalize_header, read_text
from dci_lightning.utils.errors import UserError, require

if TYPE_CHECKING:
    import datasets

# Small, because a row may hold a whole image.
BATCH_SIZE = 64

# Numbers stay the text that was typed: 2.50 is not 2.5.
_parse_json = json.JSONDecoder(parse_int=str, parse_float=str).decode


def read_json(path: Path, schema: Schema) -> Iterator[Row]:
    objects = _parse_json(read_text(path))
    if isinstance(objects, dict):
        lists = [value for value in objects.values() if isinstance(value, list)]
        objects = lists[0] if len(lists) == 1 else None
    require(isinstance(objects, list), f"{path} must hold one list of objects, one for each question.")
    return _create_rows(path, objects, schema, path.name)


def read_json_lines(path: Path, schema: Schema) -> Iterator[Row]:
    def parse_line(number: int, line: str) -> object:
        try:
            return _parse_json(line) if line.strip() else None
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number} is not JSON: {error.msg}.") from None

    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return _create_rows(path, (parse_line(*line) for line in enumerate(lines, 1)), schema, path.name)


def read_parquet(path: Path, schema: Schema) -> Iterator[Row]:
    import datasets

    dataset = datasets.IterableDataset.from_parquet(glob.escape(str(path.resolve())), batch_size=BATCH_SIZE)
    return read_dataset(path, dataset, schema, path.name)


def read_dataset(
    source: object, dataset: datasets.Dataset | datasets.IterableDataset, schema: Schema, origin_prefix: str
) -> Iterator[Row]:
    """Read a `datasets` data set. Images stay bytes, and class labels are converted to their names."""
    label_names = {
        column: dict(enumerate(feature.names))
        for column, feature in (dataset.features or {}).items()
        if hasattr(feature, "int2str")
    }
    objects = (
        item | {column: names.get(item[column]) for column, names in label_names.items()}
        for batch in dataset.with_format("arrow").iter(BATCH_SIZE)
        for item in batch.to_pylist()
    )
    return _create_rows(source, objects, schema, origin_prefix)


def _create_rows(source: object, objects: Iterable[object], schema: Schema, origin_prefix: str) -> Iterator[Row]:
    columns_by_keys: dict[tuple[str, ...], list[str]] = {}
    for number, item in enumerate(objects, 1):
        if item is None or item == {}:
            continue
        if not isinstance(item, dict):
            raise UserError(f"{source}, row {number} is not an object with named fields.")
        if (keys := tuple(item)) not in columns_by_keys:
            # The first object serves as the header. A field that a later one omits is an empty cell.
            columns_by_keys[keys] = (normalize_header if columns_by_keys else schema.parse_header)(source, keys)
        if any(value not in (None, "") for value in item.values()):
            yield Row(f"{origin_prefix} row {number}", dict(zip(columns_by_keys[keys], item.values(), strict=True)))
