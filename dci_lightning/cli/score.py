"""`lightning score`."""

from itertools import chain
from pathlib import Path

from dci_lightning.cli.data_options import load_data, select_records
from dci_lightning.datamodules.readers.predictions import IdMismatchError, join_predictions, read_prediction_rows
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, format_predictions, hash_scored_rows
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.roc_curves import ROC_NAME, draw_roc_curves
from dci_lightning.evaluation.terminal import format_scores
from dci_lightning.training.run_directory import FORMAT
from dci_lightning.utils.errors import UserError, escape_control_characters


def score_file(predictions: str, output: str, split: list[str] | None, data_options: list[str]) -> None:
    split = split or ["test"]
    path, directory, split_name = Path(predictions).expanduser(), Path(output).expanduser(), "+".join(split)
    rows, data = read_prediction_rows(path), load_data("score", data_options)
    records, title = select_records(data, split), f"{data.title}: {split_name}"
    try:
        joined = join_predictions(records, rows, path, title)
    except IdMismatchError as error:
        hint = "`lightning splits` exports the ids. For other rows, use --split val, --split train or --split all."
        raise UserError(f"{error}\n{hint}") from None
    scores, empty_count = joined.compute_scores(), joined.texts.count("")
    metrics = {
        "format": FORMAT,
        "data": data.title,
        "split": split_name,
        **scores,
        "predictions": path.name,
        "empty_predictions": empty_count,
        "scored_rows": hash_scored_rows(records),
    }
    outputs = (
        {"prediction": text, "yes_probability": probability}
        for text, probability in zip(joined.texts, joined.yes_probabilities, strict=True)
    )
    contents = format_predictions(records, outputs, chain(*data.splits.values()))
    files = {PREDICTIONS_NAME: contents, ROC_NAME: draw_roc_curves(joined), "metrics.json": format_json(metrics)}
    archive = write_results(directory, files)
    print(f"\n{escape_control_characters(title)}\n{format_scores(scores)}\n")
    if empty_count:
        print(f"{empty_count:,} prediction(s) are empty, and count as wrong.")
    print(describe_location(directory, archive))
