"""The content words of a question, its negations, and the options that it offers. English and Chinese."""

import re
import unicodedata
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

CHINESE = "\u3040-\u30ff\u3400-\u9fff"
NEGATIONS = frozenset(
    "no not without never none neither nor nothing absent absence lack lacks lacking missing free devoid negative "  # noqa: SIM905
    "except exclude excluded excluding ruled 不 没 无 未 非".split()
)
CONJUNCTIONS = frozenset(("or", "vs", "versus", "还是"))
QUESTION_WORDS = frozenset(("what", "whats", "which", "where", "how", "why", "when", "who"))
YES_OR_NO = frozenset(("yes", "no", "是", "是的", "不是", "否", "有", "没有", "包含", "不包含", "存在", "不存在"))


def _read_word_lists(name: str) -> list[list[str]]:
    lines = files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


_NEUTRAL_WORDS = [word for words in _read_word_lists("neutral_words.txt") for word in words]
_CHINESE_NEUTRAL_WORDS = sorted((word for word in _NEUTRAL_WORDS if not word.isascii()), key=len, reverse=True)
# Chinese has no spaces, so each character is a word, apart from those listed. 不张 (atelectasis) is no negation.
_WORD_PATTERN = re.compile(rf"还是|不张|{'|'.join(_CHINESE_NEUTRAL_WORDS)}|[{CHINESE}]|[^\W_{CHINESE}]+")
_REPLACEMENTS = (
    (r"\b(?:can['’]?t|cannot|won['’]t)\b|n['’]t\b|\b(?:is|are|does|do)nt\b", " not"),
    (r"\bnon[- ]", "non"),
    (r"\bx[- ]?ray", "xray"),
    (r"\brule[sd]? out\b", "ruled"),
    # These ask for yes or no, and negate nothing.
    (r"\byes ?(?:or|/) ?no\b|\bor not\W*$|\bwhether or not\b", ""),
    (r"(.)[不没]\1", r"\1"),
    (r"有无", "有"),
)
_SUFFIX_PATTERN = re.compile(r"(?<=[a-z]{3})(?:ies|ied|ings?|ed|es|(?<![su])s|e|y)$")
# In "Is there a mass or a nodule?", the answer may be yes or no.
_INCLUSIVE_PATTERN = re.compile(r"\b(?:there|any|either|evidence|signs?|contain|see)\b")


_SYNONYM_STEMS = {
    _SUFFIX_PATTERN.sub("", word): words[0] for words in _read_word_lists("synonyms.txt") for word in words
}


def stem_word(word: str) -> str:
    """Merge English inflections and synonyms. Prefixes and comparatives stay, as they change the meaning."""
    return _SYNONYM_STEMS.get(stem := _SUFFIX_PATTERN.sub("", word), stem)


_NEUTRAL_STEMS = frozenset(map(stem_word, _NEUTRAL_WORDS))


class Wording(NamedTuple):
    """A parsed question.

    Attributes:
        words: The content words, in order.
        negation: The first negating word, or None.
        has_options: Whether the question asks for one of the alternatives that it names.
        is_open: Whether it has a word such as "what" or "where".
    """

    words: tuple[str, ...]
    negation: str | None
    has_options: bool
    is_open: bool

    @property
    def stems(self) -> list[str]:
        return [stem_word(word) for word in self.words]

    @property
    def template(self) -> str:
        """Equal for questions that differ only in neutral words and inflections."""
        return " ".join(self.stems)

    def excludes_answer(self, answer: str) -> bool:
        """Whether the question asks for one of its options, and `answer` cannot be one."""
        if not self.has_options:
            return False
        text, stems = answer.casefold().strip(" ."), set(parse_wording(answer).stems)
        if text in YES_OR_NO or text in ("both", "neither"):
            return text in YES_OR_NO
        # An open question may name options without being limited to them.
        return not self.is_open and bool(stems) and stems.isdisjoint(self.stems)


@lru_cache(2**16)
def parse_wording(question: str) -> Wording:
    text = unicodedata.normalize("NFKC", question).casefold()
    for pattern, replacement in _REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    tokens = _WORD_PATTERN.findall(text)
    words = tuple(token for token in tokens if token in NEGATIONS or stem_word(token) not in _NEUTRAL_STEMS)
    has_options = not CONJUNCTIONS.isdisjoint(tokens) and not _INCLUSIVE_PATTERN.search(text)
    return Wording(
        # "What type of scan is this?" has only neutral words, so they are its content.
        tuple(word for word in words if word not in CONJUNCTIONS) or tuple(tokens),
        next((word for word in words if word in NEGATIONS), None),
        has_options,
        not QUESTION_WORDS.isdisjoint(tokens),
    )
