"""A generative model's candidates: a question's choices, or else yes, no and the generated text."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary, is_yes_or_no, normalize_text
from dci_lightning.data.words import split_words
from dci_lightning.models.base.candidates import Candidates
from dci_lightning.models.generative.likelihood import Likelihoods

YES_AND_NO = ("yes", "no")
# In nats, by which the generated answer to an open question stays ahead of yes and no.
OPEN_ANSWER_MARGIN = 1e-3


class ScoredAnswers(NamedTuple):
    """Each question's candidate `texts`, and their log-likelihoods (B, K + 1). The last is that of any other text."""

    texts: list[tuple[str, ...]]
    scores: Tensor


class GeneratedCandidates(Candidates):
    """The last column counts against the confidence, and is never the answer."""

    def __init__(self, texts: Sequence[Sequence[str]]) -> None:
        super().__init__(AnswerVocabulary([]), texts)
        self.slot_count += 1

    @cached_property
    def mask(self) -> Tensor:
        return torch.ones(len(self.slots), self.slot_count, dtype=torch.bool)

    def rank(self, scores: Tensor, count: int) -> Tensor:
        return super().rank(scores[:, :-1], count)


def compute_remainder(scores: Tensor) -> Tensor:
    """Return the log-probability of the texts other than those with the log-likelihoods `scores` (*, K)."""
    return (-scores.logsumexp(-1).clamp(max=-1e-7).expm1()).log()


def collect_answers(
    likelihoods: Likelihoods, choices: Sequence[tuple[str, ...]], vocabulary: AnswerVocabulary
) -> ScoredAnswers:
    """`likelihoods` scored each question's `choices`, or `YES_AND_NO` if it has none."""

    def get_training_spelling(text: str) -> str:
        return text if (index := vocabulary.get_index(text)) == UNKNOWN_INDEX else vocabulary.texts[index]

    all_texts, rows, remainders = [], [], []
    for texts, scores, generated in zip(choices, likelihoods.scores, likelihoods.generated, strict=True):
        remainder = scores.new_tensor(-torch.inf)
        if generated is not None:
            texts, scores = _add_generated_answer(scores, *generated)
            texts, remainder = tuple(map(get_training_spelling, texts)), compute_remainder(scores)
        all_texts.append(texts)
        rows.append(scores)
        remainders.append(remainder)
    length = max(map(len, rows))
    padded = torch.stack([F.pad(row, (0, length - len(row)), value=-torch.inf) for row in rows])
    return ScoredAnswers(all_texts, torch.cat([padded, torch.stack(remainders)[:, None]], 1))


def _add_generated_answer(scores: Tensor, text: str, score: Tensor) -> tuple[tuple[str, ...], Tensor]:
    """`scores` are those of yes and no."""
    if is_yes_or_no(text):
        # It may be spelled otherwise than the text that was scored.
        scores, index = scores.clone(), YES_AND_NO.index(normalize_text(text))
        scores[index] = scores[index].maximum(score)
        return YES_AND_NO, scores
    if not set(split_words(text)[:1]) & set(YES_AND_NO):
        # A long answer is less probable than a short one, which must not turn an open question into a closed one.
        scores = scores - (scores.logsumexp(0) - score + OPEN_ANSWER_MARGIN).clamp(min=0)
    return (*YES_AND_NO, text), torch.cat([scores, score[None]])
