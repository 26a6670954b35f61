"""Enc_o of Eq. 10: the transformer that encodes an image and a question into one vector, X."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.models.causal.instrument import standardize
from dci_lightning.models.fusion.batch import ModelInputs


def compute_attention(query: Tensor, key_value: Tensor, head_count: int, mask: Tensor | None = None) -> Tensor:
    """Queries (n, L, d) over keys and values (n, S, 2d). The mask (n, S) is false on padding."""
    query, key, value = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (query, *key_value.chunk(2, -1)))
    mask = None if mask is None else mask[:, None, None]
    if query.is_cpu:
        # In bfloat16 the CPU's kernel is several times slower on short sequences, and is compiled for each shape.
        with torch.autocast("cpu", enabled=False):
            output = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask).to(query.dtype)
    else:
        output = F.scaled_dot_product_attention(query, key, value, mask)
    return output.transpose(1, 2).flatten(2)


class FusionLayer(nn.Module):
    """Words attend to words and patches. Patches are only keys and values, so questions about one image share them."""

    def __init__(self, hidden_dim: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(hidden_dim)
        self.query = nn.Linear(hidden_dim, hidden_dim)
        self.word_key_value = nn.Linear(hidden_dim, 2 * hidden_dim)
        self.patch_key_value = nn.Linear(hidden_dim, 2 * hidden_dim)
        self.out = nn.Linear(2 * hidden_dim, hidden_dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_dim),
            nn.Linear(hidden_dim, 2 * hidden_dim),
            nn.GELU(),
            nn.Linear(2 * hidden_dim, hidden_dim),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, words: Tensor, mask: Tensor, patches: Tensor, batch: ModelInputs, patch_mask: Tensor | None = None
    ) -> Tensor:
        """Update words (B, L, d) from themselves and the patches (I, P, d)."""
        normalized = self.norm(words)
        query = self.query(normalized)
        self_attention_output = compute_attention(query, self.word_key_value(normalized), self.head_count, mask)
        image_queries = _group_by_image(query, len(patches), batch)
        grouped_output = compute_attention(image_queries, self.patch_key_value(patches), self.head_count, patch_mask)
        return self._update(words, self_attention_output, _ungroup(grouped_output, batch))

    def read_out(
        self, words: Tensor, mask: Tensor, patches: Tensor, batch: ModelInputs, patch_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the first word of `forward`'s result (B, d), and its attention over the patches (B, heads, P).

        With one query, it is cheaper to apply the key and value weights on its side than to every token.
        """
        normalized = self.norm(words)
        query = self.query(normalized[:, 0]).unflatten(1, (self.head_count, -1))
        query = query * query.shape[2] ** -0.5
        word_scores = _apply_key_weights(self.word_key_value, query) @ normalized.mT
        word_attention = word_scores.masked_fill(~mask[:, None], -torch.inf).softmax(2)
        image_queries = _group_by_image(_apply_key_weights(self.patch_key_value, query), len(patches), batch)
        patch_scores = image_queries @ patches.mT
        if patch_mask is not None:
            patch_scores = patch_scores.masked_fill(~patch_mask[:, None], -torch.inf)
        patch_attention = patch_scores.softmax(2)
        outputs = (
            _apply_value_weights(self.word_key_value, word_attention @ normalized),
            _apply_value_weights(self.patch_key_value, _ungroup(patch_attention @ patches, batch)),
        )
        return self._update(words[:, 0], *outputs), _ungroup(patch_attention, batch)

    def _update(self, words: Tensor, self_attention_output: Tensor, cross_attention_output: Tensor) -> Tensor:
        words = words + self.dropout(self.out(torch.cat([self_attention_output, cross_attention_output], -1)))
        return words + self.dropout(self.feed_forward(words))


def _group_by_image(queries: Tensor, image_count: int, batch: ModelInputs) -> Tensor:
    """Concatenate the queries (B, L, d) of each image's questions, so that its patches are never copied."""
    grouped = queries.new_zeros(image_count * batch.max_questions_per_image, *queries.shape[1:])
    return grouped.index_copy_(0, batch.query_indices, queries).view(image_count, -1, queries.shape[2])


def _ungroup(grouped: Tensor, batch: ModelInputs) -> Tensor:
    rows = grouped.reshape(len(grouped) * batch.max_questions_per_image, -1, grouped.shape[2])
    return rows.index_select(0, batch.query_indices)


def _apply_key_weights(key_value: nn.Linear, query: Tensor) -> Tensor:
    """Map (B, heads, d / heads) to (B, heads, d). The key's bias is omitted, as it does not change the softmax."""
    return (query.transpose(0, 1) @ key_value.weight.chunk(2)[0].unflatten(0, query.shape[1:])).transpose(0, 1)


def _apply_value_weights(key_value: nn.Linear, means: Tensor) -> Tensor:
    """Map each head's weighted mean of the tokens (B, heads, d) to the attention's output (B, d)."""
    weight = key_value.weight.chunk(2)[1].unflatten(0, (means.shape[1], -1))
    return (means.transpose(0, 1) @ weight.mT).transpose(0, 1).flatten(1) + key_value.bias.chunk(2)[1]


class BilinearPooling(nn.Module):
    """A low-rank bilinear map of the image's and the question's pooled outputs."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.image, self.question = nn.Linear(hidden_dim, 2 * hidden_dim), nn.Linear(hidden_dim, 2 * hidden_dim)
        self.out = nn.Linear(2 * hidden_dim, hidden_dim)

    def forward(self, image: Tensor, question: Tensor) -> Tensor:
        return self.out(standardize(self.image(image) * self.question(question)))


class Fusion(nn.Module):
    def __init__(self, hidden_dim: int, depth: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(FusionLayer(hidden_dim, head_count, dropout) for _ in range(depth))
        self.bilinear_pooling = BilinearPooling(hidden_dim)
        self.patch_norm = nn.LayerNorm(hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim)

    def forward(
        self,
        words: Tensor,
        mask: Tensor,
        patches: Tensor,
        batch: ModelInputs,
        question_shift: Tensor | float = 0.0,
        patch_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return X (B, d), and the attention (B, heads, P) through which it reads the patches.

        The first word and the first patch are pooled outputs, which initialize the readout token. `question_shift` is
        added to the question's.
        """
        image, question = patches[:, 0].index_select(0, batch.image_indices), words[:, 0] + question_shift
        words = torch.cat([(image + question + self.bilinear_pooling(image, question))[:, None], words[:, 1:]], 1)
        patches = self.patch_norm(patches)
        *layers, last_layer = self.layers
        for layer in layers:
            words = layer(words, mask, patches, batch, patch_mask)
        readout, attention = cast(FusionLayer, last_layer).read_out(words, mask, patches, batch, patch_mask)
        return self.norm(readout), attention
