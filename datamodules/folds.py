"""Cross-validation folds. Like the other generated splits, they do not depend on the row order."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.metadata import MISSING_VALUE
from dci_lightning.utils.errors import require, summarize_items
from dci_lightning.utils.files import compute_hash


class FoldAssignment(NamedTuple):
    """The name of each fold, and for each record the index of the fold that tests it."""

    names: list[str]
    indices: list[int]


def assign_group_folds(groups: Sequence[str], fold_count: int, seed: int, unit: str) -> FoldAssignment:
    """Assign whole groups, largest first, each to the fold with the fewest records.

    Args:
        groups: Each record's group name.
        fold_count: The number of folds.
        seed: Determines the order of groups of equal size.
        unit: What a group is, for the error message.
    """
    group_sizes = Counter(groups)
    require(
        fold_count <= len(group_sizes),
        f"folds ({fold_count}) exceeds the number of groups ({len(group_sizes)}, by {unit}).",
    )
    fold_sizes, fold_indices = [0] * fold_count, {}
    for group in sorted(group_sizes, key=lambda group: (-group_sizes[group], compute_hash(["folds", seed, group]))):
        index = fold_indices[group] = fold_sizes.index(min(fold_sizes))
        fold_sizes[index] += group_sizes[group]
    names = [f"fold {number} of {fold_count}" for number in range(1, fold_count + 1)]
    return FoldAssignment(names, [fold_indices[group] for group in groups])


def assign_value_folds(records: Sequence[Record], column: str) -> FoldAssignment:
    """Make one fold for each value of the metadata column, in sorted order."""
    origins = [record.origin for record in records if record.metadata[column] == MISSING_VALUE]
    require(not origins, f"{summarize_items(origins)}: the leave_out column ({column}) is empty. Fill it in.")
    values = sorted({record.metadata[column] for record in records})
    require(len(values) > 1, f"leave_out ({column}) needs at least two values, but has only {summarize_items(values)}.")
    fold_indices = {value: index for index, value in enumerate(values)}
    names = [f"fold {index + 1} of {len(values)}, {column} {value} held out" for value, index in fold_indices.items()]
    return FoldAssignment(names, [fold_indices[record.metadata[column]] for record in records])
