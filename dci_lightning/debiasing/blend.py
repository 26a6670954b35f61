"""What validation data decides about a yes/no answer: the probe's share, and each finding's operating point."""

from collections.abc import Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.records import Record
from dci_lightning.debiasing.probe import balance_findings, get_label_signs
from dci_lightning.models.base.readout import YesNoReadout, interpolate_questions

# The prior means of the network's and the probe's coefficients, and their and the operating points' deviations.
# The probe alone is already calibrated, by cross-validation on more data than the validation split has.
NETWORK_PRIOR = (1.0, 0.0), (1e-6, 1e-6, 2.0)
PROBE_PRIOR = (0.0, 1.0), (1e-6, 0.2, 0.2)
BLEND_PRIOR = (0.0, 0.5), (1.0, 0.5, 1.0)
# The network must gain this many nats divided by the effective sample size, and one more. On a few dozen effective
# questions, one of its many epochs beats the probe by chance.
BLEND_GAIN_SCALE = 350.0
NEWTON_STEP_COUNT = 30


def fit_blend(
    readout: YesNoReadout,
    margins: Tensor,
    records: Sequence[Record],
    weights: Mapping[str, float],
    wordings: Mapping[str, Record],
) -> None:
    """Minimize the log loss, weighted so that neither the strata nor a finding's prevalence predict the label.

    Args:
        readout: Receives the result.
        margins: `YesNoReadout.stack_margins` of the yes/no validation `records`.
        records: Those records.
        weights: Their inverse-propensity weights, by id. A missing one is 1.
        wordings: A training record for each yes/no question text.
    """
    labels = set(zip((record.finding for record in records), get_label_signs(records).tolist(), strict=True))
    # A finding with one label would only push its operating point, and the blend, toward that label.
    is_used = [not r.finding or {(r.finding, -1), (r.finding, 1)} <= labels for r in records]
    if not any(is_used):
        return
    margins, records = margins[is_used], [*compress(records, is_used)]
    findings = sorted({record.finding for record in wordings.values()} - {""})

    def encode_findings(rows: Sequence[Record]) -> Tensor:
        signs = [[(r.finding == finding) * (-1.0 if r.is_negated else 1.0) for finding in findings] for r in rows]
        return torch.tensor(signs, dtype=torch.float64)

    signs = get_label_signs(records) * torch.tensor([-1 if record.is_negated else 1 for record in records])
    inputs = torch.cat([margins.double(), encode_findings(records)], 1) * signs[:, None]
    row_weights = balance_findings(records, weights).double()
    # They then sum to the effective sample size, which is what the priors are weighed against.
    row_weights *= row_weights.sum() / row_weights.square().sum()
    loss, parameters = _fit_logistic(inputs, row_weights, *(PROBE_PRIOR if readout.has_probe else NETWORK_PRIOR))
    if readout.has_probe:
        blend_loss, blend_parameters = _fit_logistic(inputs, row_weights, *BLEND_PRIOR)
        if blend_loss < loss - 1 - BLEND_GAIN_SCALE / float(row_weights.sum()) and blend_parameters[0] > 0:
            parameters = blend_parameters
    readout.set_tensors(blend=parameters[:2].round(decimals=4))
    if findings:
        offsets = encode_findings([*wordings.values()]) @ parameters[2:]
        readout.set_tensors(offsets=interpolate_questions([*wordings], offsets))


def _fit_logistic(
    inputs: Tensor, weights: Tensor, means: Sequence[float], deviations: Sequence[float]
) -> tuple[float, Tensor]:
    """Return the log loss and the posterior mode. `inputs` are multiplied by their labels' signs."""
    offset_count = inputs.shape[1] - len(means)
    parameters = prior = F.pad(inputs.new_tensor(means), (0, offset_count))
    precision = inputs.new_tensor([*deviations[:-1], *[deviations[-1]] * offset_count]) ** -2
    for _ in range(NEWTON_STEP_COUNT):
        margins = inputs @ parameters
        gradient = precision * (parameters - prior) - inputs.T @ (weights * (-margins).sigmoid())
        # This curvature bounds the loss from above (Jaakkola and Jordan, 2000), so no step overshoots.
        curvature = weights * (margins / 2).tanh().div(2 * margins).nan_to_num(0.25)
        parameters = parameters - torch.linalg.solve(inputs.T * curvature @ inputs + precision.diag(), gradient)
    return float(F.softplus(-inputs @ parameters) @ weights), parameters
