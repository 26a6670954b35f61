"""The causal terms of Eq. 16, with the networks that only training needs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.base.types import LossTerms
from dci_lightning.models.causal.bounds import CategoricalClub, GaussianClub, InfoNCE
from dci_lightning.models.causal.instrument import build_mlp, standardize
from dci_lightning.models.causal.scorer import CandidateScorer, compute_logits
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


def combine_terms(terms: LossTerms, settings: LossSettings) -> tuple[Tensor, LossTerms]:
    """Return the loss to minimize, and `terms` with their weighted total."""
    weights = {
        "loss/answer": 1.0,
        "loss/relevance": settings.relevance,
        "loss/independence": settings.independence,
        "loss/exclusion": settings.exclusion,
        "loss/consistency": settings.consistency,
        "loss/do_answer": settings.consistency,
        "loss/reconstruction": settings.reconstruction,
        "loss/localization": settings.localization,
    }
    total = torch.stack([weight * terms[name] for name, weight in weights.items() if name in terms]).sum()
    # These two terms train only their own networks, so they are not part of Eq. 16.
    return total + terms.get("loss/estimators", 0.0) + terms.get("loss/prior", 0.0), {**terms, "loss/total": total}
