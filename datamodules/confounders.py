"""Completion and validation of `Record.confounders`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dci_lightning.data.records import QUESTION_CONFOUNDER, Record, Splits
from dci_lightning.datamodules.readers.metadata import MISSING_VALUE
from dci_lightning.datamodules.sites import SITE_COLUMN
from dci_lightning.utils.errors import require, summarize_items

MAX_STRATUM_COUNT = 256
# A smaller stratum does not count towards the limit, as the estimator pools it.
MIN_COUNTED_IMAGES = 20


def assign_confounders(splits: Splits, columns: Sequence[str], has_simulated_sites: bool) -> Splits:
    """Give each record a value for exactly `columns`. Training and validation records must have real ones."""
    if not columns:
        return splits
    results: Splits = {}
    for split, records in splits.items():
        results[split] = []
        for record in records:
            values = record.confounders | {QUESTION_CONFOUNDER: ""}
            values |= {SITE_COLUMN: record.metadata[SITE_COLUMN]} if has_simulated_sites else {}
            results[split].append(replace(record, confounders={c: values.get(c, MISSING_VALUE) for c in columns}))
    records = results.get("train", []) + results.get("val", [])
    for column in columns:
        origins = [record.origin for record in records if record.confounders[column] == MISSING_VALUE]
        require(
            not origins,
            f"--data.confounder_columns names {column!r}, which is absent or empty in {summarize_items(origins)}. "
            "Every training and validation row requires a value, which may be `unknown`.",
        )
    return results


def check_stratum_count(records: Sequence[Record]) -> None:
    samples = {(tuple(record.confounders.values()), record.image_hash) for record in records if record.confounders}
    image_counts = Counter(stratum for stratum, _ in samples)
    stratum_count = sum(count >= MIN_COUNTED_IMAGES for count in image_counts.values())
    require(
        stratum_count <= MAX_STRATUM_COUNT,
        f"--data.confounder_columns gives {stratum_count:,} strata of at least {MIN_COUNTED_IMAGES} images, and the "
        f"limit is {MAX_STRATUM_COUNT}. Declare fewer columns, or merge some of their values.",
    )
