"""A closed-form estimate of each yes/no question's log-odds, with the confounder's effect partialled out.

A network that memorizes a few hundred images ignores its offsets and weights. Kernel ridge regression cannot: it
explains each label by a function of the question and the image, plus one of the question and the stratum, and only
the first is kept.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.answers import is_yes_or_no, normalize_text
from dci_lightning.data.patients import get_patient_key
from dci_lightning.data.records import Record
from dci_lightning.data.words import extract_question_terms
from dci_lightning.models.base import ImageFeatures
from dci_lightning.models.base.image_groups import describe_records
from dci_lightning.models.base.readout import interpolate_questions

# For each finding, and for all other questions together. Time is cubic in it, and a network no longer memorizes more.
MIN_ROW_COUNT, MAX_ROW_COUNT = 50, 2500
MAX_RANK = 128
FOLD_COUNT = 5
RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# The few images at their label's unusual site make the loss noisy, so the ridges' solutions are averaged by their
# posterior, under a log-normal prior with this median.
PRIOR_RIDGE, PRIOR_LOG_DEVIATION = 5.0, 0.8
# How much of all findings' mean function each one borrows.
SHARINGS = (0.0, 0.5, 1.0, 2.0)
# The prior variance of a stratum's effect, relative to the image's.
STRATUM_VARIANCE = 10.0
SCALES = torch.logspace(-3, 5, 97, base=2)
UNSEEN_SCORE = 4.0


class Probe(NamedTuple):
    """The tensors of `YesNoReadout`."""

    image_weights: Tensor
    question_weights: Tensor


def get_task_name(record: Record) -> str:
    """All wordings of a finding are one task."""
    return f"={record.finding}" if record.finding else normalize_text(record.question)


def get_label_signs(records: Sequence[Record]) -> Tensor:
    """1 where the finding is present, or else where the answer is yes, and -1 otherwise."""
    return torch.tensor([1.0 if (normalize_text(r.answer) == "yes") != r.is_negated else -1.0 for r in records])


def balance_findings(records: Sequence[Record], weights: Mapping[str, float]) -> Tensor:
    """Return the records' weights, with a mean of 1, scaled so that a finding's two labels have the same total."""
    keys = list(zip((record.finding for record in records), get_label_signs(records).tolist(), strict=True))
    values, totals = [weights.get(record.id, 1.0) for record in records], defaultdict[tuple[str, float], float](float)
    for key, value in zip(keys, values, strict=True):
        totals[key] += value
    factors = [(1 + totals[name, -sign] / totals[name, sign]) / 2 if name else 1 for name, sign in keys]
    return (balanced := torch.tensor(values) * torch.tensor(factors)) / balanced.mean()


def select_rows(training: Sequence[Record]) -> list[Record]:
    """The yes/no records, or those of a sample of the images. It is empty if they are too few."""
    by_finding = defaultdict(list)
    for record in sorted(training, key=lambda record: record.image_hash):
        if is_yes_or_no(record.answer):
            by_finding[record.finding].append(record)
    rows = [record for finding in sorted(by_finding) for record in by_finding[finding][:MAX_ROW_COUNT]]
    return rows if len(rows) >= MIN_ROW_COUNT and len(set(map(get_patient_key, rows))) >= 2 * FOLD_COUNT else []


@torch.no_grad()
def fit_probe(
    rows: Sequence[Record], strata: Mapping[str, str], weights: Mapping[str, float], features: Iterable[ImageFeatures]
) -> Probe:
    """Fit on `select_rows`' records, whose images' `features` are in the order of their hashes.

    `strata` and the inverse-propensity `weights` are by record id.
    """
    views = [torch.cat(view) for view in zip(*(batch.compute_descriptors() for batch in features), strict=True)]
    views = describe_records(views, rows)
    # Each view contributes equally to the kernel, whose diagonal is about 1, and 1 more for the intercept.
    scale = torch.cat(
        [v.std(0).clamp(min=0.01 * v.std(0).mean() + 1e-6) * (len(views) * v.shape[1]) ** 0.5 for v in views]
    )
    mean = (descriptors := torch.cat(views, 1)).mean(0)
    regression = _Regression(rows, strata, weights, F.pad((descriptors - mean) / scale, (0, 1), value=1.0))
    task_weights, tasks = regression.select_task_weights(), regression.tasks
    # The frequent questions determine the directions that are kept.
    basis = torch.linalg.svd(task_weights * tasks.bincount()[:, None].sqrt(), full_matrices=False).Vh[:MAX_RANK].T
    slopes = basis[:-1] / scale[:, None]
    wordings = {r.question: (task, -1 if r.is_negated else 1) for r, task in zip(rows, tasks.tolist(), strict=True)}
    wording_tasks, polarities = torch.tensor([*wordings.values()], device=tasks.device).T
    return Probe(
        torch.cat([slopes, basis[-1:] - mean @ slopes]),
        interpolate_questions([*wordings], (task_weights @ basis)[wording_tasks] * polarities[:, None]),
    )


class _Regression:
    """A task is a finding, or any other question. Its weights map a row of `images` to its log-odds."""

    def __init__(
        self, rows: Sequence[Record], strata: Mapping[str, str], weights: Mapping[str, float], images: Tensor
    ) -> None:
        def encode(values: Iterable[str]) -> Tensor:
            return torch.from_numpy(np.unique([*values], return_inverse=True)[1]).to(images.device)

        self.images, self.image_indices = images, encode(record.image_hash for record in rows)
        self.tasks, self.blocks = encode(map(get_task_name, rows)), encode(record.finding for record in rows)
        task_names = sorted(set(map(get_task_name, rows)))
        self.similarities = _compute_similarities(task_names).to(images)
        self.is_finding = torch.zeros(len(task_names), dtype=torch.bool, device=images.device)
        self.is_finding[self.tasks[[bool(record.finding) for record in rows]]] = True
        self.signs, self.row_weights = get_label_signs(rows).to(images), balance_findings(rows, weights).to(images)
        self.effects = F.one_hot(encode(strata[record.id] for record in rows)).to(images) * STRATUM_VARIANCE**0.5
        self.folds = encode(get_patient_key(record) for record in rows) % FOLD_COUNT

    def _solve(self, is_used: Tensor, ridges: Sequence[float]) -> Tensor:
        """Return the task weights (ridges, tasks, dim). Each block of the kernel is solved alone."""
        task_weights = self.images.new_zeros(len(ridges), len(self.similarities), self.images.shape[1])
        for block in self.blocks[is_used].unique():
            indices = (is_used & (self.blocks == block)).nonzero()[:, 0]
            images, tasks, targets = self.images[self.image_indices[indices]], self.tasks[indices], self.signs[indices]
            if self.is_finding[tasks[0]]:
                targets = (targets - targets.mean()) / targets.std(correction=0).clamp(min=0.1)
            # Centered, so that without them the prediction is for an average stratum.
            effects = self.effects[indices] - self.effects[indices].mean(0)
            kernel = (images @ images.T + effects @ effects.T) * self.similarities[tasks][:, tasks]
            identity = torch.eye(len(kernel), device=kernel.device)
            for values, ridge in zip(task_weights, ridges, strict=True):
                coefficients = torch.cholesky_solve(targets[:, None], torch.linalg.cholesky(kernel + ridge * identity))
                members = tasks.unique()
                values[members] = (self.similarities[members][:, tasks] * coefficients.T) @ images
        return task_weights

    def _calibrate(self, fold_weights: Tensor) -> tuple[float, Tensor, Tensor]:
        """Return the held-out patients' weighted log loss, and the scale and the findings' thresholds that give it."""
        scores, is_positive = torch.zeros_like(self.signs), (self.signs > 0).long()
        for fold, task_weights in enumerate(fold_weights):
            is_held_out = self.folds == fold
            scores[is_held_out] = (self.images @ task_weights.T)[self.image_indices, self.tasks][is_held_out]
        sums, totals = (
            scores.new_zeros(len(self.is_finding), 2).index_put_((self.tasks, is_positive), values, accumulate=True)
            for values in (scores * self.row_weights, self.row_weights)
        )
        # A finding that training has with only one label gets a threshold beyond every score.
        means = (sums / totals).where(totals > 0, torch.tensor([-UNSEEN_SCORE, UNSEEN_SCORE]).to(sums))
        thresholds, scales = means.mean(1) * self.is_finding, SCALES.to(scores)
        margins = scales[:, None] * (scores - thresholds[self.tasks]) * self.signs
        loss, index = (F.softplus(-margins) @ self.row_weights).min(0)
        return float(loss), scales[index], thresholds

    def select_task_weights(self) -> Tensor:
        def share(task_weights: Tensor, sharing: float) -> Tensor:
            mean = task_weights[..., self.is_finding, :].sum(-2, keepdim=True) / self.is_finding.sum().clamp(min=1)
            return task_weights + sharing * self.is_finding[:, None] * mean

        by_ridge = torch.stack([self._solve(self.folds != fold, RIDGES) for fold in range(FOLD_COUNT)], 1)
        losses, scales, _ = zip(*map(self._calibrate, by_ridge), strict=True)
        # Per effective row: the weights have a mean of 1.
        log_posterior = -torch.tensor(losses) / float(self.row_weights.square().mean())
        log_posterior -= (torch.tensor(RIDGES) / PRIOR_RIDGE).log().square() / (2 * PRIOR_LOG_DEVIATION**2)
        shares = log_posterior.softmax(0).to(by_ridge) * torch.stack(scales)
        fold_weights = torch.einsum("r,rftd->ftd", shares, by_ridge)
        by_sharing = {sharing: self._calibrate(share(fold_weights, sharing)) for sharing in SHARINGS}
        sharing = min(SHARINGS if self.is_finding.sum() > 1 else [0.0], key=lambda value: by_sharing[value][0])
        solutions = self._solve(self.folds >= 0, RIDGES)
        task_weights, (_, scale, thresholds) = (
            share(torch.einsum("r,rtd->td", shares, solutions), sharing),
            by_sharing[sharing],
        )
        task_weights[:, -1] -= thresholds
        return scale * task_weights


def _compute_similarities(task_names: Sequence[str]) -> Tensor:
    """The cosine of the questions' TF-IDF vectors. A finding is one term."""
    documents = [{name} if name.startswith("=") else {name, *extract_question_terms(name)} for name in task_names]
    counts = Counter(term for terms in documents for term in terms)
    columns = {term: index for index, term in enumerate(sorted(term for term in counts if counts[term] > 1))}
    vectors = torch.zeros(len(documents), len(columns))
    for vector, terms in zip(vectors, documents, strict=True):
        weights = {term: 1 + np.log(len(documents) / counts[term]) for term in sorted(terms)}
        shared = [term for term in weights if term in columns]
        vector[[columns[t] for t in shared]] = torch.tensor([weights[t] for t in shared]).float() / np.linalg.norm(
            [*weights.values()]
        )
    return (vectors @ vectors.T).fill_diagonal_(1)
