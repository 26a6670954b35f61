"""The experiment options of the commands that read data and load no model."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dci_lightning.data.records import Record
from dci_lightning.datamodules import deferral
from dci_lightning.training.configs import ConciseParser, convert_configuration_errors, resolve_arguments
from dci_lightning.training.options import get_options
from dci_lightning.utils.logging_config import configure_logging

if TYPE_CHECKING:
    from dci_lightning.datamodules import VQADataModule


def load_data(command: str, data_options: list[str]) -> "VQADataModule":
    """Return the DataModule that `--config`, `--data.*` or a run's `--ckpt_path` describes, without Lightning."""
    deferral.is_enabled = True
    from dci_lightning.datamodules import VQADataModule

    configure_logging()
    parser = ConciseParser(prog=f"lightning {command}", exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_argument("--seed_everything", type=bool | int, default=0)
    parser.add_subclass_arguments(VQADataModule, "data", fail_untyped=False, required=True)
    # These have no type, so the classes that they name are not imported.
    for name in ("model", "trainer", *get_options(command)):
        parser.add_argument(f"--{name}")
    args = [re.sub(r"^--(model|trainer)\.[^=]*", r"--\1", arg) for arg in resolve_arguments(command, data_options).args]
    with convert_configuration_errors():
        config = parser.parse_args(args)
        # Only a user's own DataModule has imported Lightning, and it may draw from the global generators.
        if (lightning := sys.modules.get("lightning")) and config.seed_everything is not False:
            lightning.seed_everything(config.seed_everything, verbose=False)
        return parser.instantiate(config).data


def select_records(data: "VQADataModule", splits: Sequence[str]) -> list[Record]:
    """Return the records of `splits`, in which `all` stands for every split."""
    return [
        record
        for split in dict.fromkeys(data.splits if "all" in splits else splits)
        for record in data.get_records(split)
    ]
