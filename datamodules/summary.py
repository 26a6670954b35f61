"""The sizes of the splits and the overlap between them, reported before training."""

from collections.abc import Iterable, Iterator

from tabulate import tabulate

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record, Splits
from dci_lightning.evaluation.provenance import EARLIER_SPLITS


def summarize_splits(title: str, splits: Splits, published: dict[str, int], notes: list[str]) -> str:
    training_answers = {normalize_text(record.answer) for record in splits.get("train", [])}
    table_rows = []
    for split, records in splits.items():
        answers = [normalize_text(record.answer) for record in records]
        unseen_share = sum(answer not in training_answers for answer in answers) / len(records)
        table_rows.append(
            {
                "split": split,
                "questions": len(records),
                "published": published.get(split),
                "images": len(_collect_values(records, "images")),
                "answers": len(set(answers)),
                "answer not in training": f"{unseen_share:.1%}" if training_answers and split != "train" else None,
            }
        )
    table = tabulate(table_rows, headers="keys", missingval="-", intfmt=",")
    overlaps = [f"Overlap: {line}." for line in describe_overlaps(splits, wording_group="wording groups")]
    if len(splits) > 1 and not overlaps:
        has_patients = any(record.patient for records in splits.values() for record in records)
        overlaps = ["The splits share no image" + (" and no patient." if has_patients else ". No patients are named.")]
    return "\n".join([f"Data: {title}", table, *notes, *overlaps])


def _collect_values(records: Iterable[Record], field: str) -> set[str]:
    if field == "images":
        return {source.pixel_hash for record in records for source in record.sources} - {""}
    return {getattr(record, field) for record in records} - {""}


def describe_overlaps(splits: Splits, **other_fields: str) -> Iterator[str]:
    """One line for each pair of splits that shares patients, images or a value of `other_fields` (name=label)."""
    for later, earlier in ((later, earlier) for later, names in EARLIER_SPLITS.items() for earlier in names):
        shared = []
        for field, label in ({"patient": "patients", "images": "images"} | other_fields).items():
            own, other = (_collect_values(splits.get(name, []), field) for name in (later, earlier))
            if own & other:
                shared.append(f"{len(own & other):,} of its {len(own):,} {label}")
        if shared:
            yield f"{later} shares {', '.join(shared)} with {earlier}"
