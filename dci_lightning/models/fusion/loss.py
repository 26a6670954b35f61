"""The fusion model's combined loss (Eq. 13-16)."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.base.types import AnswerLoss, Gather, LossTerms
from dci_lightning.models.causal.losses import Consistency, InstrumentConditions, combine_terms
from dci_lightning.models.causal.regions import compute_box_coverage
from dci_lightning.models.causal.scorer import CandidateScorer
from dci_lightning.models.fusion.batch import LabeledBatch
from dci_lightning.models.fusion.network import DCINetwork, NetworkOutput
from dci_lightning.settings import LossSettings


def compute_localization_loss(attention: Tensor, boxes: Tensor) -> Tensor:
    """The negative log of the share of `attention` (B, heads, 1 + P) in `boxes` (B, R, 4). It is 0 with no box."""
    coverage = compute_box_coverage(boxes, math.isqrt(attention.shape[2] - 1)).amax(1)
    peak = coverage.amax(1, keepdim=True)
    # Squared, so that a patch on a box's edge counts for little.
    shares = (attention.float().mean(1)[:, 1:] * (coverage / peak.clamp(min=1e-12)) ** 2).sum(1)
    return -((shares + 1e-6).log() * (peak[:, 0] > 0)).mean()


class DCILoss(nn.Module):
    def __init__(self, settings: LossSettings, network: DCINetwork) -> None:
        super().__init__()
        hidden_dim, head_dim = network.settings.width, network.decoder.head_dim
        conditional = settings.exclusion_form == "conditional"
        self.consistency = Consistency(hidden_dim, head_dim) if network.settings.backdoor else None
        self.conditions = None
        if network.settings.instrument:
            self.conditions = InstrumentConditions(hidden_dim, head_dim, network.source_dim, conditional)
        self.settings = settings

    def compute_answer_losses(self, logits: Tensor, targets: Tensor, scorer: CandidateScorer | None) -> Tensor:
        """Each question's cross-entropy, with the labels smoothed over its own candidates."""
        log_probabilities = logits.float().log_softmax(1)
        if scorer is None:
            means = log_probabilities.mean(1)
        else:
            means = (log_probabilities * scorer.is_candidate).sum(1) / scorer.is_candidate.sum(1)
        losses = F.nll_loss(log_probabilities, targets, reduction="none")
        return torch.lerp(losses, -means, self.settings.label_smoothing)

    def forward(
        self,
        output: NetworkOutput,
        batch: LabeledBatch,
        gather: Gather = lambda tensor: tensor,
        answer_loss: AnswerLoss = lambda logits, get_losses: get_losses(logits).mean(),
    ) -> tuple[Tensor, LossTerms]:
        """The loss to minimize, and every term. `gather` concatenates over ranks, for bounds on the global batch."""
        scorer, targets, named_boxes = output.scorer, batch.targets, batch.named_boxes
        get_losses = partial(self.compute_answer_losses, targets=targets, scorer=scorer)
        terms = {"loss/answer": answer_loss(output.logits, get_losses)}
        if named_boxes is not None:
            # Only a question about one image has boxes.
            attention = output.patch_attention[..., : 1 + output.patches.shape[1]]
            terms["loss/localization"] = compute_localization_loss(attention, named_boxes)
        if (log_priors := output.log_priors) is not None:
            terms["loss/prior"] = F.nll_loss(log_priors.mean(1), targets)
        if self.consistency is not None:
            terms |= self.consistency(output.raw, output.adjusted, targets, scorer)
        if self.conditions is not None and output.confounder is not None:
            with torch.autocast(targets.device.type, enabled=False):
                latents = gather(torch.stack([output.fused.float(), output.instrument, output.confounder], 1))
                if scorer is not None:
                    scorer = scorer._replace(slots=gather(scorer.slots), is_candidate=gather(scorer.is_candidate))
                terms |= self.conditions(
                    *latents.unbind(1), gather(output.confounder_source.detach().float()), gather(targets), scorer
                )
        return combine_terms(terms, self.settings)
