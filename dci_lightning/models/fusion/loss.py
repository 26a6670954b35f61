"""The combined loss (Eq. 13-16), with the networks that only training needs."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.base.types import AnswerLoss, Gather, LossTerms
from dci_lightning.models.causal.bounds import CategoricalClub, GaussianClub, InfoNCE
from dci_lightning.models.causal.instrument import build_mlp, standardize
from dci_lightning.models.causal.regions import compute_box_coverage
from dci_lightning.models.causal.scorer import CandidateScorer, compute_logits
from dci_lightning.models.fusion.batch import LabeledBatch
from dci_lightning.models.fusion.network import DCINetwork, NetworkOutput
from dci_lightning.settings import LossSettings


class Consistency(nn.Module):
    """Eq. 15. p_do learns the answer from the adjusted features, and is distilled into the raw features' head."""

    def __init__(self, hidden_dim: int, head_dim: int) -> None:
        super().__init__()
        self.causal_head = build_mlp(2 * hidden_dim, hidden_dim, head_dim)
        self.raw_head = build_mlp(2 * hidden_dim, hidden_dim, head_dim)

    def forward(self, raw: Tensor, adjusted: Tensor, targets: Tensor, scorer: CandidateScorer | None) -> LossTerms:
        causal = compute_logits(self.causal_head(adjusted), scorer).log_softmax(1)
        raw = compute_logits(self.raw_head(raw), scorer).log_softmax(1)
        return {
            "loss/do_answer": F.nll_loss(causal, targets),
            "loss/consistency": F.kl_div(raw, causal.detach(), reduction="batchmean", log_target=True),
        }


class InstrumentConditions(nn.Module):
    """Eq. 11-12, and the reconstruction loss that keeps C informative."""

    def __init__(self, hidden_dim: int, head_dim: int, source_dim: int, conditional: bool) -> None:
        super().__init__()
        self.relevance = InfoNCE(hidden_dim, hidden_dim, hidden_dim // 2)
        self.independence = GaussianClub(hidden_dim, hidden_dim, hidden_dim)
        self.exclusion = CategoricalClub(hidden_dim, head_dim, condition_dim=hidden_dim if conditional else 0)
        self.from_instrument, self.from_confounder = (
            nn.Linear(hidden_dim, source_dim),
            nn.Linear(hidden_dim, source_dim),
        )

    def forward(
        self,
        fused: Tensor,
        instrument: Tensor,
        confounder: Tensor,
        source: Tensor,
        targets: Tensor,
        scorer: CandidateScorer | None,
    ) -> LossTerms:
        # X is a fixed target for I, so it is detached.
        fused = standardize(fused.detach())
        relevance = self.relevance(instrument, fused)
        # C is standardized over the batch, so that it can't meet the bound by becoming constant.
        variance = confounder.var(0, correction=0)
        confounder = (confounder - confounder.mean(0)) * (variance + 1e-4).rsqrt()
        independence = self.independence(instrument, confounder)
        exclusion = self.exclusion(instrument, targets, fused, scorer)
        # As in two-stage regression, the confounder is the part of its source that I leaves unexplained.
        # That residual is standardized, or the reconstruction target would vanish as I learned to explain it.
        residual = standardize(source.detach()) - self.from_instrument(instrument.detach())
        unexplained = standardize(residual.detach() - residual.detach().mean(0))
        return {
            "loss/relevance": math.log(len(targets)) - relevance,
            # Mutual information is non-negative: a negative bound only exploits an outdated q.
            # L_IC is per coordinate of C, like the reconstruction loss that it opposes.
            "loss/independence": independence.bound.relu() / confounder.shape[1],
            "loss/exclusion": exclusion.bound.relu(),
            "loss/reconstruction": F.mse_loss(self.from_confounder(confounder), unexplained),
            "loss/estimators": independence.fit_loss + exclusion.fit_loss + residual.square().mean(),
            "information/I_X": relevance,
            "information/I_C": independence.bound,
            "information/I_A": exclusion.bound,
            "spread/I": instrument.detach().std(0, correction=0).mean(),
            "spread/C": variance.detach().sqrt().mean(),
        }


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
        self.label_smoothing = settings.label_smoothing
        self.weights = {
            "loss/answer": 1.0,
            "loss/relevance": settings.relevance,
            "loss/independence": settings.independence,
            "loss/exclusion": settings.exclusion,
            "loss/consistency": settings.consistency,
            "loss/do_answer": settings.consistency,
            "loss/reconstruction": settings.reconstruction,
            "loss/localization": settings.localization,
        }

    def compute_answer_losses(self, logits: Tensor, targets: Tensor, scorer: CandidateScorer | None) -> Tensor:
        """Each question's cross-entropy, with the labels smoothed over its own candidates."""
        log_probabilities = logits.float().log_softmax(1)
        if scorer is None:
            means = log_probabilities.mean(1)
        else:
            means = (log_probabilities * scorer.is_candidate).sum(1) / scorer.is_candidate.sum(1)
        return torch.lerp(F.nll_loss(log_probabilities, targets, reduction="none"), -means, self.label_smoothing)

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
        total = torch.stack([weight * terms[name] for name, weight in self.weights.items() if name in terms]).sum()
        # These two terms train only their own networks, so they are not part of Eq. 16.
        return total + terms.get("loss/estimators", 0.0) + terms.get("loss/prior", 0.0), {**terms, "loss/total": total}
