"""The training answers that are spelled most like a text, from which it borrows its score."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

NEIGHBOR_COUNT = 32


class AnswerNeighbors:
    """Similarity is the cosine of TF-IDF vectors of character n-grams, which needs no encoder."""

    def __init__(self, answers: Sequence[str]) -> None:
        self.vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), dtype=np.float32)
        self.answer_vectors = self.vectorizer.fit_transform(answers).T.tocsr()

    def find_neighbors(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return answer indices and squared similarities, each (len(texts), NEIGHBOR_COUNT) and zero-padded."""
        similarities = self.vectorizer.transform(texts) @ self.answer_vectors
        indices, weights = (
            np.zeros((len(texts), NEIGHBOR_COUNT), int),
            np.zeros((len(texts), NEIGHBOR_COUNT), np.float32),
        )
        for row, (start, end) in enumerate(zip(similarities.indptr, similarities.indptr[1:], strict=False)):
            nearest = start + np.argsort(-similarities.data[start:end], kind="stable")[:NEIGHBOR_COUNT]
            indices[row, : len(nearest)] = similarities.indices[nearest]
            weights[row, : len(nearest)] = similarities.data[nearest] ** 2
        return torch.from_numpy(indices), torch.from_numpy(weights)
