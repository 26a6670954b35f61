"""The experiment options of the commands that read data and load no model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dci_lightning.data.records import Record

if TYPE_CHECKING:
    from dci_lightning.datamodules import VQADataModule


def load_data(command: str, data_options: list[str]) -> "VQADataModule":
    """Return the DataModule that `--config`, `--data.*` or a run's `--ckpt_path` describes."""
    # Imported late, so that `compare` without these options does not wait for torch.
    from dci_lightning.training.experiment import DCICLI
    from dci_lightning.utils.logging_config import configure_logging

    configure_logging()
    return DCICLI(command, data_options).datamodule


def select_records(data: "VQADataModule", splits: Sequence[str]) -> list[Record]:
    """Return the records of `splits`, in which `all` stands for every split."""
    return [
        record
        for split in dict.fromkeys(data.splits if "all" in splits else splits)
        for record in data.get_records(split)
    ]
