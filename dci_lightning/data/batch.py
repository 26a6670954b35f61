"""The batch that a DataModule yields by default."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from dci_lightning.data.records import Record


class VQABatch(NamedTuple):
    """B questions. Every field has one entry for each.

    Attributes:
        images: uint8 RGB pixels (B, 3, H, W).
        questions: The question texts.
        answers: The target answers. Empty strings where they are unknown.
        ids: The record identifiers.
        metadata: `choices`, `alternative_answers` and each of the DataModule's `group_columns`.
    """

    images: Tensor
    questions: list[str]
    answers: list[str]
    ids: list[str]
    metadata: dict[str, list[Any]]

    def create_records(self) -> list[Record]:
        """The records have no image file and no answer type."""
        records = [
            Record(identifier, Path(), question, answer, answer_type="")
            for identifier, question, answer in zip(self.ids, self.questions, self.answers, strict=True)
        ]
        for name in self.metadata.keys() & {"choices", "alternative_answers"}:
            for record, texts in zip(records, self.metadata[name], strict=True):
                setattr(record, name, tuple(texts))
        return records
