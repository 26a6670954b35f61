"""Scores of a head's output against a batch's candidate answers."""

from typing import NamedTuple

import torch
from torch import Tensor

# Finite, so that a zero probability times it is zero, and within float16's range.
EXCLUDED_SCORE = -1e4


class CandidateScorer(NamedTuple):
    """Scores a head's output against the candidates. The causal losses share the decoder's, without its gradients."""

    answers: Tensor  # (A, d)
    slots: Tensor  # (B, K, d)
    is_candidate: Tensor  # (B, A + K)

    def score(self, vectors: Tensor) -> Tensor:
        """Map (B, d) to (B, A + K)."""
        return torch.cat([vectors @ self.answers.T, (self.slots * vectors[:, None]).sum(2)], 1).float()

    def restrict(self, scores: Tensor) -> Tensor:
        return scores.where(self.is_candidate, EXCLUDED_SCORE)


def compute_logits(head_output: Tensor, scorer: CandidateScorer | None) -> Tensor:
    """Without a scorer, a head has one output for each training answer."""
    return head_output.float() if scorer is None else scorer.restrict(scorer.score(head_output))
