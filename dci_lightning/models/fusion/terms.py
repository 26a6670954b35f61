"""Texts as TF-IDF vectors of words and word pairs. They need no encoder, and any text has one."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.words import split_words

MAX_TERM_COUNT = 50_000


def extract_answer_terms(answer: str) -> list[str]:
    """The whole text, which separates answers with the same words, then the words."""
    return [f"={normalize_text(answer)}", *split_words(answer)]


class TermVectors(NamedTuple):
    """Sparse vectors of unit length, (*, T), padded with zero weights."""

    indices: Tensor
    weights: Tensor


class TermVocabulary:
    """Maps each term of the training texts to its inverse document frequency."""

    def __init__(self, weights: dict[str, float]) -> None:
        self.weights = weights
        self.indices = {term: index for index, term in enumerate(weights)}

    @classmethod
    def from_documents(cls, documents: Sequence[Iterable[str]], min_count: int = 1, limit: int | None = None) -> Self:
        counts = Counter(term for document in documents for term in set(document))
        terms = sorted((term for term in counts if counts[term] >= min_count), key=lambda term: (-counts[term], term))
        return cls({term: round(1 + math.log(len(documents) / counts[term]), 2) for term in terms[:limit]})

    def vectorize(self, terms: Iterable[str], length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and weights (length,) of the first `length` known terms."""
        known = [term for term in dict.fromkeys(terms) if term in self.weights][:length]
        indices, weights = np.zeros(length, np.int64), np.zeros(length, np.float32)
        indices[: len(known)] = [self.indices[term] for term in known]
        weights[: len(known)] = [self.weights[term] for term in known]
        return indices, weights / (np.linalg.norm(weights) or 1)

    def __len__(self) -> int:
        return len(self.weights)


class TermEmbedding(nn.Module):
    """A linear map of `TermVectors` to (*, dim)."""

    def __init__(self, term_count: int, dim: int, std: float, dropout: float = 0.0) -> None:
        super().__init__()
        # Padding has index 0, which must exist even if there is no term.
        self.weight, self.dropout = nn.Parameter(std * torch.randn(max(1, term_count), dim)), dropout

    def forward(self, vectors: TermVectors, offsets: Tensor | None = None) -> Tensor:
        """With `offsets`, `vectors` is the concatenation of unpadded vectors that start at those positions."""
        indices, weights = vectors if offsets is not None else (tensor.flatten(0, -2) for tensor in vectors)
        weights = F.dropout(weights, self.dropout, self.training)
        embeddings = F.embedding_bag(indices, self.weight, offsets, mode="sum", per_sample_weights=weights)
        return embeddings if offsets is not None else embeddings.unflatten(0, vectors.indices.shape[:-1])
