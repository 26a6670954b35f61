"""How the strata of a confounder relate to the answers, estimated from counts of the training records.

By Bayes' rule, P(a | v, q, s) is proportional to P(a | do(v, q)) P(s | q, a) for a stratum s. The second factor, the
propensity, gives the estimators their logit offsets and their weights.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary
from dci_lightning.data.records import QUESTION_CONFOUNDER, Record
from dci_lightning.data.words import split_words

# Pseudo-counts that shrink P(s | a) toward P(s), and the candidates for shrinking P(s | q, a) toward P(s | a).
ANSWER_SHRINKAGE = 2.0
TEMPLATE_SHRINKAGES = (1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
# A cell that is empty although this many records were expected has no overlap.
MIN_EXPECTED_COUNT = 5
MAX_WEIGHT = 20.0
UNKNOWN_STRATUM = -1


class Template(NamedTuple):
    """The k answers of one question, and their counts (k, S) in each stratum."""

    answers: np.ndarray
    counts: np.ndarray


class Propensities:
    """P(s | q, a), and the question's own answer prior if that is a declared confounder.

    Args:
        training: The training records.
        strata: By id, the stratum of those and of any other records to be weighted.

    Attributes:
        overlap: The share of training records whose answer occurs in more than one stratum.
    """

    def __init__(self, training: Sequence[Record], strata: Mapping[str, str]) -> None:
        answers = self.answers = AnswerVocabulary.from_training(record.answer for record in training)
        self.strata, self.adjusts_question = strata, QUESTION_CONFOUNDER in training[0].confounders
        self.indices = {name: index for index, name in enumerate(sorted({strata[r.id] for r in training}))}
        stratum_indices = np.array([self.indices[strata[record.id]] for record in training])
        answer_indices = np.array([answers.get_index(record.answer) for record in training])
        self.shares = np.bincount(stratum_indices) / len(training)
        self.counts = np.zeros((len(answers), len(self.indices)))
        np.add.at(self.counts, (answer_indices, stratum_indices), 1)
        self.overlap = float(((self.counts > 0).sum(1) > 1)[answer_indices].mean())
        propensities = self._shrink_by_answer(self.counts, self.counts.sum(1, keepdims=True), self.shares)
        self.answer_offsets = np.where(self.counts > 0, np.log(propensities / self.shares), 0).T.astype(np.float32)

        self.stratum_words = _find_stratum_words(training, stratum_indices, self.shares)
        self._keys: dict[str, str] = {}
        cells: dict[str, dict[int, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(len(self.indices))))
        record_cells = [cells[self.get_template_key(r)][answers.get_index(r.answer)] for r in training]
        for cell, stratum in zip(record_cells, stratum_indices, strict=True):
            cell[stratum] += 1
        self.templates = {key: Template(np.array([*c]), np.array([*c.values()])) for key, c in cells.items()}

        # The shrinkage that best predicts each record's stratum from the other records.
        own_cells = np.array(record_cells)
        count, total = own_cells[np.arange(len(training)), stratum_indices] - 1, own_cells.sum(1) - 1
        answer_counts = self.counts[answer_indices, stratum_indices] - 1, self.counts.sum(1)[answer_indices] - 1
        prior = self._shrink_by_answer(*answer_counts, self.shares[stratum_indices])
        self.shrinkage = max(TEMPLATE_SHRINKAGES, key=lambda k: np.log((count + k * prior) / (total + k)).sum())

    @staticmethod
    def _shrink_by_answer(count: np.ndarray, total: np.ndarray, share: np.ndarray | float) -> np.ndarray:
        return (count + ANSWER_SHRINKAGE * share) / (total + ANSWER_SHRINKAGE)

    def get_template_key(self, record: Record) -> str:
        """The finding, or else the question without the words that reveal its stratum, which are confounders too."""
        if record.finding:
            return f"={record.finding} {record.is_negated}"
        if (question := record.question) not in self._keys:
            self._keys[question] = " ".join(word for word in split_words(question) if word not in self.stratum_words)
        return self._keys[question]

    def _compute_log_ratios(self, template: Template, stratum: int, own_answer: int) -> np.ndarray:
        """Log P(s | q, a) / P(s) for the template's answers, without one record of `own_answer`.

        It is 0 where the stratum has no overlap, so that an answer that is impossible there is still trained against.
        """
        is_own = template.answers == own_answer
        count, total = template.counts[:, stratum] - is_own, template.counts.sum(1) - is_own
        answer_counts = self.counts[template.answers]
        answer_count = answer_counts[:, stratum] - is_own
        prior = self._shrink_by_answer(answer_count, answer_counts.sum(1) - is_own, self.shares[stratum])
        propensity = (count + self.shrinkage * prior) / (total + self.shrinkage)
        has_overlap = (answer_count > 0) & ((count > 0) | (total * prior < MIN_EXPECTED_COUNT))
        return np.where(has_overlap, np.log(propensity / self.shares[stratum]), 0)

    def compute_offsets(self, record: Record, stratum_share: float = 1.0) -> np.ndarray:
        """What the confounders alone add to a training record's logits (A,)."""
        index, template = self.indices[self.strata[record.id]], self.templates[self.get_template_key(record)]
        offsets = self.answer_offsets[index].copy()
        offsets[template.answers] = self._compute_log_ratios(template, index, self.answers.get_index(record.answer))
        offsets *= stratum_share
        if self.adjusts_question:
            # Relative to the most frequent answer, so that the answers that the question never has stay implausible.
            totals = template.counts.sum(1)
            offsets[template.answers] += np.log(totals / totals.max())
        return offsets

    def compute_weights(self, records: Iterable[Record], is_training: bool) -> dict[str, float]:
        """By id, the inverse-propensity weights, under which the confounders do not predict the answer."""
        return {record.id: self._compute_weight(record, is_training) for record in records}

    def _compute_weight(self, record: Record, is_training: bool) -> float:
        index, answer = self.indices.get(self.strata[record.id], UNKNOWN_STRATUM), self.answers.get_index(record.answer)
        template = self.templates.get(self.get_template_key(record))
        weight, rows = 1.0, np.flatnonzero(template.answers == answer).tolist() if template else []
        if index != UNKNOWN_STRATUM and template and rows:
            log_ratios = self._compute_log_ratios(template, index, answer if is_training else UNKNOWN_INDEX)
            weight /= np.exp(log_ratios[rows[0]])
        elif index != UNKNOWN_STRATUM and answer != UNKNOWN_INDEX:
            weight /= np.exp(self.answer_offsets[index, answer])
        if self.adjusts_question and template:
            totals = template.counts.sum(1)
            weight *= totals.mean() / (totals[rows[0]] if rows else 1)
        return min(float(weight), MAX_WEIGHT)


def _find_stratum_words(training: Sequence[Record], stratum_indices: np.ndarray, shares: np.ndarray) -> set[str]:
    """The words that are in most questions of some strata, and absent from the others."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for record, stratum in zip(training, stratum_indices.tolist(), strict=True):
        for word in set(split_words(record.question)):
            counts[word][stratum] += 1
    sizes = shares * len(training)
    return {
        word
        for word, by_stratum in counts.items()
        if len(by_stratum) < len(shares) and all(count > sizes[stratum] / 2 for stratum, count in by_stratum.items())
    }
