"""`lightning compare`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dci_lightning.cli.data_options import load_data, select_records
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns
from dci_lightning.datamodules.readers.predictions import join_predictions, read_prediction_rows
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.evaluation.comparison import compare_predictions, create_report, describe_comparison
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, read_predictions
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.terminal import format_report
from dci_lightning.utils.errors import UserError, quote_cell, require, summarize_items

# A JSONL file with these fields is one of ours.
RECORD_FIELDS = frozenset(["id", "image", "image_hash", "question", "answer", "answer_type", "prediction"])


class PredictionFile(NamedTuple):
    """`records` is empty unless the file is one of ours, with reference answers."""

    path: Path
    rows: list[Row]
    records: list[Record]


def compare_inputs(
    inputs: list[str],
    output: str | None,
    split: list[str] | None,
    heatmap_ids: list[str] | None,
    prediction_columns: PredictionColumns | None,
    data_options: list[str],
) -> None:
    require(output or not heatmap_ids, "--heatmap requires --output, the directory for the figures.")
    require(len(inputs) > 1, f"compare requires at least two runs or prediction files, not only {inputs[0]}.")
    require(data_options or not split, "--split requires --config or --data.* options.")
    files = [_read_file(_locate_predictions(Path(name).expanduser())) for name in inputs]
    records, reference = _load_reference(files, split, data_options)
    predictions = [join_predictions(records, file.rows, file.path, reference) for file in files]
    for file in files:
        if file.records:
            records = _merge_records(records, file, reference)
    comparison = compare_predictions(inputs, [model._replace(records=records) for model in predictions])
    print(format_report(create_report(comparison, reference, all_metrics=False)))
    if output:
        directory, report = Path(output).expanduser(), create_report(comparison, reference, all_metrics=True)
        if heatmap_ids:
            # Imported late, as only heat maps need torch.
            from dci_lightning.cli.compare_heatmaps import write_heatmaps

            runs = {name: file.path.parent for name, file in zip(inputs, files, strict=True)}
            report.sections = [*report.sections, write_heatmaps(runs, records, heatmap_ids, directory)]
        results = {
            "comparison.json": format_json(describe_comparison(comparison)),
            "report.md": report.render_markdown(),
            "report.html": report.render_html(),
        }
        print(f"\n{describe_location(directory, write_results(directory, results))}")


def _locate_predictions(path: Path) -> Path:
    require(path.exists(), f"{path} does not exist. Give a run directory, a `score` output or a predictions file.")
    if path.is_file() and path.suffix != ".ckpt":
        return path
    require(path.is_dir(), f"{path} is a checkpoint. Test it, and give the directory that has its {PREDICTIONS_NAME}.")
    if (path / PREDICTIONS_NAME).is_file():
        return path / PREDICTIONS_NAME
    if checkpoint := next(iter(sorted(path.glob("*.ckpt"), key=lambda file: file.name != "best.ckpt")), None):
        raise UserError(f"{path} has not been tested. Run `lightning test --ckpt_path {shlex.quote(str(checkpoint))}`.")
    candidates = [
        str(file.parent) for depth in ("*", "*/*") for file in sorted(path.glob(f"{depth}/{PREDICTIONS_NAME}"))
    ]
    hint = (
        f"These have one: {summarize_items(candidates)}." if candidates else "`lightning test` and `score` write one."
    )
    raise UserError(f"{path} has no {PREDICTIONS_NAME}. {hint}")


def _read_file(path: Path) -> PredictionFile:
    rows = read_prediction_rows(path)
    is_ours = path.suffix.lower() == ".jsonl" and rows[0].cells.keys() >= RECORD_FIELDS
    records = read_predictions(path).records if is_ours else []
    return PredictionFile(path, rows, records if all(record.answer for record in records) else [])


def _load_reference(
    files: Sequence[PredictionFile], splits: list[str] | None, data_options: list[str]
) -> tuple[list[Record], str]:
    """Return the questions with their reference answers, and a name for them."""
    if data_options:
        data, splits = load_data("compare", data_options), splits or ["test"]
        return select_records(data, splits), f"{data.title}: {'+'.join(splits)}"
    for file in files:
        if file.records:
            return file.records, str(file.path)
    raise UserError(
        "No input has reference answers. Add the data's --config or --data.* options, "
        "or give the output directory of `lightning score` or `lightning test`."
    )


def _merge_records(records: Sequence[Record], file: PredictionFile, reference: str) -> list[Record]:
    """Require the same questions in `file`, and add the clusters, groups and findings that only it has."""
    others = {record.id: record for record in file.records}
    require(others.keys() == {record.id for record in records}, f"{file.path} and {reference} have different ids.")
    pairs = [(record, others[record.id]) for record in records]
    for name, get_value in {
        "questions": lambda record: normalize_text(record.question),
        "answers": lambda record: set(map(normalize_text, record.accepted_answers)),
        "choices": lambda record: set(map(normalize_text, record.choices)),
    }.items():
        ids = [quote_cell(record.id) for record, other in pairs if get_value(record) != get_value(other)]
        require(
            not ids,
            f"{file.path} and {reference} have different {name} for {len(ids):,} id(s): {summarize_items(ids)}. "
            "Test or score both on the same data.",
        )
    return [
        replace(
            record,
            patient=record.patient or other.patient,
            question_type=record.question_type or other.question_type,
            subset=record.subset or other.subset,
            finding=record.finding or other.finding,
            is_negated=record.is_negated or other.is_negated,
            metadata=other.metadata | record.metadata,
        )
        for record, other in pairs
    ]
