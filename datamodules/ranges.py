"""Divide the numeric group and confounder columns into ranges.

A column with over 12 distinct numbers is divided at the quartiles of the training images. One that is named as a code,
such as `site`, `hospital` or `scanner_id`, stays categorical.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import pairwise

from dci_lightning.data.records import Record

RANGE_COUNT = 4
# A column with at most this many distinct numbers holds codes, such as a grade or a month.
MAX_CODE_COUNT = 12
_CODE_COLUMN = re.compile(
    r"(?:.*_)?(?:id|code|no|nr|site|hospital|cent(?:er|re)|clinic|institution|scanner|device|reader|patient|mrn)"
    r"(?:_?(?:id|number|index))?"
)
# A decimal point or comma, DICOM's 058Y, and a top-coded age such as 90+ or >89.
_NUMBER = re.compile(r"[<>]?=? ?([+-]?(?:\d+[.,]?\d*|\.\d+)(?:e[+-]?\d{1,2})?)[y+%]?", re.IGNORECASE)


def divide_numeric_columns(
    records: Sequence[Record], reference_records: Sequence[Record], excluded_columns: Collection[str | None]
) -> list[str]:
    """Replace each measurement in the metadata and confounders of `records` with its range. Return summary notes.

    Args:
        records: The records to update. A value that is not a number, such as `unknown`, stays a category.
        reference_records: The quantiles of their images' values are the edges.
        excluded_columns: Columns that stay categorical.
    """
    notes = []
    for column in dict.fromkeys(name for r in reference_records[:1] for name in (*r.metadata, *r.confounders)):
        if column in excluded_columns or _CODE_COLUMN.fullmatch(column):
            continue
        samples = {(r.image_hash, r.metadata.get(column) or r.confounders.get(column, "")) for r in reference_records}
        numbers = sorted(number for _, text in samples if (number := _parse_number(text)) is not None)
        if len(set(numbers)) <= MAX_CODE_COUNT:
            continue
        quantiles = {numbers[len(numbers) * index // RANGE_COUNT] for index in range(1, RANGE_COUNT)}
        # When most values are the minimum, the ranges are that value and the rest.
        edges = sorted(quantiles - {numbers[0]}) or [numbers[bisect_right(numbers, numbers[0])]]
        texts = [f"{edge:.15g}" for edge in edges]
        names = [f"under {texts[0]}", *(f"{a} to under {b}" for a, b in pairwise(texts)), f"{texts[-1]} and over"]
        # The questions of one row share these dictionaries. A range's name is not a number, so it is replaced once.
        for values in (values for record in records for values in (record.metadata, record.confounders)):
            if (number := _parse_number(values.get(column, ""))) is not None:
                values[column] = names[bisect_right(edges, number)]
        notes.append(f"The numeric column {column} is divided into ranges: {'; '.join(names)}.")
    return notes


def _parse_number(text: str) -> float | None:
    return float(match[1].replace(",", ".")) if (match := _NUMBER.fullmatch(text)) else None
