"""Joint training on several data sets."""

from dataclasses import replace
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.benchmark import Benchmark
from dci_lightning.datamodules.readers.metadata import MISSING_VALUE, validate_columns
from dci_lightning.datamodules.summary import describe_overlaps
from dci_lightning.evaluation.provenance import EARLIER_SPLITS
from dci_lightning.utils.errors import require

SOURCE_COLUMN = "data"


class Combined(VQADataModule):
    """The union of several data sets. Each keeps its own splits, and has its own results as the group `data/NAME`.

    Questions are sampled uniformly, and the epoch is selected on all validation questions together. An image or patient
    that one source evaluates on, and another trains or selects on, is an error unless `allow_overlap` is true.

    Args:
        sources: The data sets. Their settings for splits apply, and this one's for batches.
        root: The parent of the benchmarks' directories, for those that have no root of their own.
    """

    # Each source checks its own splits, and `read_splits` checks every pair of sources.
    has_intended_overlap = True

    def __init__(self, sources: list[VQADataModule] | None = None, root: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sources = sources or []
        titles = [source.title for source in self.sources]
        require(len(titles) > 1, f"sources must list at least two data sets, not {len(titles)}.")
        require(len(set(titles)) == len(titles), f"sources must have distinct names, not {titles}.")
        for source in self.sources:
            source.group_columns += [column for column in self.group_columns if column not in source.group_columns]
            source.stratum_columns += [column for column in self.stratum_columns if column != SOURCE_COLUMN]
            source.allow_overlap |= self.allow_overlap
            source.is_source = True
            if isinstance(source, Benchmark):
                validate_columns(source.title, source.group_columns, source.metadata_columns)
                source.root = source.root or (root and str(Path(root, source.directory_name)))

    @property
    def variant(self) -> str:
        return " + ".join(source.title for source in self.sources)

    def prepare_data(self) -> None:
        for source in self.sources:
            source.prepare_data()

    def read_splits(self) -> Splits:
        if not self.allow_overlap:
            for evaluated, other in permutations(self.sources, 2):
                _require_no_overlap(evaluated, other)
        sections = [(source, name, records) for source in self.sources for name, records in source.splits.items()]
        columns = dict.fromkeys((column for *_, records in sections for column in records[0].metadata), MISSING_VALUE)
        require(SOURCE_COLUMN not in columns, f"The group column {SOURCE_COLUMN!r} is reserved for the source's name.")
        splits: Splits = {}
        for source, name, records in sections:
            splits.setdefault(name, []).extend(_qualify_record(record, source.title, columns) for record in records)
        if SOURCE_COLUMN in self.stratum_columns:
            for record in (record for records in splits.values() for record in records):
                record.confounders = record.confounders | {SOURCE_COLUMN: record.metadata[SOURCE_COLUMN]}
        return splits

    def reword_training_record(self, record: Record) -> Record:
        return self._sources_by_title[record.metadata[SOURCE_COLUMN]].reword_training_record(record)

    @cached_property
    def _sources_by_title(self) -> dict[str, VQADataModule]:
        return {source.title: source for source in self.sources}

    def validate_records(self, splits: Splits) -> Splits:
        """The sources have validated their records."""
        return splits


def _qualify_record(record: Record, title: str, default_metadata: dict[str, str]) -> Record:
    """Make the record's names unique among the sources. Patients are not qualified: two tables may share them."""
    return replace(
        record,
        id=f"{title}/{record.id}",
        origin=f"{title}: {record.origin}",
        wording_group=record.wording_group and f"{title}/{record.wording_group}",
        metadata=default_metadata | record.metadata | {SOURCE_COLUMN: title},
    )


def _require_no_overlap(evaluated: VQADataModule, other: VQADataModule) -> None:
    for split, earlier_splits in EARLIER_SPLITS.items():
        for earlier in earlier_splits:
            pair = {split: evaluated.splits.get(split, []), earlier: other.splits.get(earlier, [])}
            overlap = next(describe_overlaps(pair), None)
            require(
                not overlap,
                f"In {evaluated.title}, {overlap} of {other.title}.\n"
                "Remove those rows from one of them. To combine them regardless, set --data.allow_overlap true.",
            )
