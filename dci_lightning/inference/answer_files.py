"""The files that `lightning predict` writes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dci_lightning.evaluation.predictions import PREDICTIONS_NAME
from dci_lightning.evaluation.result_files import format_jsonl, write_results
from dci_lightning.evaluation.spreadsheets import format_csv
from dci_lightning.models.base import Answer
from dci_lightning.utils.errors import escape_control_characters
from dci_lightning.utils.files import create_numbered_directory

CSV_NAME = "predictions.csv"
CSV_COLUMNS = ("id", "image", "question", "prediction", "confidence", "yes_probability", "abstained", "reason", "error")


def describe_answer(answer: Answer) -> dict[str, object]:
    return {
        "prediction": answer.answer,
        "confidence": answer.confidence,
        "alternatives": answer.to_dict()["alternatives"],
        "yes_probability": answer.yes_probability,
        "abstained": answer.abstained,
        "reason": answer.reason,
    }


def create_output_directory(output: str | None, run_directory: Path) -> Path:
    """Return `output`, or a new numbered directory if it is unset or already has predictions."""
    directory = Path(output or run_directory).expanduser()
    if not output or any((directory / name).exists() for name in (PREDICTIONS_NAME, CSV_NAME)):
        return create_numbered_directory(directory, "predict-")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_answers(directory: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` as JSON Lines and as CSV, and print a summary."""
    table = format_csv(CSV_COLUMNS, ([row.get(column) for column in CSV_COLUMNS] for row in rows))
    # Without a byte order mark, Excel decodes the file in the locale's legacy encoding.
    contents = table.encode("utf-8" if table.isascii() else "utf-8-sig")
    write_results(directory, {PREDICTIONS_NAME: format_jsonl(rows), CSV_NAME: contents})
    answered_count = sum(bool(row["prediction"]) for row in rows)
    print(f"Answered {answered_count:,} of {len(rows):,} questions: {directory / PREDICTIONS_NAME} and {CSV_NAME}")
    for reason, count in Counter(row["reason"] for row in rows if row["reason"]).most_common():
        print(f"  {count:,} question(s): {escape_control_characters(reason)}")
