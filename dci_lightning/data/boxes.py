"""The boxes that a text refers to."""

import re
from functools import lru_cache

from dci_lightning.data.records import Box, Record


def find_named_boxes(record: Record, text: str) -> list[Box]:
    """A text about "the lung" names both lungs' boxes, and one about "the left lung" only that one."""
    exact = [box for name, box in record.boxes if _is_named(name, text)]
    return exact or [box for name, box in record.boxes if _is_named(re.sub("(?i)^(left|right) ", "", name), text)]


def find_supervised_boxes(record: Record) -> list[Box]:
    """The boxes that a training question should be answered from."""
    return find_named_boxes(record, record.question) or find_named_boxes(record, record.answer)


@lru_cache(2**16)
def _is_named(name: str, text: str) -> bool:
    """A box with no name belongs to its row, and so to any text."""
    return not name or bool(re.search(rf"\b{re.escape(name)}s?\b", text, re.IGNORECASE))
