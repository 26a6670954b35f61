"""Fill `Record.metadata` and `Record.confounders` with the declared columns, and with nothing else."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.schema import format_columns, normalize_column_name
from dci_lightning.utils.errors import require

MISSING_VALUE = "(missing)"


def validate_columns(
    source: str, columns: Sequence[str], available_columns: Collection[str], setting: str = "group_columns"
) -> None:
    unknown = [name for name in columns if normalize_column_name(name) not in available_columns]
    require(
        not unknown,
        f"--data.{setting} names {format_columns(unknown)}, which {source} does not have. "
        f"Its columns are: {format_columns(available_columns)}.",
    )


def select_metadata(records: Sequence[Record], group_columns: Sequence[str], confounder_columns: Sequence[str]) -> None:
    """Keep only these columns. Values that differ in case, spacing or a final period get one spelling."""
    spellings = {}
    group_columns, confounder_columns = ([*map(normalize_column_name, c)] for c in (group_columns, confounder_columns))
    for column in (*group_columns, *confounder_columns):
        unified = unify_spellings(record.metadata.get(column, "") for record in records)
        spellings[column] = {value: spelling or MISSING_VALUE for value, spelling in unified.items()}
    for record in records:
        if spellings or record.metadata:
            values = {column: spelling[record.metadata.get(column, "")] for column, spelling in spellings.items()}
            record.metadata = {column: values[column] for column in group_columns}
            record.confounders = {column: values[column] for column in confounder_columns}


def _normalize_value(value: str) -> str:
    return "".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")


def unify_spellings(values: Iterable[str], normalize: Callable[[str], str] = _normalize_value) -> dict[str, str]:
    """Map each value to the most frequent of the values that normalize to the same text."""
    counts, preferred = Counter(values), {"": ""}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        preferred.setdefault(normalize(value), " ".join(value.split()))
    return {value: preferred[normalize(value)] for value in counts}
