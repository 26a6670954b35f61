"""What the public data sets share: a directory that the user gives, or that is downloaded."""

from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import constants

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.download import get_or_download_directory
from dci_lightning.datamodules.readers.answers import infer_answer_type
from dci_lightning.datamodules.readers.metadata import select_metadata, validate_columns
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.utils.errors import UserError, require


class Benchmark(VQADataModule):
    """A public data set.

    A download appears in the cache only once the known hashes match, every image decodes and the counts are the
    published ones.

    Args:
        root: The data set's own directory. Without it, the data set is downloaded into the user's cache.
    """

    directory_name: ClassVar[str]
    address: ClassVar[str]
    has_intended_overlap = True
    hub: ClassVar[str] = constants.ENDPOINT
    # The keys that `read_directory` puts in `Record.metadata`. Only those in `group_columns` are kept.
    metadata_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(self, root: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_columns(type(self).__name__, self.group_columns, self.metadata_columns)
        validate_columns(type(self).__name__, self.stratum_columns, self.metadata_columns, "confounder_columns")
        self.root = root

    @property
    def expected_sizes(self) -> dict[str, int]:
        """The split sizes that `read_directory` gives for the published files."""
        return self.published

    def read_directory(self, directory: Path) -> Splits:
        raise NotImplementedError

    def download(self, directory: Path) -> None:
        raise NotImplementedError

    def prepare_data(self) -> None:
        self.get_directory()
        super().prepare_data()

    def get_directory(self) -> Path:
        """Return `root`, or else the cached copy, which is downloaded if it is absent."""
        if self.root is None:
            return get_or_download_directory(self.directory_name, self.address, self._download_and_verify)
        directory = Path(self.root).expanduser()
        require(directory.is_dir(), f"--data.root ({directory}) is not a directory. {self._root_hint}")
        return directory

    def read_splits(self) -> Splits:
        directory = self.get_directory()
        self.notes.clear()
        splits = self.read_directory(directory)
        for name, records in splits.items():
            if len(records) != self.expected_sizes.get(name, len(records)):
                self.notes.append(f"The {name} split has {len(records):,} questions, not the published number.")
        select_metadata(
            [record for records in splits.values() for record in records], self.group_columns, self.stratum_columns
        )
        return splits

    def find_path(self, directory: Path, *names: str) -> Path:
        """Return the first of `names` that exists in `directory`."""
        for name in names:
            if (directory / name).exists():
                return directory / name
        raise UserError(f"{directory} has no {' or '.join(map(repr, names))}. {self._root_hint}")

    @property
    def _root_hint(self) -> str:
        return f"Give --data.root the {self.directory_name} directory ({self.address}), or omit it to download."

    def _download_and_verify(self, directory: Path) -> None:
        self.download(directory)
        sizes = {name: len(records) for name, records in self.validate_records(self.read_directory(directory)).items()}
        require(sizes == self.expected_sizes, f"it has {sizes} questions, not the published {self.expected_sizes}")


def create_record(row: Row, identifier: str, image: Path, **fields: Any) -> Record:
    """Create a benchmark's record. The answer type is the row's own, or else closed for yes or no."""
    answer = row.get_text("answer")
    answer_type = row.get_text("answer_type").lower() or infer_answer_type(answer)
    return Record(identifier, image, row.get_text("question"), answer, answer_type, origin=row.origin, **fields)
