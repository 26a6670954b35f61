"""Generate splits. A group's split is determined by a hash of its name, not by the row order."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record, Splits
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.utils.errors import require, summarize_items
from dci_lightning.utils.files import compute_hash

# Under reversed priors, the sampling rate of the answers that a split disfavors.
DISFAVORED_SHARE = 0.2


def require_patients(records: Sequence[Record]) -> None:
    """Refuse to split by patient when a record's patient is unknown, because it may be in another split too."""
    origins = [record.origin for record in records if not record.patient]
    require(
        not origins,
        f"{summarize_items(origins)}: the patient is empty, so the rows cannot be split by patient. "
        "Fill in the patient, or split by image with --data.columns '{patient: null}'.",
    )


def get_patient_groups(records: Sequence[Record]) -> list[str]:
    """Return each record's group name. Records that share a patient or an image, transitively, share a group.

    A group is named by its smallest `image_hash`. Patients and pixel hashes only merge groups, so the splits
    depend neither on the spelling of an identifier nor on the image decoder.
    """
    if any(record.patient for record in records):
        require_patients(records)
    return get_cluster_names(records)


def split_by_group(
    records: Sequence[Record], groups: Sequence[str], share: float, seed: object
) -> tuple[list[Record], list[Record]]:
    """Return the remaining records, and about `share` of the records held out in whole groups.

    Args:
        records: The records to split.
        groups: Each record's group name.
        share: The fraction of the records to hold out.
        seed: Any JSON value. It determines the order in which groups are held out.
    """
    group_sizes = Counter(groups)
    require(
        len(group_sizes) > 1,
        "There are too few patients or images to split into training, validation and test. "
        "Add more, or give the table a split column.",
    )
    shuffled_groups = sorted(group_sizes, key=lambda group: compute_hash([seed, group]))
    remaining_count = share * len(records)
    held_out: set[str] = set()
    for group in shuffled_groups:
        # A group is held out if that brings the held-out count closer to its target.
        if group_sizes[group] < 2 * remaining_count and len(held_out) < len(group_sizes) - 1:
            held_out.add(group)
            remaining_count -= group_sizes[group]
    held_out = held_out or {min(shuffled_groups, key=group_sizes.__getitem__)}
    pairs = list(zip(records, groups, strict=True))
    return [r for r, group in pairs if group not in held_out], [r for r, group in pairs if group in held_out]


def reverse_priors(splits: Splits, seed: int, reverse_validation: bool = True) -> Splits:
    """Subsample the splits so that a question's frequent training answers are rare in validation and test.

    A question's training answers, by descending frequency, are alternately favored and disfavored. Validation
    and test keep only the questions with two or more training answers: the others have no prior to reverse.
    Without `reverse_validation`, validation is subsampled as training is.

    Training keeps every favored row and a fifth of the others. Validation and test keep the opposite.
    """
    answer_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in splits["train"]:
        answer_counts[normalize_text(record.question)][normalize_text(record.answer)] += 1
    favored_by_question = {
        question: set(sorted(counts, key=lambda answer: (-counts[answer], answer))[::2])
        for question, counts in answer_counts.items()
        if len(counts) > 1
    }

    def is_retained(record: Record, is_training: bool) -> bool:
        favored_answers = favored_by_question.get(normalize_text(record.question))
        if favored_answers is None:
            return is_training
        is_sampled = int(compute_hash([seed, record.id]), 16) % 1000 < 1000 * DISFAVORED_SHARE
        return is_sampled or (normalize_text(record.answer) in favored_answers) == is_training

    unshifted = ("train",) if reverse_validation else ("train", "val")
    return {name: [r for r in records if is_retained(r, name in unshifted)] for name, records in splits.items()}
