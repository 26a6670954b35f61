"""The answers that a batch's questions may receive, and their columns in the scores."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary, normalize_text

# The weight of the mean over all answers, which decides the score of a choice that resembles none.
MEAN_SCORE_WEIGHT = 1e-3


class Candidates:
    """The columns are the A training answers, then K slots for each question's own candidates.

    A multiple-choice question has its choices in the slots, and no other candidate. One that asks for one of its
    own options has only the training answers that are plausible for it.
    """

    def __init__(
        self,
        vocabulary: AnswerVocabulary,
        choices: Sequence[Sequence[str]],
        options: Sequence[Sequence[str]] | None = None,
        plausible: Sequence[list[int] | None] | None = None,
    ) -> None:
        """By question: its `choices`, the `options` that fill its slots, and its `plausible` training answers."""
        self.vocabulary, self.slots = vocabulary, options or choices
        # By row, the training answers that remain, where some are excluded.
        self.restrictions = {
            index: set(indices or ())
            for index, indices in enumerate(plausible or [None] * len(choices))
            if choices[index] or indices is not None
        }
        self.slot_count = max(map(len, self.slots))

    def get_text(self, row: int, column: int) -> str | None:
        """None if the column is not a candidate for that question."""
        if (slot := column - len(self.vocabulary)) < 0:
            return self.vocabulary.texts[column] if self._is_allowed(row, column) else None
        return self.slots[row][slot] if slot < len(self.slots[row]) else None

    def _is_allowed(self, row: int, answer_index: int) -> bool:
        return answer_index != UNKNOWN_INDEX and answer_index in self.restrictions.get(row, (answer_index,))

    def select(self, scores: Tensor) -> Tensor:
        """Map the decoder's scores to (B, A + K), with -inf where a column is not a candidate."""
        scores = scores[:, : len(self.vocabulary) + self.slot_count]
        return scores.where(self.mask.to(scores.device), -torch.inf) if self.slot_count or self.restrictions else scores

    @cached_property
    def mask(self) -> Tensor:
        """True (B, A + K) where a column is a candidate."""
        answer_count = len(self.vocabulary)
        ends = torch.tensor([answer_count + len(row) for row in self.slots])
        mask = torch.arange(answer_count + self.slot_count) < ends[:, None]
        mask[list(self.restrictions), :answer_count] = False
        pairs = [(row, index) for row, indices in self.restrictions.items() for index in indices]
        mask[[row for row, _ in pairs], [index for _, index in pairs]] = True
        return mask

    def rank(self, scores: Tensor, count: int) -> Tensor:
        """Return the columns (B, at most `count`) of the highest of `select`'s scores."""
        answer_count = len(self.vocabulary)
        slots = torch.arange(answer_count, scores.shape[1], device=scores.device).expand(len(scores), -1)
        columns = torch.cat([scores[:, :answer_count].topk(min(count, answer_count)).indices, slots], 1)
        # Slots that training lacks tie, and only a stable sort orders them alike on every device.
        return columns.gather(1, scores.gather(1, columns).argsort(descending=True, stable=True)[:, :count])

    @cached_property
    def yes_no_masks(self) -> Tensor:
        """True (2, B, A + K) at the candidates yes and no."""
        return torch.stack([self.find_columns([[text]] * len(self.slots)) for text in ("yes", "no")])

    def compute_margins(self, scores: Tensor) -> Tensor:
        """Return the log-odds (B,) of yes against no. They are not finite unless both are candidates."""
        yes, no = scores.masked_fill(~self.yes_no_masks.to(scores.device), -torch.inf).amax(2)
        return yes - no

    def replace_margins(self, scores: Tensor, margins: Tensor) -> Tensor:
        """Where both are candidates, divide the probability of yes and no anew. The other answers keep theirs."""
        is_yes, is_no = masks = self.yes_no_masks.to(scores.device)
        is_replaced = (is_yes | is_no) & masks.any(2).all(0)[:, None]
        total = scores.where(is_replaced, torch.finfo(scores.dtype).min).logsumexp(1, keepdim=True)
        return (total + F.logsigmoid(margins[:, None].where(is_yes, -margins[:, None]))).where(is_replaced, scores)

    def find_columns(self, answers: Sequence[Sequence[str]]) -> Tensor:
        """Return a mask (B, A + K) that is true where a candidate is one of that question's `answers`."""
        rows, columns, answer_count = [], [], len(self.vocabulary)
        for row, (texts, slots) in enumerate(zip(answers, self.slots, strict=True)):
            normalized = set(map(normalize_text, texts if slots else ()))
            matches = [answer_count + slot for slot, text in enumerate(slots) if normalize_text(text) in normalized]
            matches += [index for index in map(self.vocabulary.get_index, texts) if self._is_allowed(row, index)]
            rows += [row] * len(matches)
            columns += matches
        mask = torch.zeros(len(answers), answer_count + self.slot_count, dtype=torch.bool)
        mask[rows, columns] = True
        return mask


class ClassifierCandidates(Candidates):
    """A classifier has no output for the slots, so a choice takes the score of the training answer that it equals.

    Any other choice gets the weighted mean score of the answers that are spelled like it.
    """

    def __init__(self, vocabulary: AnswerVocabulary, choices: Sequence[Sequence[str]]) -> None:
        super().__init__(vocabulary, choices)
        rows = [[*map(self.vocabulary.get_index, row)] + [0] * (self.slot_count - len(row)) for row in choices]
        self.indices = torch.tensor(rows, dtype=torch.long)
        self.unseen_positions = (self.indices == UNKNOWN_INDEX).nonzero().tolist()
        if self.unseen_positions:
            unseen_texts = [choices[row][slot] for row, slot in self.unseen_positions]
            self.neighbor_indices, self.neighbor_weights = _get_neighbors(vocabulary).find_neighbors(unseen_texts)

    def select(self, scores: Tensor) -> Tensor:
        if not self.slot_count:
            return scores
        slot_scores = scores.gather(1, self.indices.clamp(min=0).to(scores.device))
        if self.unseen_positions:
            rows, slots = torch.tensor(self.unseen_positions, device=scores.device).T
            indices, weights = self.neighbor_indices.to(scores.device), self.neighbor_weights.to(scores)
            total = (scores[rows[:, None], indices] * weights).sum(1) + MEAN_SCORE_WEIGHT * scores.mean(1)[rows]
            slot_scores = slot_scores.index_put((rows, slots), total / (weights.sum(1) + MEAN_SCORE_WEIGHT))
        return super().select(torch.cat([scores, slot_scores], 1))


@lru_cache(4)
def _get_neighbors(vocabulary: AnswerVocabulary) -> Any:
    # Imported late: scikit-learn takes a second to import, and only multiple-choice questions need it.
    from dci_lightning.models.base.neighbors import AnswerNeighbors

    return AnswerNeighbors(vocabulary.texts)
