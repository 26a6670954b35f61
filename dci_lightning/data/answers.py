"""Answer normalization, and the vocabulary of training answers."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Self

UNKNOWN_INDEX = -1


def normalize_text(text: str) -> str:
    """Remove differences in letter case, whitespace and a trailing period, and no others."""
    words = unicodedata.normalize("NFC", text).casefold().split()
    return " ".join(words).rstrip(". ") or " ".join(words)


def is_yes_or_no(answer: str) -> bool:
    return normalize_text(answer) in ("yes", "no")


class AnswerVocabulary:
    """The training answers, each in its most frequent spelling."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = list(texts)
        self._indices = {normalize_text(text): index for index, text in enumerate(self.texts)}

    @classmethod
    def from_training(cls, answers: Iterable[str]) -> Self:
        counts = Counter(answer.strip() for answer in answers if answer.strip())
        spellings: dict[str, str] = {}
        for text in sorted(counts, key=lambda text: (-counts[text], text)):
            spellings.setdefault(normalize_text(text), text)
        return cls(spellings.values())

    def get_index(self, answer: str) -> int:
        """Return `UNKNOWN_INDEX` for an answer that does not occur in training."""
        return self._indices.get(normalize_text(answer), UNKNOWN_INDEX)

    def __len__(self) -> int:
        return len(self.texts)
