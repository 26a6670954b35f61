"""The answers that a batch's questions may receive, and their columns in the scores."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from dci_lightning.data.answers import UNKNOWN_INDEX, normalize_text
from dci_lightning.models.lexicon import Lexicon


class Candidates:
    """The columns are the A training answers, then K slots for each question's own candidates.

    A multiple-choice question has its choices in the slots, and no other candidate. One that asks for one of its
    own options has only the training answers that are plausible for it.
    """

    def __init__(self, lexicon: Lexicon, questions: Sequence[str], choices: Sequence[Sequence[str]]) -> None:
        rows = list(map(lexicon.parse_question, questions, choices))
        self.questions, self.choices = questions, choices
        self.vocabulary, self.slots = lexicon.answers, [row.slots for row in rows]
        # By row, the training answers that remain, where some are excluded.
        self.restrictions = {
            index: set(row.plausible or ())
            for index, row in enumerate(rows)
            if choices[index] or row.plausible is not None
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
