"""How much of the test split can be answered by looking up training questions, with no model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.differences import compute_paired_difference
from dci_lightning.evaluation.scoring import is_correct
from dci_lightning.imaging.thumbnails import load_thumbnails

# The correlation of two thumbnails above which they are near-duplicates: one image, compressed or scaled differently.
NEAR_DUPLICATE_CORRELATION = 0.998
# The cosine of two questions' character n-grams above which they count as paraphrases.
PARAPHRASE_SIMILARITY = 0.5
SIGNIFICANCE_LEVEL = 0.001
BATCH_SIZE = 256


def find_leaks(train: Sequence[Record], test: Sequence[Record]) -> dict[str, Any]:
    questions = sorted({normalize_text(record.question) for record in train})
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), dtype=np.float32)
    training_vectors = vectorizer.fit_transform(questions).T.tocsr()
    question_indices = {text: index for index, text in enumerate(questions)}
    answer_counts: list[Counter[str]] = [Counter() for _ in questions]
    pairs_by_image: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for record in train:
        index, answer = question_indices[normalize_text(record.question)], normalize_text(record.answer)
        answer_counts[index][answer] += 1
        for source in record.sources:
            pairs_by_image[source.pixel_hash].append((index, answer))
    near_duplicates = find_near_duplicates(train, test)

    counts: Counter[str] = Counter()
    gains = []
    for start in range(0, len(test), BATCH_SIZE):
        batch = test[start : start + BATCH_SIZE]
        similarities = (vectorizer.transform([normalize_text(r.question) for r in batch]) @ training_vectors).toarray()
        for record, similarity in zip(batch, similarities, strict=True):
            exact_index = question_indices.get(normalize_text(record.question))
            prior_answer = answer_counts[similarity.argmax() if exact_index is None else exact_index].most_common(1)[0][
                0
            ]
            matches = [image for source in record.sources for image in near_duplicates[source.pixel_hash]]
            pairs = [pair for image in matches for pair in pairs_by_image[image]]
            lookup_answer = max(pairs, key=lambda pair: similarity[pair[0]])[1] if pairs else prior_answer
            is_prior_correct, is_lookup_correct = is_correct(record, prior_answer), is_correct(record, lookup_answer)
            gains.append(is_lookup_correct - is_prior_correct)
            conditions = {
                "prior": is_prior_correct,
                "lookup": is_lookup_correct,
                "same_text": exact_index is not None,
                "same_image_and_text": any(index == exact_index for index, _ in pairs),
                "same_image_and_answer_in_similar_words": any(
                    similarity[index] >= PARAPHRASE_SIMILARITY and is_correct(record, answer) for index, answer in pairs
                ),
            }
            counts.update(name for name, is_true in conditions.items() if is_true)

    # A sign test of whether the image's identity predicts the answer better than the question alone.
    trial_count = len(gains) - gains.count(0)
    p_value = binomtest(gains.count(1), trial_count, alternative="greater").pvalue if trial_count else 1.0
    gain = compute_paired_difference(np.array([gains], float), get_cluster_names(test))
    identical_count = sum(image in pairs_by_image for image in near_duplicates)
    return {
        "found": bool(p_value < SIGNIFICANCE_LEVEL),
        "p_value": float(p_value),
        "question_prior_accuracy": 100 * counts["prior"] / len(test),
        "same_image_lookup_accuracy": 100 * counts["lookup"] / len(test),
        "lookup_gain": gain.points,
        "lookup_gain_low": gain.low,
        "lookup_gain_high": gain.high,
        "test_images": len(near_duplicates),
        "images_in_training": identical_count,
        "images_nearly_in_training": sum(map(bool, near_duplicates.values())) - identical_count,
        "test_questions": len(test),
        **{f"questions_with_{name}": counts[name] for name in conditions if name.startswith("same")},
    }


def find_near_duplicates(train: Sequence[Record], test: Sequence[Record]) -> dict[str, list[str]]:
    """Map each test image's pixel hash to those of its identical or near-duplicate training images."""
    (train_hashes, train_vectors), (test_hashes, test_vectors) = _embed_thumbnails(train), _embed_thumbnails(test)
    matches: dict[str, set[str]] = {pixel_hash: set() for pixel_hash in test_hashes}
    for pixel_hash in matches.keys() & set(train_hashes):
        matches[pixel_hash].add(pixel_hash)
    for start in range(0, len(test_hashes), BATCH_SIZE):
        correlations = test_vectors[start : start + BATCH_SIZE] @ train_vectors.T
        for row, column in (correlations >= NEAR_DUPLICATE_CORRELATION).nonzero().tolist():
            matches[test_hashes[start + row]].add(train_hashes[column])
    return {pixel_hash: sorted(found) for pixel_hash, found in matches.items()}


def _embed_thumbnails(records: Sequence[Record]) -> tuple[list[str], Tensor]:
    """A volume is represented by its middle slice."""
    sources = (source for record in records for source in record.sources)
    images = {s.pixel_hash: s.slices[len(s.slices) // 2] if s.slices else s for s in sources}
    thumbnails, _ = load_thumbnails({image.file_hash: image.path for image in images.values()})
    pixels = torch.stack([thumbnails[image.file_hash]["grey"].flatten() for image in images.values()]).float()
    return list(images), F.normalize(pixels - pixels.mean(1, keepdim=True))
