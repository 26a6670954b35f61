"""From the encoders' features to the logits: backdoor adjustment, fusion, instrument and decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.base.image_groups import average_groups
from dci_lightning.models.causal.backdoor import BackdoorAdjustment
from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.causal.instrument import Instrument
from dci_lightning.models.causal.intervention import Intervention, adjust_logits
from dci_lightning.models.causal.regions import compute_background
from dci_lightning.models.causal.scorer import CandidateScorer
from dci_lightning.models.encoders.base import TextEncoder, VisionEncoder
from dci_lightning.models.fusion.attention import Fusion
from dci_lightning.models.fusion.batch import CandidateInputs, EncoderOutput, ModelInputs
from dci_lightning.models.fusion.decoders import AnswerClassifier, TextDecoder
from dci_lightning.models.fusion.image_order import ImageOrder
from dci_lightning.models.fusion.lexicon import Lexicon
from dci_lightning.models.fusion.projection import Projection
from dci_lightning.models.fusion.terms import TermEmbedding
from dci_lightning.settings import NetworkSettings

# A term occurs in few batches, so its embedding is scaled up to learn as fast as the dense layers.
LEXICAL_SCALE = 2.0
LEXICAL_DROPOUT = 0.3


class DecoderInputs(NamedTuple):
    """The inputs of `DCINetwork.decode`."""

    purified: Tensor  # X′ (B, d)
    question: Tensor  # the text encoder's pooled output (B, pooled_dim), for the priors
    context: Tensor | None  # one-hot (B, contexts)
    candidates: CandidateInputs | None


class NetworkOutput(NamedTuple):
    logits: Tensor  # over the training answers (B, A), followed by the text decoder's K slots
    log_priors: Tensor | None  # the intervention's (B, priors, A + K)
    scorer: CandidateScorer | None  # the text decoder's
    decoder_inputs: DecoderInputs
    fused: Tensor  # X (B, d)
    instrument: Tensor  # I (B, d)
    confounder: Tensor | None  # C (B, d)
    confounder_source: Tensor  # the input of C's head
    raw: Tensor  # [f_v ‖ f_q] (B, 2d)
    adjusted: Tensor  # the same after Eq. 8
    image_attention: Tensor | None  # (G, K), prototypes then concepts
    question_attention: Tensor | None  # (Q, K)
    patch_attention: Tensor  # the readout's (B, heads, 1 + N × P), of which the first is on the pooled output
    patches: Tensor  # the vision encoder's (I, P, token_dim)
    novelty: Tensor | None = None  # of the image and the question (B, 2), from `DCI` in evaluation mode
    image_scores: Tensor | None = None  # likewise, if the readout has a probe


class DCINetwork(nn.Module):
    def __init__(
        self,
        settings: NetworkSettings,
        vision: VisionEncoder,
        text: TextEncoder,
        lexicon: Lexicon,
        concept_count: int,
        max_image_count: int = 1,
    ) -> None:
        """`vision` and `text` supply only their output dimensions."""
        super().__init__()
        self.settings = settings
        hidden_dim = settings.width
        self.image_projection = Projection(vision.pooled_dim, vision.token_dim, hidden_dim, settings.feature_dropout)
        self.text_projection = Projection(text.pooled_dim, text.token_dim, hidden_dim, settings.feature_dropout)
        self.positions = nn.Parameter(0.2 * torch.randn(1 + vision.grid**2, hidden_dim))
        has_prototypes = settings.backdoor and settings.visual_dictionary != "none"
        self.visual_dictionary = Dictionary(settings.prototypes if has_prototypes else 0, vision.token_dim)
        self.textual_dictionary = Dictionary(concept_count, text.pooled_dim)
        self.image_adjustment = BackdoorAdjustment(hidden_dim, settings.backdoor)
        self.text_adjustment = BackdoorAdjustment(hidden_dim, settings.backdoor)
        self.fusion = Fusion(hidden_dim, settings.depth, settings.heads, settings.dropout)
        self.source_dim = vision.pooled_dim if settings.confounder_source == "image" else hidden_dim
        self.instrument = Instrument(hidden_dim, settings.instrument, self.source_dim)
        decoder_class = TextDecoder if settings.decoder == "text" else AnswerClassifier
        self.decoder: TextDecoder | AnswerClassifier = decoder_class(hidden_dim, lexicon, settings.dropout)
        self.intervention = None
        if settings.has_intervention:
            self.intervention = Intervention(text.pooled_dim, vision.token_dim, self.decoder.head_dim, settings)
        self.question_terms = None
        if lexicon.question_terms is not None:
            self.question_terms = TermEmbedding(len(lexicon.question_terms), hidden_dim, 0.1, LEXICAL_DROPOUT)
        self.image_order = ImageOrder(max_image_count, hidden_dim) if max_image_count > 1 else None

    def decode(
        self, decoder_inputs: DecoderInputs, adjust: bool = True
    ) -> tuple[Tensor, Tensor | None, CandidateScorer | None]:
        """Return the logits, the log priors and the scorer. The logit adjustment applies only in evaluation mode."""
        logits, scorer = self.decoder.decode(decoder_inputs.purified, decoder_inputs.candidates)
        if self.intervention is None:
            return logits, None, scorer
        log_priors = self.intervention(decoder_inputs.question, decoder_inputs.context, scorer)
        if adjust and not self.training:
            logits = adjust_logits(logits, log_priors.exp(), self.intervention.strengths)
        return logits, log_priors, scorer

    def compute_backgrounds(self, patches: Tensor) -> Tensor:
        """The features (I, token_dim) that the intervention's contexts cluster."""
        return self.image_projection.token_normalizer(compute_background(patches.detach().float()))

    def get_joint_dictionary(self) -> Tensor:
        """D_vt (K, d). Each half takes the same projection as the features that it represents."""
        prototypes = self.image_projection.project_tokens(self.visual_dictionary())
        return torch.cat([prototypes, self.text_projection.project_pooled(self.textual_dictionary())])

    def forward(self, images: EncoderOutput, questions: EncoderOutput, inputs: ModelInputs) -> NetworkOutput:
        visible = images if self.settings.use_image else EncoderOutput(0 * images.pooled_output, 0 * images.tokens)
        image_mixing, text_mixing = self.image_adjustment.mix_feature, self.text_adjustment.mix_feature
        raw_image, patches = self.image_projection(visible, image_mixing)
        raw_question, words = self.text_projection(questions, text_mixing, inputs.question_mask)
        raw_image, patches = raw_image + self.positions[0], patches + image_mixing(self.positions[1:])
        dictionary = self.get_joint_dictionary() if self.settings.backdoor else None
        patches, image_attention = self.image_adjustment(raw_image, patches, dictionary)
        words, question_attention = self.text_adjustment(raw_question, words, dictionary)
        groups, patch_mask = inputs.image_groups, None
        if self.image_order is not None:
            assert groups is not None
            raw_image, (patches, patch_mask) = (
                self.image_order.pool(raw_image, groups),
                self.image_order(patches, groups),
            )
            image_attention = None if image_attention is None else average_groups(image_attention, groups)

        mask = F.pad(inputs.question_mask, (1, 0), value=True)[inputs.question_indices]
        shift = (
            0.0 if self.question_terms is None else LEXICAL_SCALE * self.question_terms(inputs.lexical.question_terms)
        )
        fused, patch_attention = self.fusion(
            words.index_select(0, inputs.question_indices), mask, patches, inputs, shift, patch_mask
        )
        source = fused
        if self.settings.confounder_source == "image":
            source = self.image_projection.pooled_normalizer(visible.pooled_output.detach(), erase=False)
            source = average_groups(source, groups)[inputs.image_indices]
        instrument, confounder, purified = self.instrument(fused, source)

        def concatenate_pairs(image_rows: Tensor, question_rows: Tensor) -> Tensor:
            image, question = (
                image_rows.index_select(0, inputs.image_indices),
                question_rows.index_select(0, inputs.question_indices),
            )
            return torch.cat([image, question], 1)

        question = self.text_projection.pooled_normalizer(questions.pooled_output.detach())[inputs.question_indices]
        context = None
        if self.intervention is not None:
            backgrounds = average_groups(self.compute_backgrounds(visible.tokens), groups)
            context = self.intervention.assign_contexts(backgrounds)[inputs.image_indices]
        decoder_inputs = DecoderInputs(purified, question, context, inputs.lexical.candidates)
        return NetworkOutput(
            *self.decode(decoder_inputs),
            decoder_inputs=decoder_inputs,
            fused=fused,
            instrument=instrument,
            confounder=confounder,
            confounder_source=source,
            raw=concatenate_pairs(raw_image, raw_question),
            adjusted=concatenate_pairs(patches[:, 0], words[:, 0]),
            image_attention=image_attention,
            question_attention=question_attention,
            patch_attention=patch_attention,
            patches=images.tokens,
        )
