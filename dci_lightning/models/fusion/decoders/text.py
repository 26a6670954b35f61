"""A decoder that scores an answer's text, so that answers share the evidence for their common words."""

import torch
from torch import Tensor, nn

from dci_lightning.models.causal.scorer import CandidateScorer
from dci_lightning.models.fusion.batch import CandidateInputs
from dci_lightning.models.fusion.lexicon import Lexicon
from dci_lightning.models.fusion.terms import TermEmbedding, TermVectors

# The gates must reach several nats within a short run.
GATE_SCALE = 3.0


class TextDecoder(nn.Module):
    """An answer's embedding is the TF-IDF-weighted sum of its terms'. Gates raise those that the question names."""

    answer_indices: Tensor
    answer_weights: Tensor
    answer_offsets: Tensor

    def __init__(self, input_dim: int, lexicon: Lexicon, dropout: float) -> None:
        super().__init__()
        self.head_dim = input_dim
        self.dropout, self.gates = nn.Dropout(dropout), nn.Linear(input_dim, 2)
        self.terms = TermEmbedding(len(lexicon.answer_terms or ()), input_dim, std=0.5 * input_dim**-0.5)
        # Stored without padding, which is most of each row.
        indices, weights = lexicon.vectorize_answers(lexicon.answers.texts)
        counts = (is_term := weights > 0).sum(1)
        tensors = {"indices": indices[is_term], "weights": weights[is_term], "offsets": counts.cumsum(0) - counts}
        for name, tensor in tensors.items():
            self.register_buffer(f"answer_{name}", tensor, persistent=False)

    def decode(self, purified: Tensor, inputs: CandidateInputs | None) -> tuple[Tensor, CandidateScorer]:
        """Return the logits (B, A + K), and the scorer for the other heads."""
        assert inputs is not None
        answers = self.terms(TermVectors(self.answer_indices, self.answer_weights), self.answer_offsets)
        is_candidate = torch.cat([~inputs.has_choices[:, None].expand(-1, len(answers)), inputs.slot_mask], 1)
        scorer, purified = CandidateScorer(answers, self.terms(inputs.slots), is_candidate), self.dropout(purified)
        gates = GATE_SCALE * self.gates(purified).float()
        # The last column collects the padding.
        is_named = gates.new_zeros(*gates.shape, is_candidate.shape[1] + 1).scatter_(2, inputs.named_columns, 1.0)
        logits = scorer.restrict(scorer.score(purified) + (gates[:, :, None] * is_named[:, :, :-1]).sum(1))
        return logits, CandidateScorer(*(tensor.detach() for tensor in scorer))
