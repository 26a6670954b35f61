"""Conversion of scores to answers, shared by `ask`, `predict` and `test`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.data.vocabulary import find_abstention_reason
from dci_lightning.models.base.candidates import Candidates
from dci_lightning.models.base.summary import TrainingSummary

ALTERNATIVE_COUNT = 4
UNKNOWN_NOVELTY_REASON = "This checkpoint cannot tell whether an image or a question is like its training data."
NO_VOCABULARY_REASON = "This checkpoint cannot tell whether it was trained on the question's words."


class Alternative(NamedTuple):
    answer: str
    confidence: float


class Answer(NamedTuple):
    """The model's answer to one question.

    Attributes:
        confidence: From 0 to 1, calibrated on validation data.
        alternatives: The next most probable answers.
        yes_probability: P(yes) given that the answer is yes or no. None unless both are candidates.
        id: The record's identifier, if the question came from a data set.
        abstained: Whether the question's wording or the image is unlike the training data. None if it cannot tell.
        reason: Why the model abstained, or that it cannot tell.
    """

    answer: str
    confidence: float
    alternatives: list[Alternative]
    yes_probability: float | None = None
    id: str | None = None
    abstained: bool | None = None
    reason: str | None = None

    def withhold_if_abstained(self) -> "Answer":
        """After abstaining, the answer is empty, so that no program can mistake it for a prediction."""
        return (
            self._replace(answer="", confidence=0.0, alternatives=[], yes_probability=None) if self.abstained else self
        )

    def to_dict(self) -> dict[str, object]:
        alternatives = [alternative._asdict() for alternative in self.alternatives]
        return {
            "answer": self.answer,
            "confidence": self.confidence,
            "alternatives": alternatives,
            "abstained": self.abstained,
            "reason": self.reason,
        }


def decode_answers(candidates: Candidates, logits: Tensor, temperature: Tensor) -> list[Answer]:
    """`logits` are those of `candidates.select`."""
    ranking = candidates.rank(logits, 1 + ALTERNATIVE_COUNT)
    confidences = (logits / temperature).softmax(1).gather(1, ranking)
    margins = (candidates.compute_margins(logits) / temperature).double()
    yes_probabilities = margins.sigmoid().where(margins.isfinite(), torch.nan)
    answers = []
    for row, (columns, probabilities, yes_probability) in enumerate(
        zip(ranking.tolist(), confidences.tolist(), yes_probabilities.tolist(), strict=True)
    ):
        best, *others = (
            Alternative(text, round(probability, 6))
            for column, probability in zip(columns, probabilities, strict=True)
            if (text := candidates.get_text(row, column)) is not None
        )
        answers.append(Answer(*best, others, None if math.isnan(yes_probability) else yes_probability))
    return answers


def mark_abstention(answer: Answer, record: Record, summary: TrainingSummary, novelty: Sequence[float]) -> Answer:
    """Add the reasons from the image's and the question's `novelty`, its wording and its number of images."""
    answer, vocabulary = _mark_novelty(answer, *novelty), summary.vocabulary
    reason = summary.find_image_count_problem(record.image_count)
    if reason := reason or find_abstention_reason(vocabulary, record.question, answer.answer, bool(record.choices)):
        return answer._replace(abstained=True, reason=f"{reason} {answer.reason}" if answer.abstained else reason)
    return answer._replace(reason=NO_VOCABULARY_REASON) if vocabulary is None and not answer.reason else answer


def _mark_novelty(answer: Answer, image_novelty: float, question_novelty: float) -> Answer:
    names = [name for name, value in (("image", image_novelty), ("question", question_novelty)) if value > 1]
    if names:
        verb = "are" if len(names) > 1 else "is"
        return answer._replace(abstained=True, reason=f"The {' and the '.join(names)} {verb} unlike the training data.")
    if math.isnan(image_novelty + question_novelty):
        return answer._replace(reason=UNKNOWN_NOVELTY_REASON)
    return answer._replace(abstained=False)
