"""`lightning score`."""

from itertools import chain
from pathlib import Path

from dci_lightning.cli.data_options import load_data, select_records
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns, read_prediction_file
from dci_lightning.datamodules.readers.prediction_joins import join_rows
from dci_lightning.datamodules.readers.predictions import IdMismatchError
from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, format_predictions, hash_scored_rows
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.roc_curves import ROC_NAME, draw_roc_curves
from dci_lightning.evaluation.terminal import format_scores
from dci_lightning.training.run_directory import FORMAT
from dci_lightning.utils.errors import UserError, escape_control_characters


def score_file(
    predictions: str,
    output: str,
    split: list[str] | None,
    prediction_columns: PredictionColumns | None,
    data_options: list[str],
) -> None:
    split = split or ["test"]
    path, directory, split_name = Path(predictions).expanduser(), Path(output).expanduser(), "+".join(split)
    rows, data = read_prediction_file(path, prediction_columns), load_data("score", data_options)
    records, title = select_records(data, split), f"{data.title}: {split_name}"
    try:
        joined = join_rows(records, rows, path, title)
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
        {"prediction": text, "extracted_answer": answer if is_extracted else None, "yes_probability": probability}
        for text, (answer, is_extracted), probability in zip(
            joined.texts, extract_answers(records, joined.texts), joined.yes_probabilities, strict=True
        )
    )
    contents = format_predictions(records, outputs, chain(*data.splits.values()))
    files = {PREDICTIONS_NAME: contents, ROC_NAME: draw_roc_curves(joined), "metrics.json": format_json(metrics)}
    archive = write_results(directory, files)
    print(f"\n{escape_control_characters(title)}\n{format_scores(scores)}\n")
    if empty_count:
        print(f"{empty_count:,} prediction(s) are empty, and count as wrong.")
    print(describe_location(directory, archive))
