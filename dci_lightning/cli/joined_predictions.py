"""The input of `score` and `audit --predictions`: a predictions file, joined with the data."""

from pathlib import Path
from typing import TYPE_CHECKING

from dci_lightning.cli.data_options import load_data, select_records
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns, read_prediction_file
from dci_lightning.datamodules.readers.prediction_joins import join_rows
from dci_lightning.datamodules.readers.predictions import IdMismatchError
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.progress import report_progress

if TYPE_CHECKING:
    from dci_lightning.datamodules import VQADataModule

ID_HINT = "`lightning splits` exports the ids. For other rows, use --split val, --split train or --split all."


def load_joined_predictions(
    command: str, path: Path, splits: list[str] | None, columns: PredictionColumns | None, data_options: list[str]
) -> tuple[Predictions, "VQADataModule", str]:
    """Return the predictions for `splits` (by default, test), the data, and the name of those splits."""
    splits = splits or ["test"]
    rows, data, split_name = read_prediction_file(path, columns), load_data(command, data_options), "+".join(splits)
    with report_progress("Validating the data and its images"):
        records = select_records(data, splits)
    try:
        return join_rows(records, rows, path, f"{data.title}: {split_name}"), data, split_name
    except IdMismatchError as error:
        raise UserError(f"{error}\n{ID_HINT}") from None
