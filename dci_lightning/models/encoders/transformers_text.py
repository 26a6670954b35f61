"""Text encoders from the transformers library."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.encoders.base import BuiltinTextEncoder, EncoderConfig
from dci_lightning.models.encoders.output import EncoderOutput
from dci_lightning.models.encoders.packing import run_packed
from dci_lightning.models.encoders.tokenization import (
    deserialize_tokenizer,
    load_siglip_tokenizer,
    load_tokenizer,
    serialize_tokenizer,
    train_word_tokenizer,
)
from dci_lightning.models.encoders.transformers_loading import build_config, load_model, prepare_model
from dci_lightning.settings import EncoderSettings

SPLITTABLE_TYPES = ("bert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta")
CONTRASTIVE_TYPES = ("clip_text_model", "siglip_text_model")
TEXT_TYPES = ("albert", "deberta-v2", *SPLITTABLE_TYPES, *CONTRASTIVE_TYPES)
TINY_BERT = {
    "model_type": "bert",
    "vocab_size": 2048,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


class TransformersText(BuiltinTextEncoder):
    """The pooled output is the mean of the tokens, excluding padding. CLIP and SigLIP keep their own pooling."""

    def __init__(self, config: EncoderConfig, model: nn.Module | None = None) -> None:
        super().__init__(config)
        self.model_config = build_config(config["config"], TEXT_TYPES)
        self.model = prepare_model(model, self.model_config)
        self.tokenizer = deserialize_tokenizer(config["tokenizer"])

    @classmethod
    def load(cls, name: str, settings: EncoderSettings) -> Self:
        model_config, model = load_model(name, "text", TEXT_TYPES, settings.pretrained)
        model_type = model_config["model_type"]
        is_siglip = model_type == "siglip_text_model"
        tokenizer = load_siglip_tokenizer(name) if is_siglip else load_tokenizer(name)
        config = {
            "kind": "transformers",
            "config": model_config,
            "tokenizer": serialize_tokenizer(tokenizer),
            # The RoBERTa family reserves its first two positions.
            "max_tokens": model_config["max_position_embeddings"] - (0 if model_type in CONTRASTIVE_TYPES else 2),
        }
        if is_siglip:
            config["pad_token_id"] = tokenizer.pad_token_id
        return cls(config, model)

    @classmethod
    def create_tiny(cls, training_questions: Sequence[str]) -> Self:
        """A one-layer BERT that trains from scratch in seconds, for the phantom."""
        tokenizer = train_word_tokenizer(training_questions, vocabulary_size=2048)
        return cls({"kind": "transformers", "config": TINY_BERT, "tokenizer": tokenizer, "max_tokens": 512})

    def get_token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(texts))]

    def pool_tokens(self, tokens: Tensor, mask: Tensor) -> Tensor:
        if self.model_config.model_type == "clip_text_model":  # the end-of-text token
            return tokens[torch.arange(len(tokens), device=tokens.device), mask.sum(1) - 1]
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        if self.model_config.model_type == "siglip_text_model":
            return self._encode_siglip(ids, mask)
        tokens = self._run_masked(self._run_model if ids.ndim == 2 else self._run_trainable_layers, ids, mask)
        return EncoderOutput(self.pool_tokens(tokens, mask), tokens)

    def _encode_siglip(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """As in pretraining: padded to the full length, with no attention mask, and pooled at the last position."""
        pad_token_id, length = self.config["pad_token_id"], ids.shape[1]
        ids = F.pad(ids.masked_fill(~mask, pad_token_id), (0, self.config["max_tokens"] - length), value=pad_token_id)
        output = self.model(input_ids=ids)
        return EncoderOutput(output.pooler_output, output.last_hidden_state[:, :length])

    def _get_splittable_model(self) -> nn.Module | None:
        return self.model if self.model_config.model_type in SPLITTABLE_TYPES else None

    def compute_hidden_states(self, *inputs: Tensor) -> Tensor:
        return self._run_masked(self._run_frozen_layers, *inputs)

    def _run_masked(self, run_model: Callable[..., Tensor], inputs: Tensor, mask: Tensor) -> Tensor:
        if self.model_config.model_type != "bert":
            # DeBERTa's convolution does arithmetic on the mask, which a bool tensor does not support.
            return run_model(inputs, attention_mask=mask.long())
        if inputs.is_cpu:
            return run_packed(run_model, inputs, mask)
        # Packing reads the lengths on the host, and so does transformers for a 2-D mask. Either stalls a GPU.
        return run_model(inputs, attention_mask=mask[:, None, None])

    def _run_model(self, ids: Tensor, **options: Tensor) -> Tensor:
        return self.model(input_ids=ids, **options).last_hidden_state

    def _run_frozen_layers(self, ids: Tensor, **options: Tensor) -> Tensor:
        assert self.split is not None
        return self.split.run_frozen_layers(lambda: self._run_model(ids, **options))

    def _run_trainable_layers(self, hidden_states: Tensor, **options: Tensor) -> Tensor:
        assert self.split is not None
        with self.split.skip_frozen_layers(hidden_states):
            return self._run_model(hidden_states.new_zeros(hidden_states.shape[:2], dtype=torch.long), **options)
