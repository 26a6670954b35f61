"""Reference baselines with fixed hyperparameters: a question-only linear model, and kernel ridge regression."""

import json
import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from scipy.linalg import cho_factor, cho_solve
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import LinearSVC

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary, normalize_text
from dci_lightning.data.records import Record
from dci_lightning.utils.tensor_cache import CacheEntry, TensorCache

# Part of the cache key. Increment it when a change here alters the question-only predictions.
QUESTION_ONLY_VERSION = 1
MAX_QUESTION_ONLY_ROWS = 30_000
# Answers times rows, to which the time is proportional. The rarest answers are dropped to stay within it.
MAX_QUESTION_ONLY_SIZE = 3_000_000
MAX_TFIDF_FEATURES = 30_000
MAX_KERNEL_ROWS = 8000
BATCH_SIZE = 512
RIDGE = 0.3
QUESTION_KERNEL_SHARPNESS = 3.0
# The joint kernel is Kq * (IMAGE_KERNEL_OFFSET + IMAGE_KERNEL_SCALE * Kv).
IMAGE_KERNEL_OFFSET = 0.3
IMAGE_KERNEL_SCALE = 3.0


class Features(NamedTuple):
    """Encoder features of the distinct questions and images of some records.

    Attributes:
        questions: One embedding for each question.
        question_indices: For each record, its row of `questions`.
        images: One or more matrices, such as pooled and spatial features, each with one row for each image.
        image_indices: For each record, its row of each matrix of `images`.
    """

    questions: np.ndarray
    question_indices: np.ndarray
    images: Sequence[np.ndarray]
    image_indices: np.ndarray


def subsample_records(records: Sequence[Record], limit: int) -> Sequence[Record]:
    return records if len(records) <= limit else random.Random(0).sample(records, limit)


def predict_question_only(train: Sequence[Record], test: Sequence[Record]) -> list[str]:
    """Answer `test` with a linear SVM on the TF-IDF of words and word pairs. The result is cached by content."""
    inputs = [[(r.question, r.answer) for r in train], [(r.question, r.choices) for r in test]]

    def compute_entries(keys: Sequence[str]) -> list[CacheEntry]:
        encoded = json.dumps(_fit_question_only(subsample_records(train, MAX_QUESTION_ONLY_ROWS), test)).encode()
        return [{"json": torch.frombuffer(bytearray(encoded), dtype=torch.uint8)}]

    cache = TensorCache("question-only", [QUESTION_ONLY_VERSION, sklearn.__version__, inputs])
    return json.loads(
        cache.get_or_compute(["predictions"], compute_entries, 1)["predictions"]["json"].numpy().tobytes()
    )


def predict_kernel_ridge(
    train: Sequence[Record], test: Sequence[Record], encode: Callable[[Sequence[Record]], Features]
) -> list[str]:
    """Answer `test` by regressing one-hot answers on the product of a question kernel and an image kernel.

    Args:
        train: The training records. Above `MAX_KERNEL_ROWS`, they are subsampled.
        test: The records to answer. Their answers are not read.
        encode: Returns the features of any records.
    """
    train = subsample_records(train, MAX_KERNEL_ROWS)
    vocabulary = AnswerVocabulary.from_training(record.answer for record in train)
    kernel = _ProductKernel(train, features := encode(train))
    gram = kernel.compute_matrix(train, features)
    gram[np.diag_indices_from(gram)] += RIDGE
    targets = np.zeros((len(train), len(vocabulary)), np.float32, order="F")
    targets[np.arange(len(train)), [vocabulary.get_index(record.answer) for record in train]] = 1
    # The transpose is in Fortran order, which LAPACK factors in place.
    factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
    coefficients = cho_solve(factor, targets, overwrite_b=True, check_finite=False)
    del gram, factor
    predictions = []
    for start in range(0, len(test), 4 * BATCH_SIZE):
        batch = test[start : start + 4 * BATCH_SIZE]
        predictions += _select_answers(kernel.compute_matrix(batch, encode(batch)) @ coefficients, vocabulary, batch)
    return predictions


class _ProductKernel:
    """The kernel against the training records. All its statistics come from those."""

    def __init__(self, train: Sequence[Record], features: Features) -> None:
        self.vectorizer = _create_vectorizer()
        self.words = self.vectorizer.fit_transform([record.question for record in train]).T.tocsr()
        self.question_mean = features.questions[features.question_indices].mean(0)
        self.scalers = [StandardScaler().fit(matrix) for matrix in features.images]
        self.questions, self.images = self._normalize_features(features)
        self.question_indices, self.image_indices = features.question_indices, features.image_indices

    def compute_matrix(self, records: Sequence[Record], features: Features) -> np.ndarray:
        questions, images = self._normalize_features(features)
        image_kernel = IMAGE_KERNEL_OFFSET + IMAGE_KERNEL_SCALE / len(self.scalers) * (images @ self.images.T)
        words = self.vectorizer.transform([record.question for record in records])
        matrix = np.empty((len(records), len(self.question_indices)), np.float32)
        for start in range(0, len(records), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            cosines = questions[features.question_indices[rows]] @ self.questions.T
            semantic_kernel = np.exp(QUESTION_KERNEL_SHARPNESS * (cosines - 1)).take(self.question_indices, 1)
            question_kernel = (semantic_kernel + (words[rows] @ self.words).toarray()) / 2
            matrix[rows] = question_kernel * image_kernel[features.image_indices[rows]].take(self.image_indices, 1)
        return matrix

    def _normalize_features(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(self.scalers, features.images, strict=True)
        images = np.hstack([normalize(scaler.transform(matrix), copy=False) for scaler, matrix in pairs])
        return normalize(features.questions - self.question_mean), images


def _create_vectorizer() -> TfidfVectorizer:
    # Punctuation marks are tokens too, so that no question is empty.
    return TfidfVectorizer(
        token_pattern=r"\w+|\S", ngram_range=(1, 2), max_features=MAX_TFIDF_FEATURES, dtype=np.float32
    )


def _fit_question_only(train: Sequence[Record], test: Sequence[Record]) -> list[str]:
    answers = AnswerVocabulary.from_training(record.answer for record in train)
    counts = Counter(answers.get_index(record.answer) for record in train)
    frequent = counts.most_common(MAX_QUESTION_ONLY_SIZE // len(train))
    vocabulary = AnswerVocabulary(answers.texts[index] for index, _ in frequent)
    if len(vocabulary) == 1:
        return _select_answers(np.zeros((len(test), 1)), vocabulary, test)
    # Repeated pairs become sample weights, which leaves the objective unchanged.
    pairs = Counter((normalize_text(record.question), vocabulary.get_index(record.answer)) for record in train)
    questions, labels = zip(*(retained := [pair for pair in pairs if pair[1] != UNKNOWN_INDEX]), strict=True)
    vectorizer = _create_vectorizer().fit([normalize_text(record.question) for record in train])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        classifier = LinearSVC(dual=False, tol=1e-2).fit(
            vectorizer.transform(questions), labels, [pairs[p] for p in retained]
        )
    weights, predictions = np.ascontiguousarray(classifier.coef_.T), []
    for start in range(0, len(test), BATCH_SIZE):
        batch = test[start : start + BATCH_SIZE]
        words = vectorizer.transform([normalize_text(record.question) for record in batch])
        margins = words @ weights + classifier.intercept_
        predictions += _select_answers(
            np.hstack([-margins, margins]) if len(vocabulary) == 2 else margins, vocabulary, batch
        )
    return predictions


def _select_answers(scores: np.ndarray, vocabulary: AnswerVocabulary, records: Sequence[Record]) -> list[str]:
    """Return each row's best answer, among its record's choices if it has any. Unknown choices rank last."""
    answers = []
    for row, record in zip(scores, records, strict=True):
        if record.choices:
            indices = np.array([vocabulary.get_index(choice) for choice in record.choices])
            answers.append(record.choices[np.where(indices == UNKNOWN_INDEX, -np.inf, row[indices]).argmax()])
        else:
            answers.append(vocabulary.texts[row.argmax()])
    return answers
