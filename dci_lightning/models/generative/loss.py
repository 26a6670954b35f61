"""The answers' negative log-likelihood as the estimator adjusts it, and the causal terms."""

import torch
from torch import Tensor, nn

from dci_lightning.models.base.types import AnswerLoss, Batch, Gather, LossTerms
from dci_lightning.models.causal.losses import Consistency, InstrumentConditions, combine_terms
from dci_lightning.models.generative.candidates import compute_remainder
from dci_lightning.models.generative.core import GenerativeCore, GenerativeOutput


class GenerativeLoss(nn.Module):
    def __init__(self, model: GenerativeCore) -> None:
        super().__init__()
        self.settings, self.answers, network = model.settings.loss, model.answers, model.network
        hidden_dim, conditional = model.settings.network.width, self.settings.exclusion_form == "conditional"
        self.consistency = network.backdoor and Consistency(hidden_dim, len(self.answers))
        self.conditions = network.instrument and InstrumentConditions(
            hidden_dim, len(self.answers), network.source_dim, conditional
        )

    def forward(
        self, output: GenerativeOutput, batch: Batch, gather: Gather, answer_loss: AnswerLoss
    ) -> tuple[Tensor, LossTerms]:
        targets = torch.tensor([self.answers.get_index(r.answer) for r in batch.records], device=output.logits.device)
        remainder = compute_remainder(output.logits)

        def get_losses(logits: Tensor) -> Tensor:
            # The texts that were not scored keep their probability. With no offsets the normalizer is then 1, and
            # this is the sum of the answer tokens' cross-entropies.
            return torch.logaddexp(logits.logsumexp(1), remainder) - logits.gather(1, targets[:, None])[:, 0]

        terms = {"loss/answer": answer_loss(output.logits, get_losses)}
        if self.consistency is not None and output.adjustment is not None:
            terms |= self.consistency(output.adjustment.raw, output.adjustment.adjusted, targets, None)
        if self.conditions is not None:
            latents = (output.fused, output.instrument, output.confounder, output.confounder_source)
            with torch.autocast(targets.device.type, enabled=False):
                terms |= self.conditions(*(gather(x) for x in latents if x is not None), gather(targets), None)
        return combine_terms(terms, self.settings)
