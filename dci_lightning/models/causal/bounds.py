"""The three mutual-information estimates (Eq. 11-12), in nats.

A CLUB estimator returns a bound and a fit loss. The bound's gradient reaches only the inputs, and the fit loss's only
the variational distribution q, so one optimizer serves both.
"""

import math
from typing import NamedTuple

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from dci_lightning.models.causal.instrument import build_mlp
from dci_lightning.models.causal.scorer import CandidateScorer, compute_logits

MAX_LOG_VARIANCE = 3.0


class Estimate(NamedTuple):
    bound: Tensor
    fit_loss: Tensor


def _forward_with_split_gradients(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The network's output with detached parameters, and with detached inputs."""
    parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}
    return functional_call(network, parameters, inputs), network(inputs.detach())


class InfoNCE(nn.Module):
    """A lower bound on I(x;y), which can't exceed the log of the batch size."""

    def __init__(self, x_dim: int, y_dim: int, hidden_dim: int, temperature: float = 0.1) -> None:
        super().__init__()
        self.x_projection, self.y_projection = nn.Linear(x_dim, hidden_dim), nn.Linear(y_dim, hidden_dim)
        self.temperature = temperature

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        scores = F.normalize(self.x_projection(x)) @ F.normalize(self.y_projection(y)).T / self.temperature
        return math.log(len(x)) + scores.log_softmax(1).diagonal().mean()


class GaussianClub(nn.Module):
    """An upper bound on I(x;y), with a diagonal Gaussian q(y|x)."""

    def __init__(self, x_dim: int, y_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.q = build_mlp(x_dim, hidden_dim, 2 * y_dim)

    def forward(self, x: Tensor, y: Tensor) -> Estimate:
        bound_output, fit_output = _forward_with_split_gradients(self.q, x)
        mean, log_variance = self.parse_gaussian(bound_output)
        # The mean over j of (y_j - mean_i)² needs only the batch's moments, not the N×N pairs.
        negative_error = y.var(0, correction=0) + (y.mean(0) - mean) ** 2
        bound = ((negative_error - (y - mean) ** 2) / (2 * log_variance.exp())).sum(1).mean()
        mean, log_variance = self.parse_gaussian(fit_output)
        return Estimate(bound, ((y.detach() - mean) ** 2 / log_variance.exp() + log_variance).mean() / 2)

    @staticmethod
    def parse_gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the bounded log-variance."""
        mean, unbounded = output.chunk(2, 1)
        return mean, MAX_LOG_VARIANCE * (unbounded / MAX_LOG_VARIANCE).tanh()


class CategoricalClub(nn.Module):
    """An upper bound on I(x;a) for a class a, or on I(x;a|z) when `condition_dim` is set.

    Negative samples follow the batch's answer frequencies, or q(a|z) in the conditional form.
    """

    def __init__(self, x_dim: int, head_dim: int, condition_dim: int = 0) -> None:
        super().__init__()
        self.q = nn.Linear(x_dim, head_dim)
        self.q_given = nn.Linear(condition_dim, head_dim) if condition_dim else None
        nn.init.zeros_(self.q.weight)

    def forward(self, x: Tensor, targets: Tensor, condition: Tensor, scorer: CandidateScorer | None = None) -> Estimate:
        bound_output, fit_output = _forward_with_split_gradients(self.q, x)
        scores = bound_output if scorer is None else scorer.score(bound_output)
        one_hot_targets = F.one_hot(targets, scores.shape[1]).to(scores)
        if self.q_given is None:
            fit_loss = F.cross_entropy(compute_logits(fit_output, scorer), targets)
            negative_probabilities = one_hot_targets.mean(0)
        else:
            # q(a|x,z) corrects q(a|z). The bound scores that correction alone: what x adds to z.
            condition_output = self.q_given(condition.detach())
            log_probabilities = compute_logits(condition_output, scorer).log_softmax(1)
            joint_logits = compute_logits(condition_output.detach() + fit_output, scorer)
            fit_loss = F.nll_loss(log_probabilities, targets) + F.cross_entropy(joint_logits, targets)
            negative_probabilities = log_probabilities.detach().exp()
        return Estimate(((one_hot_targets - negative_probabilities) * scores).sum(1).mean(), fit_loss)
