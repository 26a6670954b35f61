"""Read a row's boxes: the regions of its image that its question is about."""

import math
import re

import numpy as np

from dci_lightning.data.records import Box
from dci_lightning.datamodules.readers.schema import Row, RowError
from dci_lightning.utils.errors import quote_cell


def read_boxes(row: Row, column: str) -> tuple[tuple[str, Box], ...]:
    """A cell has four numbers for each box, in a list or as text. The boxes have no names."""
    cell = row.cells.get(column)
    text = str(cell) if isinstance(cell, list | tuple) else row.get_text(column)
    try:
        boxes = np.array(re.findall(r"[^\s,;()\[\]]+", text), float).reshape(-1, 4).tolist()
    except ValueError:
        raise RowError(f"the box is {quote_cell(text)}, not left, top, right and bottom in pixels") from None
    for left, top, right, bottom in boxes:
        if not (0 <= left <= right - 1 < math.inf and 0 <= top <= bottom - 1 < math.inf) or max(right, bottom) <= 1:
            raise RowError("a box is smaller than a pixel; give left, top, right and bottom in pixels, not its size")
    return tuple(("", tuple(box)) for box in boxes)
