"""The occurrences of known answers in a text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.wording import CHINESE, stem_word
from dci_lightning.evaluation.tokens import ARTICLES, NUMERALS

# Each pattern follows a substring that it requires, whose absence is much faster to establish.
_SPELLINGS = (
    ("ra", re.compile(r"\b(?:x[- ]?rays?|radiograph[sy]?)\b"), "xray"),
    ("computed", re.compile(r"\bcomputed tomography\b"), "ct"),
    ("magnetic", re.compile(r"\bmagnetic resonance(?: imaging)?\b"), "mri"),
    ("n't", re.compile(r"n't\b"), " not"),
    ("n’t", re.compile(r"n’t\b"), " not"),
    ("cannot", re.compile(r"\bcannot\b"), "can not"),
    (",", re.compile(r",(?<=\d,)(?=\d{3}\b)"), ""),
)
# Unlike the VQA normalization, this keeps signs: "<5" is not ">5", and "A-" is not "A".
_TOKEN = re.compile(
    rf"[a-z]+\b|\d+(?:\.\d+)+|还是|[{CHINESE}]|[^\W_{CHINESE}]+|[<>+≤≥]|(?<=\w)-(?![\w-])|(?<!\w)-(?=\d)|[,、/.;:!?。\n]"
)
_CLAUSE_END, _COMMA, _AND = ".", ",", "and"
_SEPARATORS = (
    dict.fromkeys([*".;:!?。\n", "but", "however", "while", "whereas"], _CLAUSE_END)
    | dict.fromkeys(",、", _COMMA)
    | dict.fromkeys(["and", "/", "和"], _AND)
)
_stem_word = lru_cache(2**16)(stem_word)
# These may interrupt an answer, as in "left side of the lung" and "axial imaging plane".
_OPTIONAL_STEMS = frozenset(
    map(stem_word, "of side part portion region lobe frontal parietal temporal occipital scanning imaging".split())  # noqa: SIM905
)
_MAX_INTERRUPTED_WORDS = 6
Words = tuple[str, ...]


class Tokens(NamedTuple):
    """The words of a text without articles, and for each the separator before it: ".", ",", "and" or nothing."""

    words: Words
    separators: tuple[str, ...]

    @property
    def stems(self) -> list[str]:
        return [*map(_stem_word, self.words)]


def tokenize_text(text: str) -> Tokens:
    return _tokenize_folded_text(unicodedata.normalize("NFKC", text).casefold())


@lru_cache(2**16)
def _tokenize_folded_text(text: str) -> Tokens:
    for substring, pattern, replacement in _SPELLINGS:
        if substring in text:
            text = pattern.sub(replacement, text)
    words, separators, separator = [], [], _CLAUSE_END
    tokens = [*chain.from_iterable(map(_split_chunk, text.split(" "))), _CLAUSE_END]
    for token, following in pairwise(tokens):
        if token in _SEPARATORS:
            separator = separator if separator == _CLAUSE_END else _SEPARATORS[token]
        # In "type A" and "A+", the letter is no article.
        elif token not in ARTICLES or following in _SEPARATORS or following == "or" or not following[0].isalnum():
            words.append(token)
            separators.append(separator)
            separator = ""
    return Tokens(tuple(words), tuple(separators))


# Distinct texts share most of their space-separated chunks.
@lru_cache(2**16)
def _split_chunk(chunk: str) -> Words:
    return tuple(token if token == "none" else NUMERALS.get(token, token) for token in _TOKEN.findall(chunk))


@lru_cache(2**16)
def get_answer_key(answer: str) -> Words:
    """Return a key that is equal for spellings of one answer, such as "T2-weighted" and "T2 weighted"."""
    return tokenize_text(answer).words or tuple(normalize_text(answer).split())


class Mention(NamedTuple):
    """`answer` occurs as the words from `start` up to `end`."""

    answer: str
    start: int
    end: int


class KnownAnswers:
    """An index of answers, each in its most frequent spelling. The order of `answers` has no effect."""

    def __init__(self, answers: Iterable[str]) -> None:
        counts = Counter(filter(None, answers))
        self._by_text: dict[str, str] = {}
        self._by_key: dict[Words, str] = {}
        self._by_stems: dict[Words, str] = {}
        self._by_sorted_stems: dict[Words, set[Words]] = defaultdict(set)
        lengths = defaultdict(set)
        for answer in sorted(counts, key=lambda answer: (-counts[answer], answer)):
            stems = tuple(tokenize_text(answer).stems)
            self._by_text.setdefault(normalize_text(answer), answer)
            self._by_key.setdefault(get_answer_key(answer), answer)
            self._by_stems.setdefault(stems, answer)
            self._by_sorted_stems[tuple(sorted(stems))].add(stems)
            for stem in stems:
                lengths[stem].add(len(stems))
        self._lengths = {stem: sorted(values, reverse=True) for stem, values in lengths.items()}

    def get_answer(self, text: str) -> str | None:
        """Return the answer that the whole of `text` spells."""
        return self._by_text.get(normalize_text(text)) or self._by_key.get(get_answer_key(text))

    def has_word(self, word: str) -> bool:
        return _stem_word(word) in self._lengths

    def find_mentions(self, tokens: Tokens) -> list[Mention]:
        """Return the longest non-overlapping mentions. Inflection, synonyms and the order of words may differ."""
        stems, mentions = tokens.stems, list[Mention]()
        has_optional_words = not _OPTIONAL_STEMS.isdisjoint(stems)
        # By index, the number of consecutive words of one clause that occur in some answer.
        run_lengths: dict[int, int] = {}
        for index in reversed([index for index, stem in enumerate(stems) if stem in self._lengths]):
            is_continued = index + 1 in run_lengths and tokens.separators[index + 1] != _CLAUSE_END
            run_lengths[index] = 1 + run_lengths[index + 1] if is_continued else 1
        for start, run_length in reversed(run_lengths.items()):
            if mentions and start < mentions[-1].end:
                continue
            spans: list[Sequence[int]] = [
                range(start, start + length) for length in self._lengths[stems[start]] if length <= run_length
            ]
            if has_optional_words:
                spans = sorted([*spans, *self._list_interrupted_spans(tokens, stems, start)], key=len, reverse=True)
            for span in spans:
                if answer := self._match(tuple(tokens.words[i] for i in span), [stems[i] for i in span]):
                    mentions.append(Mention(answer, start, span[-1] + 1))
                    break
        return mentions

    def _list_interrupted_spans(self, tokens: Tokens, stems: Sequence[str], start: int) -> list[Sequence[int]]:
        """Return the index sequences from `start` that omit some of `_OPTIONAL_STEMS`, within one phrase."""
        prefixes, spans = list[tuple[int, ...]]([(start,)]), list[Sequence[int]]()
        for index in range(start + 1, min(len(stems), start + _MAX_INTERRUPTED_WORDS)):
            if tokens.separators[index] or not prefixes:
                break
            extended = [(*prefix, index) for prefix in prefixes] if stems[index] in self._lengths else []
            spans += [span for span in extended if len(span) <= index - start]
            prefixes = extended + prefixes if stems[index] in _OPTIONAL_STEMS else extended
        return spans

    def _match(self, words: Words, stems: list[str]) -> str | None:
        if not (orders := self._by_sorted_stems.get(tuple(sorted(stems)))):
            return None
        # "left lung, right" and "right lung, left" are different answers, so their order decides.
        order = next(iter(orders)) if len(orders) == 1 else tuple(stems)
        return self._by_key.get(words) or self._by_stems.get(order)
