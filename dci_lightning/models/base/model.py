"""`VQAModel`: a subclass implements `prepare_inputs` and `forward`, and every other method has a default."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.data.records import Record, Splits
from dci_lightning.data.source import Collator
from dci_lightning.imaging.loading import ImageSource
from dci_lightning.imaging.volumes import ImageSources
from dci_lightning.models.base.answers import Answer, decode_answers, mark_abstention
from dci_lightning.models.base.candidates import Candidates, ClassifierCandidates
from dci_lightning.models.base.novelty import NoveltyDetector
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.base.readout import YesNoReadout
from dci_lightning.models.base.summary import TrainingSummary
from dci_lightning.models.base.types import (
    AnswerLoss,
    Batch,
    Gather,
    ImageFeatures,
    LossTerms,
    ModelContext,
    ModelOutput,
)
from dci_lightning.settings import Settings
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.plugins import get_subclass

log = logging.getLogger(__name__)

EncoderState = Literal["frozen", "partly frozen", "trainable"]


class AnswerObjective(nn.Module):
    """The answer's cross-entropy, as the estimator adjusts it."""

    def __init__(self, answers: AnswerVocabulary) -> None:
        super().__init__()
        self.answers = answers

    def forward(
        self, output: ModelOutput, batch: Batch, gather: Gather, answer_loss: AnswerLoss
    ) -> tuple[Tensor, LossTerms]:
        targets = torch.tensor([self.answers.get_index(r.answer) for r in batch.records], device=output.logits.device)
        loss = answer_loss(output.logits.float(), partial(F.cross_entropy, target=targets, reduction="none"))
        return loss, {"loss/answer": loss, "loss/total": loss}


class VQAModel(nn.Module):
    """A model that scores candidate answers. A subclass's constructor takes the context and `model.init_args`.

    Attributes:
        encoder_states: By modality, for the features that `iterate_image_features` and `encode_texts` give, if any.
        heatmap_method: The name of the method of `compute_heatmaps`. Empty if the model has none.
        calibration_keys: The prefixes of the state that is fitted on validation data, which a refit copies.
        takes_several_images: If true, `prepare_inputs` gets a tuple of images for each question.
        generates_answers: If true, an answer may be any text.
    """

    temperature: Tensor
    image_novelty: NoveltyDetector
    question_novelty: NoveltyDetector
    image_size = 224
    concepts: Sequence[str] = ()
    heatmap_method = ""
    takes_several_images = False
    generates_answers = False
    calibration_keys: tuple[str, ...] = ("temperature", "readout.blend", "readout.offsets")

    def __init__(self, context: ModelContext) -> None:
        super().__init__()
        self.settings, self.answers, self.summary = context
        self.encoder_states: dict[str, EncoderState] = {}
        self.register_buffer("temperature", torch.ones(()))
        self.readout = YesNoReadout()

    @property
    def device(self) -> torch.device:
        return self.temperature.device

    # Construction and storage. `encoders` are a user's instances, which only the fusion model takes.

    @classmethod
    def from_records(cls, settings: Settings, training: Sequence[Record], *encoders: Any) -> Self:
        answers = AnswerVocabulary.from_training(record.answer for record in training)
        return cls(ModelContext(settings, answers, TrainingSummary.from_training(training)), **settings.init_args or {})

    @classmethod
    def from_config(cls, config: dict[str, Any], *encoders: Any) -> Self:
        context = ModelContext.from_config(config)
        return cls(context, **context.settings.init_args or {})

    @classmethod
    def from_pretrained_config(
        cls, config: dict[str, Any], settings: Settings, training: Sequence[Record], *encoders: Any
    ) -> Self:
        """An untrained model for `training`, into which the weights of the model with `config` can be transferred."""
        return cls.from_records(settings, training, *encoders)

    def select_transferred_weights(
        self, config: dict[str, Any], weights: dict[str, Tensor], state: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return the entries to replace in the LightningModule's `state`, given a checkpoint's contents."""
        require(
            config["answers"] == self.answers.texts, f"{type(self).__name__} is fine-tuned only on its own answers."
        )
        return {key: weights[key] for key in state.keys() & weights.keys() if not key.startswith("model.readout.")}

    def get_config(self) -> dict[str, Any]:
        """Everything but the weights, as JSON values."""
        return {"settings": asdict(self.settings), "answers": self.answers.texts, "summary": asdict(self.summary)}

    @classmethod
    def find_weight_files(cls, settings: Settings) -> dict[str, list[Path]]:
        """By setting, the local files that `from_records` reads. A sweep reruns when they change."""
        return {}

    @classmethod
    def list_deferred_imports(cls, settings: Settings) -> list[str]:
        """The modules that `from_records` imports. A sweep imports them once for all its runs."""
        return []

    @classmethod
    def remove_private_state(
        cls, config: dict[str, Any], weights: dict[str, Tensor], training: Sequence[Record] | None, model: Self | None
    ) -> None:
        """For an export, remove in place what is from few patients. The last two arguments may be unavailable."""
        summary = TrainingSummary.from_dict(config["summary"])
        if summary.vocabulary is not None:
            config["summary"]["vocabulary"] = asdict(summary.vocabulary.remove_rare_entries())

    # Batches.

    def require_image_count(self, image_count: int, subject: str = "the question") -> None:
        if image_count > 1 and not (self.takes_several_images and self.summary.max_image_count > 1):
            cause = "was trained on" if self.takes_several_images else "has takes_several_images false, and so takes"
            raise UserError(
                f"{type(self).__name__} {cause} one image for each question, but {subject} has {image_count} "
                "(a volume counts as its slices)."
            )

    def check_image_counts(self, records: Iterable[Record]) -> None:
        """Refuse the numbers of images that the model cannot take, and warn of those that training did not have."""
        for image_count, record in {record.image_count: record for record in records}.items():
            self.require_image_count(image_count, subject := record.origin or record.id)
            if problem := self.summary.find_image_count_problem(image_count):
                log.warning(f"{problem} Its answers to such questions, as in {subject}, are unreliable.")

    def prepare_inputs(self, images: Sequence[Any], questions: Sequence[str]) -> Any:
        """Return the argument of `forward`, with tensors on the CPU. `images` has one entry for each question."""
        raise NotImplementedError

    def collate(self, records: Sequence[Record], images: Sequence[ImageSources] | Tensor | None = None) -> Any:
        """Return a `Batch`. `images`, with an image or a tuple of them for each record, replace the records' files."""
        groups = self.list_images(records, images)
        sources = groups if self.takes_several_images else [image for (image,) in groups]
        return Batch(self.prepare_inputs(sources, [record.question for record in records]), records)

    def list_images(
        self, records: Sequence[Record], images: Sequence[ImageSources] | Tensor | None
    ) -> list[tuple[ImageSource, ...]]:
        """Return each record's images, given the arguments of `collate`."""
        entries = [[image.path for image in record.images] for record in records] if images is None else images
        groups: list[Any] = [tuple(entry) if isinstance(entry, list | tuple) else (entry,) for entry in entries]
        self.require_image_count(max(map(len, groups)))
        return groups

    def create_collator(self, records: Sequence[Record], augment: bool = False) -> Collator:
        """Return a picklable function that collates any of `records`. It may fill a cache first."""
        return self.collate

    # Training.

    def require_capacity(self, splits: Splits) -> None:
        """Refuse data that is too large, before any work is done on it."""

    def create_objective(self) -> nn.Module:
        """Return the loss, with any parameters that only training needs."""
        return AnswerObjective(self.answers)

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """`encoders` are trained at `encoder_lr`, and last-layer retraining trains only `decoder`."""
        *_, last_layer = (module for module in self.modules() if list(module.parameters(recurse=False)))
        return {"encoders": [], "decoder": list(last_layer.parameters())}

    def prepare_training(self, collator: Any, seed: int) -> None:
        """Fit the state that comes from the training data, unless a checkpoint supplied it."""

    def update_dictionaries(self, batch: Any, output: Any, gather: Gather, has_stepped: bool) -> Tensor | None:
        """Called after each batch. Return the number of regions assigned to each prototype, if they were updated."""
        return None

    def get_prototypes(self) -> Tensor:
        return torch.empty(0, 0)

    def call_with_static_shapes(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        """Pad `inputs` to one of a few shapes, as each is captured as a CUDA graph, and unpad the output."""
        return function(inputs)

    def calibrate(self, batches: Sequence[tuple[ModelOutput, Sequence[Record]]]) -> dict[str, float]:
        """Fit on validation batches, before the temperature is. Return values to log."""
        return {}

    def draw_figures(self, collator: Any, samples: Sequence[tuple[Any, Any]], rows: slice) -> dict[str, np.ndarray]:
        """By TensorBoard tag, RGB pictures of the training data, and of `rows` of the validation `samples`."""
        return {}

    # Features, for the modalities in `encoder_states`. They are computed in evaluation mode and in float32.

    def iterate_image_features(self, records: Sequence[Record], limit: int | None = None) -> Iterator[ImageFeatures]:
        """Yield the first `limit` distinct images' features, in the order of their hashes."""
        raise NotImplementedError

    def encode_images(self, images: Sequence[ImageSource]) -> Tensor:
        """Return the pooled outputs."""
        raise NotImplementedError

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the pooled outputs."""
        raise NotImplementedError

    def get_image_normalizers(self) -> Sequence[Any]:
        """Return an `erasure.Normalizer` for the pooled outputs and one for the patches, or none."""
        return ()

    # Inference.

    def infer(self, inputs: Any) -> Any:
        """Run in float32, so that an answer depends on neither the hardware nor the rest of the batch."""
        with use_float32(self.device):
            return self(inputs)

    def decode(self, output: ModelOutput) -> Tensor:
        """Return the logits under the current calibration. Those in `output` may have been dropped."""
        return output.logits

    def get_candidates(self, records: Sequence[Record], output: ModelOutput | None = None) -> Candidates:
        """Only a model that `generates_answers` requires `output`."""
        return ClassifierCandidates(self.answers, [record.choices for record in records])

    def score_candidates(self, output: ModelOutput, records: Sequence[Record]) -> tuple[Candidates, Tensor]:
        """Return the candidates, and their scores before the temperature."""
        with use_float32(self.device):
            candidates = self.get_candidates(records, output)
            scores = candidates.select(self.decode(output))
            if not len(self.readout.blend):
                return candidates, scores
            margins = candidates.compute_margins(scores)
            adjusted = self.readout(margins.nan_to_num(0, 0, 0), output.image_scores, [r.question for r in records])
            return candidates, candidates.replace_margins(scores, adjusted)

    @torch.no_grad()
    def predict_answers(self, output: ModelOutput, records: Sequence[Record]) -> list[Answer]:
        """An answer that should be withheld is marked as `abstained`, and still has its text."""
        answers = decode_answers(*self.score_candidates(output, records), self.temperature)
        novelties = [[torch.nan] * 2] * len(records) if output.novelty is None else output.novelty.tolist()
        return [
            mark_abstention(answer._replace(id=record.id or None), record, self.summary, novelty)
            for answer, record, novelty in zip(answers, records, novelties, strict=True)
        ]

    def compute_heatmaps(self, batch: Any) -> tuple[Any, Tensor]:
        """Return the output, and for each question a heat map from 0 to 1: (B, side, side), or (B, N, side, side)."""
        return self.infer(batch.inputs), torch.zeros(
            len(batch.records), max(r.image_count for r in batch.records), 1, 1
        )

    def get_dictionary_attention(self, output: Any) -> tuple[list[float], list[float]]:
        """Return the first question's attention on each prototype, and on each of `concepts`."""
        return [], []


def get_model_class(settings: Settings) -> type[VQAModel]:
    if settings.generative.model is not None:
        return resolve_name("dci_lightning.models.generative.model:GenerativeDCI")
    if settings.class_path is None:
        return resolve_name("dci_lightning.models.fusion.model:DCI")
    return get_subclass(VQAModel, settings.class_path)
