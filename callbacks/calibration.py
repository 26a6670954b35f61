"""Parameters that are fitted on validation data."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from dci_lightning.data.records import Record
from dci_lightning.models.base import ModelOutput, VQAModel

TEMPERATURES = torch.logspace(-1, 3, 33, base=2)
# Questions times answers. Each score is read about fifty times, so a larger validation split is subsampled.
MAX_SCORE_COUNT = 40_000_000


class BufferedBatch(NamedTuple):
    """A batch that is decoded after calibration."""

    output: ModelOutput
    records: Sequence[Record]


class TemperatureScaling(Metric):
    """The softmax temperature that minimizes the Brier score of the top answer.

    The usual criterion, the likelihood, is undefined for answers that do not occur in training.
    """

    brier_scores: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("brier_scores", torch.zeros(len(TEMPERATURES), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, is_accepted: Tensor) -> None:
        is_correct = is_accepted.gather(1, logits.argmax(1, keepdim=True))[:, 0].float()
        confidences = torch.stack([(logits / value).softmax(1).amax(1) for value in TEMPERATURES.tolist()])
        self.brier_scores += ((confidences - is_correct) ** 2).sum(1)

    def compute(self) -> Tensor:
        return TEMPERATURES[int(self.brier_scores.argmin())]


class Calibration:
    """Fits a model's own calibration, and then its temperature."""

    @staticmethod
    def fit_model(model: VQAModel, batches: list[BufferedBatch]) -> dict[str, float]:
        """Return values to log."""
        batches = subsample_batches(batches, len(model.answers))
        values, scaling = model.calibrate(batches), TemperatureScaling().to(model.device)
        for output, records in batches:
            candidates, scores = model.score_candidates(output, records)
            scaling.update(scores, candidates.find_columns([r.accepted_answers for r in records]).to(model.device))
        model.temperature.copy_(scaling.compute())
        return values


def subsample_batches(batches: list[BufferedBatch], answer_count: int) -> list[BufferedBatch]:
    """Return evenly spaced batches with about `MAX_SCORE_COUNT` scores, or all of them if they have fewer."""
    score_count = answer_count * sum(len(batch.records) for batch in batches)
    return batches[:: 1 + score_count // MAX_SCORE_COUNT]
