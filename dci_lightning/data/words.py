"""The words of a text."""

import re
from itertools import pairwise

from dci_lightning.data.answers import normalize_text

# Chinese and Japanese have no spaces, so each of their characters is a word.
WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def split_words(text: str) -> list[str]:
    return WORD_PATTERN.findall(normalize_text(text))


def extract_question_terms(question: str) -> list[str]:
    """The words, then the word pairs. The first word is also paired with the start of the text."""
    words = split_words(question)
    return [*words, *map(" ".join, pairwise(["^", *words]))]
