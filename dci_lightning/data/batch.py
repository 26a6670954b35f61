"""The batch that a DataModule yields by default."""

from typing import Any, NamedTuple

from torch import Tensor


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
