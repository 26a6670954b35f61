"""The medical concepts that D_t is built from."""

import re
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files

_LINES = files(__package__).joinpath("stop_words.txt").read_text(encoding="utf-8").splitlines()
STOP_WORDS = frozenset(word for line in _LINES if not line.startswith("#") for word in line.split())
# Chinese has no spaces, so its stop words are what separates one concept from the next.
_CHINESE_STOP_WORD_PATTERN = re.compile(
    "|".join(sorted((w for w in STOP_WORDS if not w.isascii()), key=lambda w: (-len(w), w)))
)
_WORD_PATTERN = re.compile(r"[^\W\d_][^\W_]*(?:-[^\W_]+)*")


def extract_content_words(question: str) -> set[str]:
    return set(_WORD_PATTERN.findall(_CHINESE_STOP_WORD_PATTERN.sub(" ", question.casefold()))) - STOP_WORDS


def find_frequent_concepts(questions: Iterable[str], limit: int) -> list[str]:
    """The `limit` content words with the highest document frequency, with a plural counted under its singular."""
    word_sets = list(map(extract_content_words, questions))
    vocabulary = set().union(*word_sets)
    counts: Counter[str] = Counter()
    for words in word_sets:
        counts.update({w[:-1] if w.endswith("s") and w[:-1] in vocabulary else w for w in words})
    concepts = (word for word in counts if len(word) > 1 or not word.isascii())
    return sorted(concepts, key=lambda word: (-counts[word], word))[:limit]
