"""The fusion model's weights, configuration and forward pass."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.models import encoders
from dci_lightning.models.base import ImageFeatures, ModelContext, ModelOutput, VQAModel
from dci_lightning.models.base.candidates import Candidates
from dci_lightning.models.base.image_groups import describe_groups
from dci_lightning.models.base.model import EncoderState
from dci_lightning.models.base.novelty import NoveltyDetector
from dci_lightning.models.base.summary import TrainingSummary
from dci_lightning.models.causal.concepts import select_concepts
from dci_lightning.models.encoders.base import TextEncoder, VisionEncoder
from dci_lightning.models.fusion.batch import EncoderOutput, ImageInputs, ModelInputs
from dci_lightning.models.fusion.lexicon import Lexicon
from dci_lightning.models.fusion.network import DCINetwork, NetworkOutput
from dci_lightning.settings import Settings

ATTENTION, GRAD_CAM = "Attention", "Grad-CAM"


class FusionCore(VQAModel):
    takes_several_images = True
    calibration_keys = (
        *VQAModel.calibration_keys,
        *("network.intervention.strengths", "image_novelty.threshold", "question_novelty.threshold"),
    )

    def __init__(
        self,
        settings: Settings,
        vision: VisionEncoder,
        text: TextEncoder,
        lexicon: Lexicon,
        concepts: list[str],
        summary: TrainingSummary,
    ) -> None:
        super().__init__(ModelContext(settings, lexicon.answers, summary))
        self.vision, self.text, self.lexicon, self.concepts = vision, text, lexicon, concepts
        for modality, encoder in (("vision", vision), ("text", text)):
            encoder.infer_output_dimensions()
            if layer_count := getattr(settings.encoders, setting := f"trainable_{modality}_layers"):
                encoder.freeze_lower_layers(layer_count, setting)
            elif getattr(settings.encoders, f"freeze_{modality}"):
                encoder.freeze()
            state: EncoderState = "frozen" if encoder.frozen else "partly frozen" if layer_count else "trainable"
            self.encoder_states[modality] = state
        self.image_size = vision.image_size
        self.heatmap_method = ATTENTION if summary.has_boxes and settings.loss.localization else GRAD_CAM
        self.network = DCINetwork(settings.network, vision, text, lexicon, len(concepts), summary.max_image_count)
        self.image_novelty, self.question_novelty = NoveltyDetector(vision.pooled_dim), NoveltyDetector(text.pooled_dim)
        # Trained weights depend on the statistics that they were trained with, so those are fitted only once.
        self.needs_feature_statistics = True
        self.register_load_state_dict_post_hook(FusionCore._keep_feature_statistics)
        self.train()

    def _keep_feature_statistics(self, *_: object) -> None:
        self.needs_feature_statistics = False

    @classmethod
    def from_records(cls, settings: Settings, training: Sequence[Record], *instances: Any) -> Self:
        """An untrained model with the answers and concepts of `training`. Encoders not given come from `settings`."""
        vision, text = instances or (None, None)
        questions = [record.question for record in training]
        concepts = select_concepts(questions, settings.network)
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

    @classmethod
    def from_pretrained_config(
        cls, config: dict[str, Any], settings: Settings, training: Sequence[Record], *instances: Any
    ) -> Self:
        return cls.from_records(
            settings, training, *encoders.rebuild_encoders(config["vision"], config["text"], *instances)
        )

    def get_config(self) -> dict[str, Any]:
        own_config = {"vision": self.vision.config, "text": self.text.config, "concepts": self.concepts}
        return super().get_config() | self.lexicon.get_config() | own_config

    @classmethod
    def from_config(cls, config: dict[str, Any], *instances: Any) -> Self:
        vision, text = encoders.rebuild_encoders(config["vision"], config["text"], *instances)
        settings = Settings.from_dict(config["settings"])
        return cls(
            settings,
            vision,
            text,
            Lexicon.from_config(config),
            config["concepts"],
            TrainingSummary.from_dict(config["summary"]),
        )

    def run_vision_encoder(self, images: ImageInputs) -> EncoderOutput:
        return images if isinstance(images, EncoderOutput) else self.vision(images)

    def forward(self, inputs: ModelInputs) -> NetworkOutput:
        questions = inputs.questions
        if not isinstance(questions, EncoderOutput):
            questions = self.text(questions, inputs.question_mask)
        output = self.network(images := self.run_vision_encoder(inputs.images), questions, inputs)
        if self.training:
            return output
        image_novelty, groups = self.image_novelty(images.pooled_output), inputs.image_groups
        if groups is not None:
            image_novelty = image_novelty[groups].masked_fill(groups < 0, -torch.inf).amax(1)
        question_novelty = self.question_novelty(questions.pooled_output)[inputs.question_indices]
        if self.readout.has_probe:
            views = ImageFeatures([], *images).compute_descriptors()
            descriptors = torch.cat(views if groups is None else describe_groups(views, groups), 1)
            output = output._replace(image_scores=self.readout.score_images(descriptors)[inputs.image_indices])
        return output._replace(novelty=torch.stack([image_novelty[inputs.image_indices], question_novelty], 1))

    def decode(self, output: ModelOutput) -> Tensor:
        return self.network.decode(output.decoder_inputs)[0] if output.logits is None else output.logits

    def get_candidates(self, records: Sequence[Record], output: ModelOutput | None = None) -> Candidates:
        return self.lexicon.get_candidates([r.question for r in records], [r.choices for r in records])
