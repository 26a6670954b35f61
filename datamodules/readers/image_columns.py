"""Find a column of images that the table's settings leave unused, such as a prior study or a second view.

Such a column is an error until `columns` lists the images: `{image: [image, prior_image]}` uses it, and `{image:
[image]}` does not. Its first 50 non-empty cells are checked.
"""

import filecmp
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.images import IMAGE_SUFFIXES, ImageResolver, list_cell_items
from dci_lightning.datamodules.readers.lists import parse_list
from dci_lightning.datamodules.readers.schema import BINARY_CELL, Row, RowError, format_columns
from dci_lightning.imaging.volumes import NIFTI_SUFFIXES, is_series_directory
from dci_lightning.utils.errors import UserError

MAX_CHECKED_CELLS = 50
# The cells of such a column may also be embedded images, or names without an extension.
_IMAGE_COLUMN_NAME = re.compile(r"(?:image|img)_?\d+|(?:prior|previous|second|lateral|frontal)_(?:image|img)(?:_id)?")


def check_unused_image_columns(
    source: str,
    rows: Sequence[tuple[Row, Record]],
    columns: Iterable[str],
    image_column: str,
    resolver: ImageResolver,
) -> None:
    """Raise an error if one of `columns` names an existing image that is not its row's."""

    def is_other_image(cell: object, column: str, record: Record) -> bool:
        is_named = bool(_IMAGE_COLUMN_NAME.fullmatch(column))
        if not isinstance(cell, str):
            return is_named and cell is BINARY_CELL
        own_paths = [reference.path for reference in record.sources]
        with suppress(RowError, OSError, ValueError):
            path: Path = resolver.root / cell.strip().replace("\\", "/")
            if is_named or cell.strip().lower().endswith((*IMAGE_SUFFIXES, *NIFTI_SUFFIXES)):
                path = resolver.resolve_cell(cell, column)
                if path.is_file():
                    return not any(filecmp.cmp(path, own, shallow=False) for own in own_paths)
            return not any(own.is_relative_to(path) for own in own_paths) and is_series_directory(path)
        return False

    def has_other_images(column: str) -> bool:
        cells = ((cell, record) for row, record in rows if (cell := row.cells.get(column)))
        return any(
            is_other_image(item, column, record)
            for cell, record in islice(cells, MAX_CHECKED_CELLS)
            for item in list_cell_items(parse_list(cell) or cell)
        )

    if unused := [*filter(has_other_images, columns)]:
        raise UserError(
            f"{source} has images in the column {format_columns(unused)}, which is not used. Are they part of the "
            f"question?\nIf so, list the columns in order: --data.columns '{{image: [{image_column}, "
            f"{format_columns(unused)}]}}'. If not, list only the one to use: '{{image: [{image_column}]}}'."
        )
