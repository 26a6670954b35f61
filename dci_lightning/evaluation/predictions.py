"""Writing and reading predictions.jsonl. A file holds all that is needed to score it again."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dci_lightning.data.records import ImageReference, Record
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.result_files import format_jsonl
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.utils.errors import UserError, get_first_line
from dci_lightning.utils.files import compute_hash

PREDICTIONS_NAME = "predictions.jsonl"


class Predictions(NamedTuple):
    """One model's predictions. Each field has one entry for each question."""

    records: list[Record]
    texts: list[str]
    yes_probabilities: list[float | None]

    def compute_scores(self) -> dict[str, Any]:
        """Return every metric, with intervals."""
        return score_predictions(self.records, self.texts, intervals=True, yes_probabilities=self.yes_probabilities)

    def extract_answers(self) -> "Predictions":
        """Return a copy in which each text is reduced to its answer. A text that hedges or negates becomes empty."""
        return self._replace(texts=[extraction.text for extraction in extract_answers(self.records, self.texts)])


def describe_record(record: Record) -> dict[str, Any]:
    """Return the fields of `record` that may reach an output file. The patient is not among them."""
    optional = {
        "question_type": record.question_type,
        "subset": record.subset,
        "alternative_answers": record.alternative_answers,
        "choices": record.choices,
        "metadata": record.metadata,
        "finding": record.finding,
        "is_negated": record.is_negated,
        "image_hashes": [source.file_hash for source in record.references],
    }
    return {
        "id": record.id,
        "image": [str(source.path) for source in record.sources] if record.further_images else str(record.image),
        "image_hash": record.image_hash,
        "question": record.question,
        "answer": record.answer,
        "answer_type": record.answer_type if record.answer else None,
        **{name: value for name, value in optional.items() if value},
    }


def format_predictions(
    records: Sequence[Record], outputs: Iterable[Mapping[str, object]], all_records: Iterable[Record] = ()
) -> str:
    """Return the contents of predictions.jsonl.

    Args:
        records: The questions.
        outputs: For each record, `prediction` and the model's other fields.
        all_records: The records of every split. With them, a cluster has the same name in every fold.
    """
    clusters = get_cluster_names([*records, *all_records])[: len(records)]
    return format_jsonl(
        {**describe_record(record), "cluster": cluster, **output}
        for record, cluster, output in zip(records, clusters, outputs, strict=True)
    )


def hash_scored_rows(records: Iterable[Record]) -> str:
    """Return `scored_rows` of metrics.json, which is equal for two results about the same questions."""
    return compute_hash([(record.image_hash, record.question, record.answer) for record in records])


def read_predictions(path: Path) -> Predictions:
    """Read one of our own predictions.jsonl, of any format. A record's `patient` is its opaque cluster, if any."""
    predictions = Predictions([], [], [])
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                predictions.records.append(_rebuild_record(row, f"{path.name} row {number}"))
                predictions.texts.append(_require_text(row["prediction"] or ""))
                score = row.get("yes_probability")
                predictions.yes_probabilities.append(None if score is None else float(score))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = f"it has no field {error}" if isinstance(error, KeyError) else get_first_line(error)
                raise UserError(f"{path}, line {number} is not a row of {PREDICTIONS_NAME}: {cause}.") from None
    return predictions


def _rebuild_record(row: dict[str, Any], origin: str) -> Record:
    image, *further_images = paths = [*map(Path, row["image"] if isinstance(row["image"], list) else [row["image"]])]
    return Record(
        image=image,
        further_images=tuple(further_images),
        references=tuple(map(ImageReference, paths, map(_require_text, row.get("image_hashes") or ()))),
        origin=origin,
        patient=_require_text(row.get("cluster") or ""),
        metadata={column: _require_text(value) for column, value in (row.get("metadata") or {}).items()},
        alternative_answers=tuple(map(_require_text, row.get("alternative_answers") or ())),
        choices=tuple(map(_require_text, row.get("choices") or ())),
        id=_require_text(row["id"]),
        image_hash=_require_text(row["image_hash"]),
        question=_require_text(row["question"]),
        answer=_require_text(row["answer"]),
        answer_type=_require_text(row["answer_type"] or ""),
        question_type=_require_text(row.get("question_type") or ""),
        subset=_require_text(row.get("subset") or ""),
        finding=_require_text(row.get("finding") or ""),
        is_negated=row.get("is_negated") is True,
    )


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a text field has the type {type(value).__name__}")
    return value
