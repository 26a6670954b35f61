"""`lightning score`."""

from itertools import chain
from pathlib import Path

from dci_lightning.cli.joined_predictions import load_joined_predictions
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns
from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, format_predictions, hash_scored_rows
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.roc_curves import ROC_NAME, draw_roc_curves
from dci_lightning.evaluation.terminal import format_scores
from dci_lightning.training.run_directory import FORMAT
from dci_lightning.utils.errors import escape_control_characters


def score_file(
    predictions: str,
    output: str,
    split: list[str] | None,
    prediction_columns: PredictionColumns | None,
    data_options: list[str],
) -> None:
    path, directory = Path(predictions).expanduser(), Path(output).expanduser()
    joined, data, split_name = load_joined_predictions("score", path, split, prediction_columns, data_options)
    records, title = joined.records, f"{data.title}: {split_name}"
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
