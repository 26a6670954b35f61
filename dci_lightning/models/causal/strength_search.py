"""Selection of the intervention's prior and strength on validation data."""

import torch
from torch import Tensor
from torchmetrics import Metric

from dci_lightning.models.base.candidates import Candidates
from dci_lightning.models.causal.intervention import adjust_logits

STRENGTHS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
ACCURACY_TOLERANCE = 0.005


class StrengthSearch(Metric):
    """Selects the prior to subtract, and its strength. With a `fixed_strength`, it selects only the prior.

    Validation data from the training distribution rewards the most frequent answers. Among the settings within
    `ACCURACY_TOLERANCE` of the best accuracy, this therefore takes the one that is best on improbable answers.
    """

    grid: Tensor
    correct_counts: Tensor
    weighted_counts: Tensor
    question_count: Tensor

    def __init__(self, prior_count: int, fixed_strength: float | None) -> None:
        super().__init__()
        strengths = STRENGTHS if fixed_strength is None else (fixed_strength,)
        self.register_buffer("grid", torch.cat([strength * torch.eye(prior_count) for strength in strengths]))
        for name in ("correct_counts", "weighted_counts"):
            self.add_state(name, torch.zeros(len(self.grid), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("question_count", torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, logits: Tensor, log_priors: Tensor, candidates: Candidates, is_accepted: Tensor) -> None:
        all_priors = log_priors.exp()
        adjusted = (candidates.select(adjust_logits(logits, all_priors, strengths)) for strengths in self.grid)
        predictions = torch.stack([scores.argmax(1) for scores in adjusted], 1)
        is_correct = is_accepted.gather(1, predictions)
        priors = candidates.select(log_priors[:, -1]).gather(1, predictions).exp()
        self.correct_counts += is_correct.sum(0)
        self.weighted_counts += (is_correct * (1 - priors)).sum(0)
        self.question_count += len(logits)

    def compute(self) -> Tensor:
        is_below_tolerance = self.correct_counts < self.correct_counts.max() - ACCURACY_TOLERANCE * self.question_count
        return self.grid[self.weighted_counts.masked_fill(is_below_tolerance, -1).argmax()]
