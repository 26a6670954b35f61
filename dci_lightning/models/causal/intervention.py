"""The intervention, a post-hoc logit adjustment: subtract `strength * P(answer | question, context)`.

One prior is conditioned on the question alone, and one on the question and the image's context. A context is a cluster
of image-corner features, which show the site and the scanner, and little of the patient.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.causal.scorer import CandidateScorer, compute_logits
from dci_lightning.settings import NetworkSettings

PRIOR_HIDDEN_DIM = 256


def adjust_logits(logits: Tensor, priors: Tensor, strengths: Tensor) -> Tensor:
    """Logits (B, A), minus each prior (B, priors, A) times its strength.

    Subtracting the logarithm, as Eq. 4 reads, would also raise the answers that are implausible for the question.
    """
    return logits - (strengths[:, None] * priors).sum(1)


class Intervention(nn.Module):
    strengths: Tensor

    def __init__(self, question_dim: int, patch_dim: int, head_dim: int, settings: NetworkSettings) -> None:
        super().__init__()
        context_count = settings.contexts
        self.contexts = Dictionary(context_count, patch_dim)
        self.question, self.answer = (
            nn.Linear(question_dim, PRIOR_HIDDEN_DIM),
            nn.Linear(PRIOR_HIDDEN_DIM, head_dim),
        )
        # One gate for no context, then one for each. Their shared mean lets a rare context learn from the others.
        self.gates = nn.Parameter(1 + torch.randn(1 + context_count, PRIOR_HIDDEN_DIM))
        # Set from validation data after each epoch. Until then, a fixed strength applies to the last prior.
        self.register_buffer("strengths", torch.zeros(2 if context_count else 1))
        self.strengths[-1] = settings.intervention_strength or 0

    def assign_contexts(self, backgrounds: Tensor) -> Tensor:
        """One-hot (I, contexts), from features (I, patch_dim)."""
        if not len(self.contexts):
            return backgrounds[:, :0]
        # Not FAISS, whose search can't be captured in a CUDA graph.
        return F.one_hot(torch.cdist(backgrounds, self.contexts()).argmin(1), len(self.contexts)).float()

    def forward(self, question: Tensor, context: Tensor, scorer: CandidateScorer | None = None) -> Tensor:
        """Log P(a|q) and log P(a|q, context), (B, priors, A). No gradient reaches the inputs."""
        gates = [self.gates[0].expand(len(question), -1), context @ self.gates[1:]][: len(self.strengths)]
        hidden = F.gelu(self.question(question.detach()))[:, None] * torch.stack(gates, 1)
        return torch.stack([compute_logits(output, scorer) for output in self.answer(hidden).unbind(1)], 1).log_softmax(
            2
        )
