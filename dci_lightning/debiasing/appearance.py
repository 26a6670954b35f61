"""Whole-image appearance, and the discovery of strata in it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.image_groups import collect_groups, describe_records

COMPONENT_COUNT = 96
FOLD_COUNT = 5
MIN_IMAGE_COUNT = 100
# Only an answer that many different questions share can show an effect that is independent of the question.
MIN_ANSWER_SHARE = 0.05
MIN_TEMPLATE_COUNT = 10
# Below these, appearance predicts the answer too weakly, or too gradually, to be taken for a site.
MIN_EXPLAINED_VARIANCE = 0.1
MIN_SEPARATION = 4.0
REFINEMENT_COUNT = 30


class Appearance(NamedTuple):
    """One row of `features` for each distinct image: its pooled output and mean patch."""

    image_indices: dict[str, int]
    features: Tensor

    @classmethod
    def compute(cls, batches: Iterable[tuple[list[str], Tensor, Tensor]]) -> Self:
        """Each batch has image hashes, pooled outputs and patches."""
        image_hashes, features = [], []
        for hashes, pooled_output, tokens in batches:
            image_hashes += hashes
            features.append(torch.cat([pooled_output, tokens.mean(1)], 1).cpu())
        return cls({key: index for index, key in enumerate(image_hashes)}, torch.cat(features).double())

    @classmethod
    def from_records(cls, model: VQAModel, records: Sequence[Record], with_trend: bool = False) -> Self:
        """One row for each distinct sequence of images in `records`: their mean, and optionally their trend."""
        images, groups = cls.compute(model.iterate_image_features(records)), sorted(collect_groups(records))
        views = describe_records([images.features], records)
        return cls({key: index for index, key in enumerate(groups)}, torch.cat(views[: 1 + with_trend], 1))

    def get_image_indices(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([self.image_indices[record.image_hash] for record in records])


class StratumClassifier(NamedTuple):
    """Two appearances, which a hyperplane in the space of `Appearance.features` separates.

    Attributes:
        explained_variance: The R² with which they predict an answer's residual, given its question.
        separation: The distance between the two, in standard deviations.
    """

    direction: Tensor
    threshold: float
    explained_variance: float
    separation: float

    @property
    def is_confounder(self) -> bool:
        return self.explained_variance >= MIN_EXPLAINED_VARIANCE and self.separation >= MIN_SEPARATION

    def assign_strata(self, appearance: Appearance, records: Sequence[Record]) -> list[str]:
        is_second = appearance.features @ self.direction > self.threshold
        return [f"appearance {1 + value}" for value in is_second[appearance.get_image_indices(records)].tolist()]


def discover_strata(training: Sequence[Record], appearance: Appearance) -> StratumClassifier | None:
    """Find the appearance that best predicts an answer whatever the question is. None if the data cannot show one.

    A site predicts an answer's residual for all questions. So does a finding that most questions ask about.
    """
    residuals = _compute_answer_residuals(training)
    if len(appearance.features) < MIN_IMAGE_COUNT or not residuals.shape[1]:
        return None
    mean, std = appearance.features.mean(0), appearance.features.std(0).clamp(min=1e-6)
    standardized = (appearance.features - mean) / std
    variances, axes = (
        values[..., -min(COMPONENT_COUNT, len(standardized) // 5) :]
        for values in torch.linalg.eigh(standardized.T.cov())
    )
    whitening = axes / variances.clamp(min=1e-6).sqrt()
    components, rows = standardized @ whitening, appearance.get_image_indices(training)

    def fit_ridge(is_used: Tensor) -> Tensor:
        inputs = components[rows[is_used]]
        return torch.linalg.solve(
            inputs.T @ inputs + len(inputs) / 10 * torch.eye(inputs.shape[1]), inputs.T @ residuals[is_used]
        )

    folds, errors = rows % FOLD_COUNT, torch.zeros(residuals.shape[1])
    for fold in range(FOLD_COUNT):
        errors = errors + (
            residuals[folds == fold] - components[rows[folds == fold]] @ fit_ridge(folds != fold)
        ).square().sum(0)
    explained_variance, column = (1 - errors / residuals.square().sum(0).clamp(min=1e-9)).max(0)

    # The regression mixes the site with real evidence. Alternating with 2-means converges on a gap, if one is near.
    direction = fit_ridge(folds >= 0)[:, column]
    threshold = torch.zeros((), dtype=torch.float64)
    for _ in range(REFINEMENT_COUNT):
        is_second = components @ direction > threshold
        if not 1 < is_second.sum() < len(is_second) - 1:
            return None
        first, second = components[~is_second].mean(0), components[is_second].mean(0)
        direction, threshold = second - first, (second - first) @ (first + second) / 2
    # The alternation may have drifted to a gap that says nothing about the answer, such as between modalities.
    correlation = torch.stack([is_second[rows].double(), residuals[:, column]]).corrcoef()[0, 1].nan_to_num()
    explained_variance, scores = explained_variance.minimum(correlation**2), components @ direction
    spread = (scores - torch.where(is_second, second @ direction, first @ direction)).std()
    direction, separation = whitening @ direction / std, float(direction.square().sum() / spread)
    return StratumClassifier(direction, float(threshold + mean @ direction), float(explained_variance), separation)


def _compute_answer_residuals(training: Sequence[Record]) -> Tensor:
    """For each widespread answer (N, *), its indicator minus its frequency in the question's other records."""
    pairs = [(normalize_text(record.question), normalize_text(record.answer)) for record in training]
    pair_counts, question_counts = Counter(pairs), Counter(question for question, _ in pairs)
    answer_counts, template_counts = (
        Counter(answer for _, answer in pairs),
        Counter(answer for _, answer in pair_counts),
    )
    columns = []
    for answer, count in answer_counts.items():
        if count >= MIN_ANSWER_SHARE * len(pairs) and template_counts[answer] >= MIN_TEMPLATE_COUNT:
            indicators = np.array([other == answer for _, other in pairs], float)
            counts, totals = np.array([(pair_counts[q, answer], question_counts[q]) for q, _ in pairs]).T
            residuals = indicators - (counts - indicators + count / len(pairs)) / totals
            columns.append(residuals - residuals.mean())
    return torch.from_numpy(np.array(columns).reshape(len(columns), len(pairs)).T)
