"""Parameters that are fitted on validation data: the logit adjustment's strengths, and the temperature."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torchmetrics import Metric

from dci_lightning.callbacks.evaluator import BufferedBatch, Evaluator
from dci_lightning.callbacks.task import get_task
from dci_lightning.models.causal.intervention import adjust_logits
from dci_lightning.models.dci import DCI
from dci_lightning.models.decoders import Candidates
from dci_lightning.models.precision import use_float32

STRENGTHS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
ACCURACY_TOLERANCE = 0.005
TEMPERATURES = torch.logspace(-1, 3, 33, base=2)
# Questions times answers. Each score is read about fifty times, so a larger validation split is subsampled.
MAX_SCORE_COUNT = 40_000_000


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


class Calibration(Callback):
    """During `fit`, calibrates on the first validation loader's batches. It must precede `evaluator`."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking:
            return
        model, device = get_task(pl_module).model, pl_module.device
        network, batches = model.network, subsample_batches(self.evaluator.batches[0], len(model.answers))
        with use_float32(device):
            if (intervention := network.intervention) is not None:
                search = StrengthSearch(len(intervention.strengths), network.settings.intervention_strength).to(device)
                for batch in batches:
                    logits, log_priors, _ = network.decode(batch.decoder_inputs, adjust=False)
                    assert log_priors is not None
                    search.update(logits, log_priors, *_label_candidates(model, batch))
                intervention.strengths.copy_(search.compute())
                names = ("intervention/question", "intervention/context")
                pl_module.log_dict(dict(zip(names, intervention.strengths.tolist(), strict=False)), sync_dist=True)
            scaling = TemperatureScaling().to(device)
            for batch in batches:
                candidates, is_accepted = _label_candidates(model, batch)
                scaling.update(candidates.select(network.decode(batch.decoder_inputs)[0]), is_accepted)
            model.temperature.copy_(scaling.compute())


def subsample_batches(batches: list[BufferedBatch], answer_count: int) -> list[BufferedBatch]:
    """Return evenly spaced batches with about `MAX_SCORE_COUNT` scores, or all of them if they have fewer."""
    score_count = answer_count * sum(len(batch.records) for batch in batches)
    return batches[:: 1 + score_count // MAX_SCORE_COUNT]


def _label_candidates(model: DCI, batch: BufferedBatch) -> tuple[Candidates, Tensor]:
    """Return the batch's candidates, and a mask of those that are accepted answers."""
    candidates = model.get_candidates(batch.records)
    is_accepted = candidates.find_columns([record.accepted_answers for record in batch.records])
    return candidates, is_accepted.to(batch.decoder_inputs.purified.device)
