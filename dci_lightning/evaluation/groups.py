"""The named groups of questions that metrics are reported for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from dci_lightning.data.records import Record


def get_column_prefix(column: str) -> str:
    # `type/` is the prefix of question types. A normalized column name has no spaces.
    return f"{'type (column)' if column == 'type' else column}/"


def get_column_group_name(column: str, value: str) -> str:
    return get_column_prefix(column) + value


def get_column_group_names(record: Record) -> list[str]:
    return [get_column_group_name(*item) for item in record.metadata.items()]


def get_group_names(record: Record) -> list[str]:
    question_type = record.question_type and f"type/{record.question_type}"
    return [
        *filter(None, ("overall", record.answer_type, record.subset, question_type)),
        *get_column_group_names(record),
    ]


def sort_group_names(names: Iterable[str]) -> list[str]:
    """Return the order for display: `overall`, the answer types and subsets, and then the rest."""
    return sorted(names, key=lambda name: ("/" in name, name != "overall", name))


def get_group_indices(records: Sequence[Record]) -> dict[str, np.ndarray]:
    """Return the indices of each group's records, by sorted group name."""
    return collect_indices((name, index) for index, record in enumerate(records) for name in get_group_names(record))


def collect_indices(pairs: Iterable[tuple[str, int]]) -> dict[str, np.ndarray]:
    """Return the indices that `pairs` has for each name, by sorted name."""
    indices = defaultdict(list)
    for name, index in pairs:
        indices[name].append(index)
    return {name: np.array(indices[name]) for name in sorted(indices)}
