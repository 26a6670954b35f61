"""The minimum number of patients behind anything that is published about training or test data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from dci_lightning.data.records import Record

MIN_PATIENT_COUNT = 5


def get_patient_key(record: Record) -> str:
    """Without a patient identifier, each distinct image, or cluster of linked images, counts as one patient."""
    return record.patient or record.cluster or record.pixel_hash or record.image_hash or str(record.image)


def separate_images(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a one-image record for each image of each record. Those of one record have one patient."""
    for record in records:
        if not record.references:
            yield record
            continue
        for image in record.images:
            (separated := replace(record, patient=get_patient_key(record))).set_sources([image])
            yield separated


def group_patients(records: Iterable[Record], extract_keys: Callable[[Record], Iterable[str]]) -> dict[str, set[str]]:
    """Map each key to the patients whose records have it."""
    patients = defaultdict(set)
    for record in records:
        for key in extract_keys(record):
            patients[key].add(get_patient_key(record))
    return dict(patients)


def count_patients(records: Iterable[Record], extract_keys: Callable[[Record], Iterable[str]]) -> dict[str, int]:
    """The number of patients for each key, sorted by key."""
    return {key: len(patients) for key, patients in sorted(group_patients(records, extract_keys).items())}


def select_common_keys(patient_counts: dict[str, int]) -> set[str]:
    return {key for key, count in patient_counts.items() if count >= MIN_PATIENT_COUNT}
