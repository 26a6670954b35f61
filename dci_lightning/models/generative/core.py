"""The generative model's weights, configuration and forward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary
from dci_lightning.data.records import Record
from dci_lightning.models.base import ImageFeatures, ModelContext, ModelOutput, VQAModel
from dci_lightning.models.base.image_groups import average_groups, describe_groups, pad_groups
from dci_lightning.models.base.novelty import NoveltyDetector
from dci_lightning.models.base.summary import TrainingSummary
from dci_lightning.models.causal.concepts import select_concepts
from dci_lightning.models.causal.scorer import EXCLUDED_SCORE
from dci_lightning.models.generative.backbone import Backbone
from dci_lightning.models.generative.candidates import YES_AND_NO, GeneratedCandidates, ScoredAnswers, collect_answers
from dci_lightning.models.generative.collator import GenerativeInputs
from dci_lightning.models.generative.likelihood import Prompt, compute_likelihoods
from dci_lightning.models.generative.network import Adjustment, CausalNetwork
from dci_lightning.settings import NetworkSettings, Settings


class GenerativeOutput(NamedTuple):
    """`ModelOutput`'s fields, and two more. In training, `logits` (B, A) has the log-likelihoods of the `targets`."""

    logits: Tensor
    fused: Tensor | None = None
    instrument: Tensor | None = None
    confounder: Tensor | None = None
    confounder_source: Tensor | None = None
    adjustment: Adjustment | None = None
    novelty: Tensor | None = None
    decoder_inputs: ScoredAnswers | None = None
    image_scores: Tensor | None = None


class GenerativeCore(VQAModel):
    takes_several_images = generates_answers = True
    calibration_keys = (*VQAModel.calibration_keys, "image_novelty.threshold")

    def __init__(self, context: ModelContext, concepts: list[str], revision: str | None = None) -> None:
        super().__init__(context)
        settings, self.concepts = self.settings.generative, concepts
        self.backbone = backbone = Backbone(settings, revision)
        self.adapter = nn.ParameterDict({name.replace(".", "/"): value for name, value in backbone.adapter.items()})
        network = NetworkSettings(backdoor=False, instrument=False) if settings.zero_shot else self.settings.network
        self.network = CausalNetwork(network, backbone.pooled_dim, backbone.embeddings.embedding_dim, len(concepts))
        self.image_novelty, self.image_size = NoveltyDetector(backbone.pooled_dim), settings.image_size
        self.encoder_states = {"vision": "frozen", "text": "frozen"}

    @classmethod
    def from_records(cls, settings: Settings, training: Sequence[Record], *_: Any, revision: str | None = None) -> Self:
        answers = AnswerVocabulary.from_training(record.answer for record in training)
        summary = TrainingSummary.from_training(training) if training else TrainingSummary(image_counts=[])
        concepts = select_concepts((record.question for record in training), settings.network) if training else []
        return cls(ModelContext(settings, answers, summary), concepts, revision)

    @classmethod
    def from_pretrained_config(
        cls, config: dict[str, Any], settings: Settings, training: Sequence[Record], *_: Any
    ) -> Self:
        return cls.from_records(settings, training, revision=config["revision"])

    @classmethod
    def from_config(cls, config: dict[str, Any], *_: Any) -> Self:
        return cls(ModelContext.from_config(config), config["concepts"], config["revision"])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"concepts": self.concepts, "revision": self.backbone.revision}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and `cuda` move the base model too, though it is not a submodule."""
        self.backbone.model._apply(fn)
        return super()._apply(fn, recurse)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the mean of each text's token embeddings."""
        id_lists = [self.backbone.chat.encode_text(text) for text in texts]
        ids = torch.tensor([index for ids in id_lists for index in ids], device=self.device)
        offsets = torch.tensor([0, *map(len, id_lists[:-1])], device=self.device).cumsum(0)
        return F.embedding_bag(ids, self.backbone.embeddings.weight, offsets).float()

    def forward(self, inputs: GenerativeInputs) -> GenerativeOutput:
        self.backbone.is_training = self.training
        network, groups = self.network, pad_groups(inputs.image_indices).to(self.device)
        if not self.settings.network.use_image:
            inputs = inputs._replace(pooled=0 * inputs.pooled, tokens=0 * inputs.tokens)
        adjustment = None
        if network.backdoor is not None:
            adjustment = network.adjust(inputs.tokens, self.encode_texts(inputs.questions), groups)
        likelihoods = compute_likelihoods(
            self.backbone,
            network.erase_strata(inputs.tokens),
            adjustment.shifts if adjustment else None,
            self._create_prompts(inputs),
            [not (self.training or choices) for choices in inputs.choices],
        )
        latents: tuple[Any, Any, Any, Any] = (None, None, None, None)
        if network.instrument is not None:
            source = None
            if self.settings.network.confounder_source == "image":
                source = average_groups(network.pooled_normalizer(inputs.pooled, erase=False), groups)
            latents = network.instrument(torch.stack(likelihoods.hidden_states), source)
        if self.training:
            return GenerativeOutput(self._scatter_scores(inputs.targets, likelihoods.scores), *latents, adjustment)

        answers = collect_answers(likelihoods, inputs.choices, self.answers)
        novelty = self.image_novelty(inputs.pooled)[groups].masked_fill(groups < 0, -torch.inf).amax(1)
        image_scores = None
        if self.readout.has_probe:
            views = ImageFeatures([], inputs.pooled, inputs.tokens[:, 0]).compute_descriptors()
            image_scores = self.readout.score_images(torch.cat(describe_groups(views, groups), 1))
        # The vocabulary rules judge the question, as mean token embeddings would add nothing to them.
        novelty = torch.stack([novelty * self.settings.network.use_image, torch.zeros_like(novelty)], 1)
        return GenerativeOutput(answers.scores, *latents, adjustment, novelty, answers, image_scores)

    def _create_prompts(self, inputs: GenerativeInputs) -> list[Prompt]:
        prompts, template = [], self.settings.generative.prompt
        for row, (question, choices) in enumerate(zip(inputs.questions, inputs.choices, strict=True)):
            text = question.strip() + "\nOptions: " * bool(choices) + "; ".join(choices)
            answers = inputs.targets[row] if self.training else choices or YES_AND_NO
            prompts.append(
                Prompt(inputs.image_indices[row], template.replace("{question}", text), (*map(self.spell, answers),))
            )
        return prompts

    def spell(self, answer: str) -> str:
        """One capitalized spelling for each answer, so that variants do not divide its probability."""
        text = (
            answer.strip() if (index := self.answers.get_index(answer)) == UNKNOWN_INDEX else self.answers.texts[index]
        )
        return text[:1].upper() + text[1:]

    def _scatter_scores(self, targets: Sequence[Sequence[str]], scores: Sequence[Tensor]) -> Tensor:
        pairs = [(row, self.answers.get_index(text)) for row, texts in enumerate(targets) for text in texts]
        logits = torch.full((len(targets), len(self.answers)), EXCLUDED_SCORE, device=self.device)
        return logits.index_put(tuple(torch.tensor(pairs, device=self.device).T), torch.cat([*scores]))

    def decode(self, output: ModelOutput) -> Tensor:
        return output.decoder_inputs.scores

    def get_candidates(self, records: Sequence[Record], output: ModelOutput | None = None) -> GeneratedCandidates:
        assert output is not None
        return GeneratedCandidates(output.decoder_inputs.texts)
