"""Parameters that are fitted on validation data."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from dci_lightning.callbacks.task import gather_from_ranks
from dci_lightning.data.answers import is_yes_or_no
from dci_lightning.data.records import Record
from dci_lightning.debiasing.blend import fit_blend
from dci_lightning.models.base import ModelOutput, VQAModel
from dci_lightning.models.base.precision import use_float32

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

    def update(self, logits: Tensor, is_accepted: Tensor, top_columns: Tensor) -> None:
        """`top_columns` (B, 1) are the answers given."""
        confidences = torch.stack([(logits / t).softmax(1).gather(1, top_columns) for t in TEMPERATURES.tolist()])
        self.brier_scores += ((confidences - is_accepted.gather(1, top_columns).float()) ** 2).sum((1, 2))

    def compute(self) -> Tensor:
        return TEMPERATURES[int(self.brier_scores.argmin())]


class Calibration:
    """Fits a model's own calibration, its yes/no readout and its temperature, each of which depends on those before."""

    def __init__(self, training: Sequence[Record]) -> None:
        self.wordings = {record.question: record for record in training if is_yes_or_no(record.answer)}
        self.has_findings = any(record.finding for record in self.wordings.values())

    def fit_model(
        self, trainer: Trainer, model: VQAModel, batches: list[BufferedBatch], weights: Mapping[str, float]
    ) -> dict[str, float]:
        """`weights` are the records' inverse propensities. Return values to log."""
        batches = subsample_batches(batches, len(model.answers))
        values, scaling = model.calibrate(batches), TemperatureScaling().to(model.device)
        if model.readout.has_probe or self.has_findings:
            values |= self._fit_readout(trainer, model, batches, weights)
        for output, records in batches:
            candidates, scores = model.score_candidates(output, records)
            is_accepted = candidates.find_columns([record.accepted_answers for record in records])
            scaling.update(scores, is_accepted.to(model.device), candidates.rank(scores, 1))
        model.temperature.copy_(scaling.compute())
        return values

    def _fit_readout(
        self, trainer: Trainer, model: VQAModel, batches: list[BufferedBatch], weights: Mapping[str, float]
    ) -> dict[str, float]:
        rows = {}
        with use_float32(model.device):
            for output, records in batches:
                candidates = model.get_candidates(records, output)
                margins = candidates.compute_margins(candidates.select(model.decode(output)))
                pairs = model.readout.stack_margins(margins, output.image_scores, [r.question for r in records])
                for record, pair in zip(records, pairs.tolist(), strict=True):
                    if is_yes_or_no(record.answer) and math.isfinite(sum(pair)):
                        rows[record.id] = record, pair
            if not (rows := {key: row for part in gather_from_ranks(trainer, rows) for key, row in part.items()}):
                return {}
            scored, values = zip(*(rows[key] for key in sorted(rows)), strict=True)
            fit_blend(model.readout, torch.tensor(values), scored, weights, self.wordings)
        names = ("readout/network", "readout/probe") if model.readout.has_probe else ()
        return dict(zip(names, model.readout.blend.tolist(), strict=False))


def subsample_batches(batches: list[BufferedBatch], answer_count: int) -> list[BufferedBatch]:
    """Return evenly spaced batches with about `MAX_SCORE_COUNT` scores, or all of them if they have fewer."""
    score_count = answer_count * sum(len(batch.records) for batch in batches)
    return batches[:: 1 + score_count // MAX_SCORE_COUNT]
