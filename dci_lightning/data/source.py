"""The interface between a DataModule and a model that builds its own batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from dci_lightning.data.records import Record, Splits

Collator = Callable[[Sequence[Record]], Any]


class TrainingBatch[Item](list[Item]):
    """One rank's record indices, or records, of a training batch.

    Attributes:
        seed: The run's seed, the epoch and the batch's index. It is the same on every rank and after a resume.
    """

    def __init__(self, items: Iterable[Item], seed: tuple[int, ...] = ()) -> None:
        super().__init__(items)
        self.seed = seed


@runtime_checkable
class RecordSource(Protocol):
    """What `DCIModule` requires of a DataModule. `VQADataModule` implements it."""

    @property
    def title(self) -> str:
        """The name of the data set and its split, as results show it."""

    @property
    def splits(self) -> Splits:
        """The records of `train`, `val` and `test`, for those that exist."""

    @property
    def allow_overlap(self) -> bool:
        """Whether the user accepts evaluation on images or patients that the model was trained on."""

    @property
    def has_intended_overlap(self) -> bool:
        """Whether the splits share images by design, as some benchmarks' do."""

    def get_records(self, split: str) -> list[Record]:
        """Return the records of `train`, `val`, `test` or `predict`."""

    def configure_batches(self, get_collator: Callable[[str], Collator], seed: int) -> None:
        """Collate each split with `get_collator(split)`, and shuffle with `seed`, until teardown."""
