"""PMC-CLIP's two encoders, as its training code builds them."""

from collections.abc import Sequence
from typing import Self

import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from open_clip.modified_resnet import ModifiedResNet
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.encoders.base import BuiltinVisionEncoder, EncoderConfig
from dci_lightning.models.encoders.pmc_clip_weights import load_weights, read_weights
from dci_lightning.models.encoders.resnet import encode_resnet
from dci_lightning.models.encoders.tokenization import load_tokenizer, serialize_tokenizer, train_word_tokenizer
from dci_lightning.models.encoders.transformers_text import TransformersText
from dci_lightning.settings import EncoderSettings

RESNET = {"layers": [3, 4, 6, 3], "output_dim": 768, "heads": 32, "image_size": 224, "width": 64}
BERT = {"model_type": "bert", "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12}
PRETRAINING_SEQUENCE_LENGTH = 77
# From the authors' key prefixes to ours.
VISION_PREFIXES = {"visual.": "visual."}
TEXT_PREFIXES = {"text_encoder.": "model.", "text_projection": "text_projection"}


class PmcClipVision(BuiltinVisionEncoder):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.visual = ModifiedResNet(**config["config"]).to(memory_format=torch.channels_last)

    @classmethod
    def load(cls, settings: EncoderSettings) -> Self:
        normalization = {"mean": list(OPENAI_DATASET_MEAN), "std": list(OPENAI_DATASET_STD)}
        architecture = {"config": RESNET, "image_size": RESNET["image_size"], "grid": settings.grid}
        encoder = cls({"kind": "pmc-clip", **architecture, **normalization})
        if settings.pretrained:
            load_weights(encoder, read_weights(settings.pmc_clip_weights, VISION_PREFIXES))
        return encoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return encode_resnet(self.visual, images)


class PmcClipText(TransformersText):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        hidden_dim = self.model_config.hidden_size
        self.text_projection = nn.Parameter(torch.randn(hidden_dim, hidden_dim) / hidden_dim**0.5)

    @classmethod
    def load_pmc_clip(cls, settings: EncoderSettings, training_questions: Sequence[str]) -> Self:
        config = {"kind": "pmc-clip", "config": BERT, "max_tokens": 512}
        if not settings.pretrained:
            return cls({**config, "tokenizer": train_word_tokenizer(training_questions, vocabulary_size=30522)})
        weights = read_weights(settings.pmc_clip_weights, TEXT_PREFIXES)
        encoder = cls({**config, "tokenizer": serialize_tokenizer(load_tokenizer(settings.pmc_clip_tokenizer))})
        load_weights(encoder, weights)
        return encoder

    def pool_tokens(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return tokens[:, 0] @ self.text_projection

    def encode_concepts(self, concepts: Sequence[str]) -> Tensor:
        """As in pretraining: padded to 77 tokens, with no attention mask."""
        ids, mask = self.prepare_inputs(concepts)
        ids = F.pad(ids, (0, PRETRAINING_SEQUENCE_LENGTH - ids.shape[1]))
        return self.pool_tokens(self.model(input_ids=ids).last_hidden_state, mask)
