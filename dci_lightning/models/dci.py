"""The complete model: encoders, network and answer vocabulary."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from dci_lightning.data.records import Record
from dci_lightning.models import encoders
from dci_lightning.models.batch import EncoderOutput, ImageInputs, ModelInputs
from dci_lightning.models.causal.concepts import find_frequent_concepts
from dci_lightning.models.decoders import Candidates
from dci_lightning.models.encoders.base import TextEncoder, VisionEncoder
from dci_lightning.models.lexicon import Lexicon
from dci_lightning.models.network import DCINetwork, NetworkOutput
from dci_lightning.models.novelty import NoveltyDetector
from dci_lightning.models.precision import use_float32
from dci_lightning.models.summary import TrainingSummary
from dci_lightning.settings import Settings
from dci_lightning.utils.errors import require


class DCI(nn.Module):
    temperature: Tensor

    def __init__(
        self,
        settings: Settings,
        vision: VisionEncoder,
        text: TextEncoder,
        lexicon: Lexicon,
        concepts: list[str],
        summary: TrainingSummary,
    ) -> None:
        super().__init__()
        self.settings, self.lexicon, self.answers, self.concepts = settings, lexicon, lexicon.answers, concepts
        self.vision, self.text, self.summary = vision, text, summary
        for modality, encoder in (("vision", vision), ("text", text)):
            encoder.infer_output_dimensions()
            if layer_count := getattr(settings.encoders, setting := f"trainable_{modality}_layers"):
                encoder.freeze_lower_layers(layer_count, setting)
            elif getattr(settings.encoders, f"freeze_{modality}"):
                encoder.freeze()
        self.network = DCINetwork(settings.network, vision, text, lexicon, len(concepts))
        self.image_novelty, self.question_novelty = NoveltyDetector(vision.pooled_dim), NoveltyDetector(text.pooled_dim)
        # Fitted on validation data after each epoch.
        self.register_buffer("temperature", torch.ones(()))
        # Trained weights depend on the statistics that they were trained with, so those are fitted only once.
        self.needs_feature_statistics = True
        self.register_load_state_dict_post_hook(DCI._keep_feature_statistics)
        self.train()

    def _keep_feature_statistics(self, *_: object) -> None:
        self.needs_feature_statistics = False

    @classmethod
    def from_records(
        cls,
        settings: Settings,
        training: Sequence[Record],
        vision: VisionEncoder | None = None,
        text: TextEncoder | None = None,
    ) -> Self:
        """An untrained model with the answers and concepts of `training`. Encoders not given come from `settings`."""
        questions = [record.question for record in training]
        concepts = []
        if settings.network.backdoor and settings.network.textual_dictionary != "none":
            concepts = find_frequent_concepts(questions, settings.network.concepts)
            require(concepts, "The training questions name no concept. Set --model.network.textual_dictionary none.")
        vision = encoders.load_vision(settings.encoders) if vision is None else vision
        text = encoders.load_text(settings.encoders, questions) if text is None else text
        return cls(
            settings,
            vision,
            text,
            Lexicon.from_training(settings.network, training),
            concepts,
            TrainingSummary.from_training(training),
        )

    def get_config(self) -> dict[str, Any]:
        """Everything but the weights, as JSON values."""
        return {
            "settings": asdict(self.settings),
            "vision": self.vision.config,
            "text": self.text.config,
            **self.lexicon.get_config(),
            "concepts": self.concepts,
            "summary": asdict(self.summary),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], vision: VisionEncoder | None = None, text: TextEncoder | None = None
    ) -> Self:
        vision, text = encoders.rebuild_encoders(config["vision"], config["text"], vision, text)
        settings = Settings.from_dict(config["settings"])
        return cls(
            settings,
            vision,
            text,
            Lexicon.from_config(config),
            config["concepts"],
            TrainingSummary.from_dict(config["summary"]),
        )

    def encode_images(self, images: ImageInputs) -> EncoderOutput:
        return images if isinstance(images, EncoderOutput) else self.vision(images)

    def forward(self, inputs: ModelInputs) -> NetworkOutput:
        questions = inputs.questions
        if not isinstance(questions, EncoderOutput):
            questions = self.text(questions, inputs.question_mask)
        output = self.network(images := self.encode_images(inputs.images), questions, inputs)
        if self.training:
            return output
        image_novelty = self.image_novelty(images.pooled_output)[inputs.image_indices]
        question_novelty = self.question_novelty(questions.pooled_output)[inputs.question_indices]
        return output._replace(novelty=torch.stack([image_novelty, question_novelty], 1))

    def infer(self, inputs: ModelInputs) -> NetworkOutput:
        """Run in float32, so that an answer depends on neither the hardware nor the rest of the batch."""
        with use_float32(inputs.image_indices.device):
            return self(inputs)

    def get_candidates(self, records: Sequence[Record]) -> Candidates:
        return self.network.decoder.get_candidates([r.question for r in records], [r.choices for r in records])

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(-1)
