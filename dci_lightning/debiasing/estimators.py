"""Estimators of P(A | do(V, Q)): each turns a training batch's logits into its answer loss."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.answers import AnswerVocabulary, is_yes_or_no, normalize_text
from dci_lightning.data.records import Record
from dci_lightning.debiasing.propensities import Propensities
from dci_lightning.debiasing.strata import get_declared_strata
from dci_lightning.utils.plugins import get_subclass

Group = tuple[str, str, str]

GROUP_DRO_STEP_SIZE = 0.01
# One in this many images is held out for retraining the last layer, which takes this share of the steps.
HELD_OUT_IMAGE_INTERVAL = 5
RETRAINING_SHARE = 0.25


class ScoredBatch(NamedTuple):
    """A training batch.

    Attributes:
        logits: (B, columns).
        answers: The texts of the first columns. Any later columns are each record's `choices`.
        get_losses: Maps logits to each question's loss (B,).
        progress: The share of the run's steps that have been taken.
    """

    records: Sequence[Record]
    logits: Tensor
    answers: AnswerVocabulary
    get_losses: Callable[[Tensor], Tensor]
    progress: float


@lru_cache(8)
def _create_vocabulary(texts: tuple[str, ...]) -> AnswerVocabulary:
    return AnswerVocabulary(texts)


@lru_cache(8)
def _find_answer_indices(vocabulary: AnswerVocabulary, columns: AnswerVocabulary) -> np.ndarray:
    return np.array([*map(vocabulary.get_index, columns.texts)])


class Estimator:
    """Ordinary risk minimization. A subclass overrides `adjust_loss`.

    Args:
        training: The training records.
        strata: Each record's stratum, by id. The default is the combination of its `confounders`.
        strength: Scales the correction.
        gather: Concatenates a tensor's rows over the ranks.

    Attributes:
        weights: Each record's inverse-propensity weight, by id.
        state: The tensors that a resumed run must restore.
    """

    def __init__(
        self,
        training: Sequence[Record],
        strata: Mapping[str, str] | None = None,
        strength: float = 1.0,
        gather: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> None:
        self.records, self.strata = {r.id: r for r in training}, strata or get_declared_strata(training)
        self.propensities, self.strength, self.gather = Propensities(training, self.strata), strength, gather
        self.state: dict[str, Tensor] = {}

    @cached_property
    def weights(self) -> dict[str, float]:
        return self.propensities.compute_weights(self.records.values(), is_training=True)

    def compute_loss(self, ids: Sequence[str], logits: Tensor, answers: Sequence[str], progress: float = 0.0) -> Tensor:
        """Return the adjusted cross-entropy of the records with `ids`. `answers` names the columns of `logits`."""
        records, vocabulary = [self.records[identifier] for identifier in ids], _create_vocabulary(tuple(answers))
        targets = torch.tensor([vocabulary.get_index(record.answer) for record in records], device=logits.device)
        get_losses = partial(F.cross_entropy, target=targets, reduction="none")
        return self.adjust_loss(ScoredBatch(records, logits, vocabulary, get_losses, progress))

    def adjust_loss(self, batch: ScoredBatch) -> Tensor:
        return batch.get_losses(batch.logits).mean()

    def trains_only_decoder(self, progress: float) -> bool:
        return False

    def get_weights(self, records: Sequence[Record]) -> Tensor:
        return torch.tensor([self.weights[record.id] for record in records]) ** self.strength


class StratifiedEstimator(Estimator):
    """Adds the confounders' effect to the logits in training only, so the network has no reason to learn it."""

    # Of the strata's effect. All of it is right only for a network that can tell the strata apart.
    offset_share = 1.0

    def adjust_loss(self, batch: ScoredBatch) -> Tensor:
        offsets, vocabulary = np.zeros(batch.logits.shape, np.float32), self.propensities.answers
        indices = _find_answer_indices(vocabulary, batch.answers)
        for row, record in zip(offsets, batch.records, strict=True):
            # The last element is the offset of an unknown answer.
            by_answer = np.pad(self.propensities.compute_offsets(record, self.offset_share), (0, 1))
            slots = [*map(vocabulary.get_index, record.choices)][: len(row) - len(indices)]
            row[: len(indices)], row[len(indices) :][: len(slots)] = by_answer[indices], by_answer[slots]
        return batch.get_losses(batch.logits + self.strength * torch.from_numpy(offsets).to(batch.logits.device)).mean()


class InversePropensityWeighting(Estimator):
    def adjust_loss(self, batch: ScoredBatch) -> Tensor:
        return (self.get_weights(batch.records).to(batch.logits.device) * batch.get_losses(batch.logits)).mean()


class GroupDRO(Estimator):
    """Sagawa et al. (2020). A group is an answer in a stratum, and of one question if that is a confounder."""

    def get_group(self, record: Record) -> Group:
        if record.finding and is_yes_or_no(record.answer):
            return (
                self.strata[record.id],
                str((normalize_text(record.answer) == "yes") != record.is_negated),
                record.finding,
            )
        template = self.propensities.get_template_key(record) if self.propensities.adjusts_question else ""
        return self.strata[record.id], normalize_text(record.answer), template

    @cached_property
    def groups(self) -> tuple[dict[Group, int], Tensor]:
        """Each group's index, and the groups' shares of the training records."""
        sizes = Counter(map(self.get_group, self.records.values()))
        return {group: index for index, group in enumerate(sizes)}, torch.tensor([*sizes.values()]) / sizes.total()

    def adjust_loss(self, batch: ScoredBatch) -> Tensor:
        (groups, shares), device = self.groups, batch.logits.device
        indices = torch.tensor([groups[self.get_group(record)] for record in batch.records])
        # Dividing by a group's share has the same expectation as sampling the groups uniformly.
        losses, indices = batch.get_losses(batch.logits) / shares[indices].to(device), indices.to(device)
        all_losses = self.gather(losses.detach())
        step = GROUP_DRO_STEP_SIZE * self.strength * all_losses / len(all_losses)
        log_weights = self.state.get("log_weights", torch.zeros_like(shares)).to(device)
        self.state["log_weights"] = log_weights.index_add(0, self.gather(indices), step)
        return (self.state["log_weights"].softmax(0)[indices] * losses).mean()


class LastLayerRetraining(Estimator):
    """Kirichenko et al. (2023): train as usual, then retrain only the decoder on balanced, held-out images."""

    def trains_only_decoder(self, progress: float) -> bool:
        return progress >= 1 - RETRAINING_SHARE

    def adjust_loss(self, batch: ScoredBatch) -> Tensor:
        hashes = [record.cluster or record.image_hash for record in batch.records]
        is_held_out = torch.tensor([int(value, 16) % HELD_OUT_IMAGE_INTERVAL == 0 for value in hashes])
        is_retraining = self.trains_only_decoder(batch.progress)
        weights = is_held_out * self.get_weights(batch.records) if is_retraining else ~is_held_out
        return (weights.to(batch.logits.device) * batch.get_losses(batch.logits)).mean()


ESTIMATORS: dict[str, type[Estimator]] = {
    "stratified": StratifiedEstimator,
    "ipw": InversePropensityWeighting,
    "group_dro": GroupDRO,
    "last_layer": LastLayerRetraining,
}


def get_estimator_class(name: str) -> type[Estimator]:
    """`name` is an effective `network.estimator`."""
    return get_subclass(Estimator, name) if "." in name else ESTIMATORS.get(name, Estimator)
