"""Records as the categorical variables that the audit's tests condition on."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import QUESTION_CONFOUNDER, Record
from dci_lightning.datamodules.readers.metadata import MISSING_VALUE
from dci_lightning.evaluation.clusters import get_cluster_names

OPPOSITES = {"yes": "no", "no": "yes"}


class Rows(NamedTuple):
    """Each sequence has one entry for each record.

    Attributes:
        tasks: The finding, which all its wordings share, or else the question.
        questions: The question's text and choices.
        labels: The true answer, from `get_label`.
        clusters: The cluster's index.
        columns: The values of each group or confounder column.
    """

    tasks: Sequence[str]
    questions: Sequence[Hashable]
    labels: Sequence[str]
    clusters: np.ndarray
    columns: dict[str, Sequence[str]]

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> Self:
        texts = {question: normalize_text(question) for question in {record.question for record in records}}
        return cls(
            [record.finding or texts[record.question] for record in records],
            [(texts[record.question], record.choices) for record in records],
            [get_label(record, record.answer) for record in records],
            encode_categories(get_cluster_names(records))[1],
            collect_columns(records),
        )


def collect_columns(records: Sequence[Record]) -> dict[str, Sequence[str]]:
    rows = [record.metadata | record.confounders for record in records]
    names = dict.fromkeys(name for row in rows for name in row if name != QUESTION_CONFOUNDER)
    return {name: [row.get(name, MISSING_VALUE) for row in rows] for name in names}


def get_label(record: Record, answer: str) -> str:
    """Return the normalized `answer`. For a negated question, yes and no are swapped, so that yes means present."""
    text = normalize_text(answer)
    return OPPOSITES.get(text, text) if record.is_negated else text


def encode_categories[Value: Hashable](values: Iterable[Value]) -> tuple[dict[Value, int], np.ndarray]:
    """Return an index for each distinct value, and the index of each of `values`."""
    indices: dict[Value, int] = {}
    return indices, np.array([indices.setdefault(value, len(indices)) for value in values], int)
