"""The data that a model was trained and selected on, and its overlap with evaluation data."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from dci_lightning.data.records import Record, Splits, merge_validation
from dci_lightning.data.source import RecordSource
from dci_lightning.utils.errors import require, summarize_items
from dci_lightning.utils.files import compute_hash

# The splits whose images and patients must not occur in each evaluation split.
EARLIER_SPLITS = {"val": ("train",), "test": ("train", "val")}

# By `Stage.splits_hash`, then by split.
PatientHashes = dict[str, dict[str, list[str]]]


class ImageFingerprint(NamedTuple):
    pixel_hash: str
    # Still identifies the file after a decoder change has altered its pixels.
    file_hash: str
    questions_hash: str


@dataclass
class Stage:
    """One training run. Fine-tuning appends a stage.

    Attributes:
        data: The data set's title.
        splits_hash: Hash of the training and validation rows, in order. Empty in an export.
        images: The images of `train` and `val`. None in an export, and in a format-1 checkpoint, whose `splits_hash`
            covers only the training rows' file names, questions and answers.
        has_patients: Whether the rows named patients.
    """

    data: str
    splits_hash: str
    images: dict[str, list[ImageFingerprint]] | None
    has_patients: bool = False

    @classmethod
    def from_data(cls, data: RecordSource, is_refit: bool = False) -> Self:
        splits = _get_training_splits(merge_validation(data.splits) if is_refit else data.splits)
        rows = {name: [(r.image_hash, r.question, r.answer) for r in records] for name, records in splits.items()}
        images = {name: _fingerprint_images(records) for name, records in splits.items()}
        has_patients = any(record.patient for records in splits.values() for record in records)
        return cls(data.title, compute_hash(rows), images, has_patients)

    @property
    def is_refit(self) -> bool:
        """Whether the validation rows were part of training."""
        return self.images is not None and "val" not in self.images

    def matches(self, data: RecordSource) -> bool:
        """Whether `data` has this stage's rows. A refit's may still be divided into training and validation."""
        if self.images is not None:
            return self.splits_hash == self.from_data(data, self.is_refit).splits_hash
        rows = sorted((record.image.name, record.question, record.answer) for record in data.splits.get("train", []))
        return self.splits_hash == compute_hash(rows)

    def describe_mismatch(self, data: RecordSource) -> str:
        other = "other training rows" if self.data == data.title else data.title
        return f"The checkpoint was trained on {self.data}, but these settings give {other}."


@dataclass
class Provenance:
    """A model's seed and training stages.

    Patient identifiers can be guessed from their hashes, so `to_dict`, which a checkpoint stores, omits `patients`.
    """

    seed: int
    stages: list[Stage] = field(default_factory=list)
    patients: PatientHashes = field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        stages = [Stage(**stage) for stage in values["stages"]]
        for images in filter(None, (stage.images for stage in stages)):
            images |= {name: [ImageFingerprint(*image) for image in split] for name, split in images.items()}
        return cls(values["seed"], stages)

    def to_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "stages": [vars(stage) for stage in self.stages]}

    @property
    def data(self) -> str:
        """The title of the latest training data."""
        return self.stages[-1].data

    def add_stage(self, data: RecordSource) -> None:
        self.stages.append(stage := Stage.from_data(data))
        if stage.has_patients:
            splits = _get_training_splits(data.splits).items()
            self.patients[stage.splits_hash] = {name: sorted(set(_hash_patients(rows)) - {""}) for name, rows in splits}

    def continue_stage(self, data: RecordSource) -> None:
        """Require the latest stage's data, and record the hashes that a format-1 checkpoint lacks."""
        require(
            self.stages[-1].matches(data) and not (self.stages[-1].is_refit and "val" in data.splits),
            f"{self.stages[-1].describe_mismatch(data)}\nResume with the run's data, or fine-tune with --init_from.",
        )
        self.stages.pop()
        self.add_stage(data)


@dataclass
class Overlap:
    """What an evaluation split shares with the data that the model was trained or selected on.

    Attributes:
        questions: The number of questions with a shared image or patient.
        not_checked: Sentences that name each comparison that was not possible.
        is_measured: Whether any training stage could be compared.
    """

    images: int
    patients: int
    questions: int
    not_checked: list[str]
    is_measured: bool = True

    def to_dict(self) -> dict[str, Any]:
        """The counts are None if no comparison was possible."""
        counts = {
            name: getattr(self, name) if self.is_measured else None for name in ("images", "patients", "questions")
        }
        return counts | {"not_checked": self.not_checked}

    def describe(self) -> str:
        if not self.is_measured:
            return " ".join(["Overlap with the checkpoint's training data cannot be checked.", *self.not_checked])
        shared = f"{self.images:,} image(s) and {self.patients:,} patient(s), in {self.questions:,} question(s)"
        return " ".join([f"Overlap with the checkpoint's training data: {shared}.", *self.not_checked])


def check_overlap(provenance: Provenance, data: RecordSource, split: str) -> Overlap:
    """Measure the overlap of `split` (`val` or `test`), and raise an error unless it is allowed."""
    records = data.get_records(split)
    provenance, not_checked = _resolve_stages_without_hashes(provenance, data)
    seen_images: set[str] = set()
    unintended_images: set[str] = set()
    seen_patients: set[str] = set()
    for stage in provenance.stages:
        is_merged = stage.is_refit and split == "test"
        own_images = (Stage.from_data(data, is_merged).images or {}) if data.has_intended_overlap else {}
        for name in EARLIER_SPLITS[split]:
            # A benchmark's own overlap is accepted only if the model saw the same questions about that image.
            intended = {(image.pixel_hash, image.questions_hash) for image in own_images.get(name, [])}
            for image in (stage.images or {}).get(name, []):
                seen_images |= {image.pixel_hash, image.file_hash}
                if (image.pixel_hash, image.questions_hash) not in intended:
                    unintended_images |= {image.pixel_hash, image.file_hash}
            seen_patients.update(provenance.patients.get(stage.splits_hash, {}).get(name, []))
        if reason := _explain_unchecked_patients(stage, provenance, records):
            not_checked.append(f"Patients were not compared with {stage.data}: {reason}.")

    def find_images(record: Record, hashes: set[str]) -> list[str]:
        return [image.pixel_hash for image in record.sources if image.pixel_hash in hashes or image.file_hash in hashes]

    rows = list(zip(records, _hash_patients(records), strict=True))
    overlap = Overlap(
        images=len({image for record in records for image in find_images(record, seen_images)}),
        patients=len({patient for _, patient in rows} & seen_patients),
        questions=sum(bool(find_images(r, seen_images)) or patient in seen_patients for r, patient in rows),
        not_checked=not_checked,
        is_measured=bool(provenance.stages),
    )
    refused = [r for r, patient in rows if find_images(r, unintended_images) or patient in seen_patients]
    require(
        data.allow_overlap or not refused,
        f"{len(refused):,} of the {len(records):,} {split} questions of {data.title} overlap the data that the "
        f"checkpoint was trained or selected on ({overlap.images:,} image(s), {overlap.patients:,} patient(s)), "
        f"namely {summarize_items([record.origin or record.id for record in refused])}.\n"
        "Remove those rows, or use the config.yaml of the checkpoint's run. "
        "To score them regardless, set --data.allow_overlap true.",
    )
    return overlap


def _resolve_stages_without_hashes(provenance: Provenance, data: RecordSource) -> tuple[Provenance, list[str]]:
    """Stand in `data`'s own splits for a stage that has no hashes, if the training rows match by name."""
    resolved, not_checked = Provenance(provenance.seed, [], dict(provenance.patients)), []
    for stage in provenance.stages:
        if stage.images is not None:
            resolved.stages.append(stage)
        elif not stage.splits_hash:
            not_checked.append(f"Images and patients were not compared with {stage.data}: an export has no hashes.")
        elif stage.matches(data):
            resolved.add_stage(data)
            not_checked.append(
                "The checkpoint has no image hashes: its training rows were matched by file name, question and answer, "
                "and not by pixels or patients."
            )
        else:
            require(
                data.allow_overlap or "train" not in data.splits or stage is not provenance.stages[-1],
                f"{stage.describe_mismatch(data)} It has no image hashes, so overlap cannot be ruled out.\n"
                "Use the config.yaml in its run directory, or a table whose split column is all test.",
            )
            not_checked.append(
                f"Images and patients were not compared with {stage.data}: the checkpoint has no hashes."
            )
    return resolved, not_checked


def _explain_unchecked_patients(stage: Stage, provenance: Provenance, records: Sequence[Record]) -> str | None:
    has_patients = any(record.patient for record in records)
    if not stage.has_patients:
        return "it names no patients" if has_patients else None
    if stage.splits_hash not in provenance.patients:
        return "the run's patients.json is absent or unreadable"
    return None if has_patients else "the evaluated data names no patients"


def _get_training_splits(splits: Splits) -> Splits:
    return {name: splits[name] for name in EARLIER_SPLITS["test"] if name in splits}


def _hash_patients(records: Iterable[Record]) -> list[str]:
    return [record.patient and compute_hash(record.patient) for record in records]


def _fingerprint_images(records: Iterable[Record]) -> list[ImageFingerprint]:
    questions = defaultdict(list)
    for record in records:
        for source in record.sources:
            questions[source.pixel_hash, source.file_hash].append((record.question, record.answer))
    return [ImageFingerprint(*hashes, compute_hash(sorted(pairs))) for hashes, pairs in sorted(questions.items())]
