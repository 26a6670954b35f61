"""The data-set-independent representation of one question about one or more images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dci_lightning.utils.files import compute_hash

SPLITS = ("train", "val", "test")
MAX_QUESTION_CHARACTERS = 2000
# The name, in `Record.confounders`, of the question's own answer prior. Its value is empty.
QUESTION_CONFOUNDER = "question"

Box = tuple[float, float, float, float]


class ImageReference(NamedTuple):
    """An image file, or a volume with the cache files of its `slices`. Validation fills in all but `path`."""

    path: Path
    file_hash: str = ""
    pixel_hash: str = ""
    size: tuple[int, int] = (0, 0)
    slices: tuple["ImageReference", ...] = ()

    @classmethod
    def from_slices(cls, path: Path, file_hash: str, slices: Sequence["ImageReference"]) -> "ImageReference":
        return cls(path, file_hash, compute_hash([image.pixel_hash for image in slices]), slices[0].size, (*slices,))


@dataclass(slots=True)
class Record:
    """One question about one or more images.

    Attributes:
        id: Identifies the question in predictions. Unique within a data set.
        image: The image file or volume, or the first of several.
        answer: The training target. Empty if unknown.
        answer_type: `open` or `closed`. Used for reporting only, like `question_type`.
        origin: The row's location for error messages, such as "train.json row 7".
        patient: The canonical patient identifier. Empty if unknown.
        wording_group: Shared by the paraphrases of one question.
        subset: A named part of the split that is also scored separately.
        boxes: Labelled regions, as a name and (left, top, right, bottom) in pixels.
        alternative_answers: Further answers that score as correct.
        choices: The options of a multiple-choice question, as text. The prediction is one of them.
        metadata: The values of the DataModule's `group_columns`.
        confounders: The values of the DataModule's `confounder_columns`. Only training and epoch selection read them.
        finding: For a question made from a table of labels, the label that it asks about, whatever its wording.
        is_negated: Whether `yes` means that the finding is absent.
        image_hash: Hash of the image file's bytes. It keys the cache and determines generated splits.
        pixel_hash: Hash of the decoded pixels, which is independent of the file format.
        image_size: Width and height. Like the two hashes, it is set when the image is validated. With several
            images, the two hashes are of their whole sequence, and the size is the first one's.
        further_images: The image files or volumes that follow `image`.
        references: The validated `sources`, unless there is only one image file.
        cluster: In a data set with `further_images`, shared by the records that images or patients link.
    """

    id: str
    image: Path
    question: str
    answer: str
    answer_type: str
    question_type: str = ""
    origin: str = ""
    patient: str = ""
    wording_group: str = ""
    subset: str = ""
    boxes: tuple[tuple[str, Box], ...] = ()
    alternative_answers: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    confounders: dict[str, str] = field(default_factory=dict)
    image_hash: str = ""
    pixel_hash: str = ""
    image_size: tuple[int, int] = (0, 0)
    finding: str = ""
    is_negated: bool = False
    further_images: tuple[Path, ...] = ()
    references: tuple[ImageReference, ...] = ()
    cluster: str = ""

    @property
    def sources(self) -> tuple[ImageReference, ...]:
        """The files and volumes. They, and not slices, identify overlap: different volumes share blank slices."""
        if self.references:
            return self.references
        first = ImageReference(self.image, self.image_hash, self.pixel_hash, self.image_size)
        return (first, *map(ImageReference, self.further_images))

    @property
    def images(self) -> tuple[ImageReference, ...]:
        """What a model reads, in order: `sources`, with each volume replaced by its slices."""
        return tuple(image for source in self.sources for image in source.slices or [source])

    @property
    def image_count(self) -> int:
        return len(self.images) if self.references else 1 + len(self.further_images)

    def set_sources(self, sources: Sequence[ImageReference]) -> None:
        """Replace the images with validated ones."""
        self.image, self.further_images = sources[0].path, tuple(source.path for source in sources[1:])
        self.references = tuple(sources) if self.further_images or sources[0].slices else ()
        first, *others = images = self.images if self.references else sources
        self.image_hash = compute_hash([image.file_hash for image in images]) if others else first.file_hash
        self.pixel_hash = compute_hash([image.pixel_hash for image in images]) if others else first.pixel_hash
        self.image_size = first.size

    @property
    def accepted_answers(self) -> tuple[str, ...]:
        return (self.answer, *self.alternative_answers)


Splits = dict[str, list[Record]]


def merge_validation(splits: Splits) -> Splits:
    """Return the splits with the answered validation records appended to `train`, and no `val`."""
    train = splits.get("train", []) + [record for record in splits.get("val", []) if record.answer.strip()]
    return {"train": train} | {name: records for name, records in splits.items() if name not in ("train", "val")}


def find_question_problem(question: str) -> str | None:
    if not question.strip():
        return "the question is empty"
    if len(question) > MAX_QUESTION_CHARACTERS:
        return f"the question has {len(question):,} characters, and the limit is {MAX_QUESTION_CHARACTERS:,}"
    return None
