"""The inputs of `lightning compare`, grouped by the questions that they answer."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_files import (
    PredictionColumns,
    parse_named_path,
    read_prediction_file,
)
from dci_lightning.datamodules.readers.prediction_joins import join_matching_data
from dci_lightning.datamodules.readers.predictions import join_predictions
from dci_lightning.datamodules.readers.schema import Row
from dci_lightning.evaluation.comparison import Model
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, Predictions, read_predictions
from dci_lightning.utils.errors import UserError, quote_cell, require, summarize_items

# A JSONL file with these fields is one of ours.
RECORD_FIELDS = frozenset(["id", "image", "image_hash", "question", "answer", "answer_type", "prediction"])


class Input(NamedTuple):
    """`path` is a predictions file, or a sweep's directory."""

    name: str
    path: Path


class Entry(NamedTuple):
    """A model of the input at `position`. `qualifier` distinguishes it from another of the same name."""

    position: int
    model: Model
    qualifier: str = ""


@dataclass
class DataSet:
    """`source` names the origin of `records` in error messages. `title` is empty if it is unknown."""

    title: str
    source: str
    records: list[Record]
    entries: list[Entry] = field(default_factory=list)

    def list_models(self) -> list[Model]:
        counts = Counter(entry.model.name for entry in self.entries)
        return [
            Model(f"{name} ({qualifier})" if qualifier and counts[name] > 1 else name, runs)
            for _, (name, runs), qualifier in sorted(self.entries, key=lambda entry: entry.position)
        ]

    def add_entry(self, entry: Entry, path: Path) -> None:
        """Require the same questions in `entry`, which has its own records, and put its runs in the same order."""
        runs = [join_predictions(self.records, _list_rows(run), path, self.source) for run in entry.model.runs]
        self.records = _merge_records(self.records, entry.model.runs[0].records, f"{path} and {self.source}")
        self.entries.append(entry._replace(model=entry.model._replace(runs=runs)))


def locate_input(argument: str) -> Input:
    name, path = parse_named_path(argument)
    return Input(name or argument, path if any(path.glob("plans/*.json")) else _locate_predictions(path))


def group_inputs(inputs: Sequence[Input], declared: DataSet | None, columns: PredictionColumns | None) -> list[DataSet]:
    """Return the data sets with their models. `declared` is the data of the command's options, if it has any."""
    data_sets, other_files = [declared] if declared else [], []
    for position, (name, path) in enumerate(inputs):
        if path.is_dir():
            for title, entry in _read_sweep(position, name, path):
                _select_data_set(data_sets, title, entry, path).add_entry(entry, path)
        elif predictions := _read_own_predictions(path):
            entry = Entry(position, Model(name, [predictions]))
            _select_data_set(data_sets, _read_title(path), entry, path).add_entry(entry, path)
        else:
            other_files.append((position, name, path, read_prediction_file(path, columns)))
    require(
        data_sets,
        "No input has reference answers. Add the data's --config or --data.* options, "
        "or give the output directory of `lightning score` or `lightning test`.",
    )
    for position, name, path, rows in other_files:
        for index, joined in join_matching_data([(d.source, d.records) for d in data_sets], rows, path).items():
            data_sets[index].entries.append(Entry(position, Model(name, [joined])))
    require(not declared or declared.entries, f"No input answers the questions of {data_sets[0].source}.")
    require(
        any(len(data_set.entries) > 1 for data_set in data_sets),
        "compare requires at least two models that answer the same questions, but "
        f"{summarize_items([data_set.source for data_set in data_sets])} each have one.",
    )
    counts = Counter(data_set.title for data_set in data_sets)
    for number, data_set in enumerate(data_sets, 1):
        is_repeated = data_set.title and counts[data_set.title] > 1
        data_set.title = f"{data_set.title} ({number})" if is_repeated else data_set.title or data_set.source
    return data_sets


def _select_data_set(data_sets: list[DataSet], title: str, entry: Entry, path: Path) -> DataSet:
    """Return the data set of `entry`, which is appended to `data_sets` if it is new."""
    records = entry.model.runs[0].records
    questions, candidates = _collect_questions(records), []
    for data_set in data_sets:
        others = _collect_questions(data_set.records)
        # A sweep's studies may share test questions and differ in training. A run that lacks a few is an error.
        is_same_study = questions == others and data_set.title in ("", title)
        if is_same_study if path.is_dir() else 2 * len(questions & others) > len(questions | others):
            candidates.append((questions != others, data_set.title != title, data_set))
    if not candidates:
        data_sets.append(DataSet(title, f"{path} ({title})" if path.is_dir() else str(path), records))
        return data_sets[-1]
    data_set = min(candidates, key=lambda candidate: candidate[:2])[2]
    data_set.title = data_set.title or title
    return data_set


def _collect_questions(records: Sequence[Record]) -> set[tuple[str, str]]:
    return {(record.image_hash, record.question) for record in records}


def _read_sweep(position: int, name: str, directory: Path) -> Iterator[tuple[str, Entry]]:
    # Imported late, as only a sweep needs torch.
    from dci_lightning.sweeps.comparisons import list_models
    from dci_lightning.sweeps.results import read_studies

    entries = [
        (study.plan.title, Entry(position, model, ", ".join(filter(None, [name, study.plan.overlay]))))
        for study in read_studies(directory)
        for _, models in list_models(study)
        for model in models
    ]
    require(entries, f"The sweep {directory} has no finished run.")
    return iter(entries)


def _read_own_predictions(path: Path) -> Predictions | None:
    """Return None unless the file is one of ours, with reference answers."""
    if path.suffix.lower() != ".jsonl":
        return None
    with path.open("rb") as file, suppress(ValueError, AttributeError):
        if json.loads(file.readline()).keys() >= RECORD_FIELDS:
            predictions = read_predictions(path)
            return predictions if all(record.answer for record in predictions.records) else None
    return None


def _read_title(path: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        metrics_path = path.with_name(path.name.replace(PREDICTIONS_NAME, "metrics.json"))
        metrics = json.loads(metrics_path.read_text(encoding="utf-8"))
        return format_title(metrics["data"], metrics["split"])
    return ""


def format_title(data_title: str, split: str) -> str:
    return data_title if split in ("test", "cross_validation") else f"{data_title}: {split}"


def _list_rows(predictions: Predictions) -> list[Row]:
    return [
        Row(
            record.origin,
            {"id": record.id, "question": record.question, "image_hash": record.image_hash}
            | {"prediction": text, "yes_probability": probability},
        )
        for record, text, probability in zip(*predictions, strict=True)
    ]


def _locate_predictions(path: Path) -> Path:
    require(path.exists(), f"{path} does not exist. Give a run, a sweep, a `score` output or a predictions file.")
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


def _merge_records(records: Sequence[Record], other_records: Sequence[Record], sources: str) -> list[Record]:
    """Require the same questions in `other_records`, and add the clusters, groups and findings that only they have."""
    others = {record.id: record for record in other_records}
    require(others.keys() == {record.id for record in records}, f"{sources} have different ids.")
    pairs = [(record, others[record.id]) for record in records]
    for name, get_value in {
        "questions": lambda record: normalize_text(record.question),
        "answers": lambda record: set(map(normalize_text, record.accepted_answers)),
        "choices": lambda record: set(map(normalize_text, record.choices)),
    }.items():
        ids = [quote_cell(record.id) for record, other in pairs if get_value(record) != get_value(other)]
        require(
            not ids,
            f"{sources} have different {name} for {len(ids):,} id(s): {summarize_items(ids)}. "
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
