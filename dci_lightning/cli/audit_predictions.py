"""`lightning audit --predictions`, which loads no model."""

from pathlib import Path

from dci_lightning.audit.evidence import collect_evidence
from dci_lightning.audit.output import write_audit
from dci_lightning.audit.verdict import create_verdict
from dci_lightning.cli.joined_predictions import load_joined_predictions
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns
from dci_lightning.evaluation.predictions import Predictions, read_predictions
from dci_lightning.utils.errors import UserError, escape_control_characters, require
from dci_lightning.utils.logging_config import configure_logging
from dci_lightning.utils.progress import report_progress

DATA_HINT = "Add the data's --config or --data.* options."


def audit_predictions(
    predictions: str,
    output: str | None,
    split: list[str] | None,
    prediction_columns: PredictionColumns | None,
    data_options: list[str],
) -> None:
    path, train = Path(predictions).expanduser(), list[Record]()
    require(
        data_options or not (split or prediction_columns), f"--split and --prediction_columns need data. {DATA_HINT}"
    )
    if data_options:
        joined, data, split_name = load_joined_predictions("audit", path, split, prediction_columns, data_options)
        header = {"data": data.title, "split": split_name}
        if {"train", "all"}.isdisjoint(split or ()):
            train = data.splits.get("train", [])
    else:
        configure_logging()
        joined, header = _read_own_predictions(path), {}
    with report_progress(f"Testing {len(joined.records):,} predictions"):
        evidence = collect_evidence(joined.records, joined.texts, train)
    verdict = create_verdict(evidence, {"leak": "it is tested only in the audit of a checkpoint."})
    print(escape_control_characters(f"Audit of {path}" + (" on {data}: {split}".format(**header) if header else "")))
    write_audit(Path(output or path.parent).expanduser(), {**header, "predictions": path.name}, verdict)


def _read_own_predictions(path: Path) -> Predictions:
    try:
        predictions = read_predictions(path)
    except UserError as error:
        raise UserError(f"{error}\nOnly the output of `test` or `score` has the true answers. {DATA_HINT}") from None
    require(predictions.records, f"{path} has no predictions.")
    require(all(record.answer for record in predictions.records), f"{path} lacks true answers. {DATA_HINT}")
    return predictions
