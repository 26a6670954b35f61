"""The causal parts beside the language model: the dictionaries, their residuals, and the instrument's heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dci_lightning.models.base.image_groups import average_groups
from dci_lightning.models.causal.backdoor import BackdoorAdjustment
from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.causal.instrument import build_mlp, standardize
from dci_lightning.models.causal.normalizer import FeatureNormalizer
from dci_lightning.models.generative.runners import Shifts
from dci_lightning.settings import NetworkSettings


class Adjustment(NamedTuple):
    shifts: Shifts
    raw: Tensor  # [f_v ‖ f_q] (B, 2d)
    adjusted: Tensor  # the same after Eq. 8
    attention: Tensor  # (B, K), prototypes then concepts


class ModalityResidual(nn.Module):
    """Eq. 7-8 as a residual that starts at zero, so that training starts from the pretrained model."""

    def __init__(self, model_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.projection, self.adjustment = nn.Linear(model_dim, hidden_dim), BackdoorAdjustment(hidden_dim)
        self.output = nn.Linear(hidden_dim, model_dim, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, features: Tensor, dictionary: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the residual, and this modality's part of `raw`, `adjusted` and `attention`."""
        term, attention = self.adjustment.compute_confounder_term(raw := self.projection(features), dictionary)
        # Adam moves every weight at the same rate, so an unscaled sum would outgrow the hidden states.
        shift = self.output(term).float() / term.shape[1] ** 0.5
        return shift, raw, self.adjustment.mix_feature(raw) + term, attention


class Backdoor(nn.Module):
    def __init__(self, model_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.image, self.question = ModalityResidual(model_dim, hidden_dim), ModalityResidual(model_dim, hidden_dim)

    def forward(self, features: tuple[Tensor, Tensor], entries: tuple[Tensor, Tensor], groups: Tensor) -> Adjustment:
        """Both pairs have the images' part and then the questions', standardized. `groups` index the images."""
        dictionary = torch.cat([self.image.projection(entries[0]), self.question.projection(entries[1])])
        image_shifts, *image_parts = self.image(features[0], dictionary)
        question_shifts, raw, adjusted, attention = self.question(features[1], dictionary)
        raw_image, adjusted_image, image_attention = (average_groups(part, groups) for part in image_parts)
        return Adjustment(
            Shifts(image_shifts, question_shifts),
            torch.cat([raw_image, raw], 1),
            torch.cat([adjusted_image, adjusted], 1),
            (image_attention + attention) / 2,
        )


class InstrumentHeads(nn.Module):
    """Eq. 10. The language model attends around X, so I is no bottleneck here: its bounds are an auxiliary loss."""

    def __init__(self, model_dim: int, hidden_dim: int, source_dim: int) -> None:
        super().__init__()
        self.projection = nn.Linear(model_dim, hidden_dim)
        self.instrument_head = build_mlp(hidden_dim, hidden_dim, hidden_dim)
        self.confounder_head = build_mlp(source_dim, hidden_dim, hidden_dim)

    def forward(self, hidden_states: Tensor, source: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return X, I, C and the input of C's head, which is X if `source` is None."""
        fused = self.projection(standardize(hidden_states)).float()
        source = fused if source is None else source
        return (
            fused,
            standardize(fused + self.instrument_head(fused)),
            standardize(self.confounder_head(source)),
            source,
        )


class CausalNetwork(nn.Module):
    """The dictionaries' entries are in the language model's input space."""

    def __init__(self, settings: NetworkSettings, pooled_dim: int, model_dim: int, concept_count: int) -> None:
        super().__init__()
        self.pooled_normalizer, self.token_normalizer = FeatureNormalizer(pooled_dim), FeatureNormalizer(model_dim)
        has_prototypes = settings.backdoor and settings.visual_dictionary != "none"
        self.visual_dictionary = Dictionary(settings.prototypes if has_prototypes else 0, model_dim)
        self.textual_dictionary = Dictionary(concept_count, model_dim)
        self.backdoor = Backdoor(model_dim, settings.width) if settings.backdoor else None
        self.source_dim = pooled_dim if settings.confounder_source == "image" else settings.width
        self.instrument = InstrumentHeads(model_dim, settings.width, self.source_dim) if settings.instrument else None

    def erase_strata(self, tokens: Tensor) -> Tensor:
        """Remove the erased directions from the input tokens, which are the first level of `tokens`."""
        if not (normalizer := self.token_normalizer).has_erasure:
            return tokens
        with torch.autocast(tokens.device.type, enabled=False):
            erased = tokens[:, :1] - normalizer.compute_erased_part(tokens[:, :1] - normalizer.mean)
        return torch.cat([erased.to(tokens.dtype), tokens[:, 1:]], 1)

    def adjust(self, tokens: Tensor, questions: Tensor, groups: Tensor) -> Adjustment:
        """`questions` (B, dim) are mean token embeddings."""
        assert self.backdoor is not None
        features = self.token_normalizer(tokens[:, 0].float().mean(1)), standardize(questions)
        entries = self.token_normalizer(self.visual_dictionary()), standardize(self.textual_dictionary())
        return self.backdoor(features, entries, groups)
