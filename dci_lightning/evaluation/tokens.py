"""The answer normalization of the VQA benchmark, and token overlap under it."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from dci_lightning.data.answers import normalize_text

PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`,?!')
ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
NUMERALS = {"none": "0"} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_DIGIT_SEPARATOR = re.compile(r"\d,\d")
_NON_DECIMAL_PERIOD = re.compile(r"\.(?!\d)")
_CONTRACTION = re.compile(
    r"\w+n't('ve)?|\w+'ve|(he|how|that|there|they|what|when|where|who|why|you)'(d|ll|re|s)|it'(d|ll)|o'clock"
)


@lru_cache(maxsize=2**16)
def tokenize_answer(text: str) -> tuple[str, ...]:
    """Return the words of `text` under the VQA normalization. One that it would erase, such as "A", is kept."""
    original = text = normalize_text(text)
    has_digit_separator = _DIGIT_SEPARATOR.search(original)
    for mark in PUNCTUATION.intersection(original):
        is_deleted = has_digit_separator or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if is_deleted else " ")
    words = [NUMERALS.get(word, word) for word in _NON_DECIMAL_PERIOD.sub("", text).split() if word not in ARTICLES]
    words = words or original.split()
    return tuple(word.replace("'", "") if "'" in word and _CONTRACTION.fullmatch(word) else word for word in words)


def is_normalized_match(prediction: str, answers: Iterable[str]) -> bool:
    """Whether `prediction` has words, and equals one of `answers` under the VQA normalization."""
    expected = [*map(tokenize_answer, answers)]
    # The normalization keeps every alphabetic word but the articles, so most sentences are too long to match.
    min_length = sum(word not in ARTICLES for word in filter(str.isalpha, prediction.casefold().split()))
    if min_length > max(map(len, expected)):
        return False
    return bool(tokens := tokenize_answer(prediction)) and tokens in expected


@lru_cache(maxsize=2**16)
def compute_token_overlap(prediction: str, answer: str) -> tuple[float, float]:
    """Return the F1 and the recall of the words of `prediction`, as multisets, from 0 to 1."""
    predicted, expected = tokenize_answer(prediction), tokenize_answer(answer)
    shared_count = (Counter(predicted) & Counter(expected)).total()
    if not shared_count:
        return 0.0, 0.0
    return 2 * shared_count / (len(predicted) + len(expected)), shared_count / len(expected)
