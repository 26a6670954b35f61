"""The inputs and outputs of a `VQAModel`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.data.records import Record
from dci_lightning.models.base.summary import TrainingSummary
from dci_lightning.settings import Settings

MAX_ERASED_DIRECTIONS = 16
DESCRIPTOR_GRID_SIDE = 4

LossTerms = dict[str, Tensor]
# Concatenates a tensor's rows over the ranks.
Gather = Callable[[Tensor], Tensor]
# Maps the logits, and a function from logits to each question's loss, to the batch's loss.
AnswerLoss = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]


class ModelContext(NamedTuple):
    """What every model is built from, in training and from a checkpoint."""

    settings: Settings
    answers: AnswerVocabulary
    summary: TrainingSummary

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelContext":
        settings, summary = Settings.from_dict(config["settings"]), TrainingSummary.from_dict(config["summary"])
        return cls(settings, AnswerVocabulary(config["answers"]), summary)


class Batch(NamedTuple):
    """`forward` gets only `inputs`, and so no label. A model's own NamedTuple may have further fields."""

    inputs: Any
    records: Sequence[Record]


class ModelOutput(NamedTuple):
    """The result of `forward` for B questions. A model's own NamedTuple may have further fields."""

    logits: Tensor  # over the training answers (B, A), followed by any slots of `Candidates`
    fused: Tensor | None = None  # X (B, d), which the audit probes like the next two
    instrument: Tensor | None = None  # I (B, d)
    confounder: Tensor | None = None  # C (B, d)
    novelty: Tensor | None = None  # of the image and the question (B, 2)
    decoder_inputs: Any = None  # if set, evaluation keeps them in place of the logits, for `VQAModel.decode`
    image_scores: Tensor | None = None  # from `YesNoReadout.score_images` (B, r), if it has a probe


class ImageFeatures(NamedTuple):
    """A vision encoder's output for I distinct images."""

    image_hashes: list[str]
    pooled_output: Tensor  # (I, pooled_dim)
    tokens: Tensor  # the patches of a square grid (I, P, token_dim)

    def pool_patches(self, max_side: int) -> Tensor:
        """Return the patches, averaged over a grid of at most `max_side` × `max_side`."""
        side = math.isqrt(self.tokens.shape[1])
        feature_map = self.tokens.float().mT.unflatten(2, (side, side))
        return F.adaptive_avg_pool2d(feature_map, min(side, max_side)).flatten(2).mT

    def compute_descriptors(self) -> list[Tensor]:
        """Return the pooled output, and the mean, maximum and standard deviation over a coarse grid."""
        patches = self.pool_patches(DESCRIPTOR_GRID_SIDE)
        deviations = (patches.var(1, correction=0) + 1e-8).sqrt()
        return [self.pooled_output.float(), patches.mean(1), patches.amax(1), deviations]


class LossTerm(nn.Module):
    """A term for `loss.extra_terms`. Its `forward` maps a `ModelOutput` and the batch's records to a scalar."""

    def __init__(self, model: nn.Module) -> None:
        """`model` gives the dimensions of any parameters, which are trained and stored with it."""
        super().__init__()
