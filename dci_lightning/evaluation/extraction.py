"""The rule that reduces a free-text prediction to the one answer that it gives.

It reads the prediction, the question, its choices, and the pooled answers of all the scored questions. It never
reads which of those answers belongs to the question.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from string import ascii_lowercase
from typing import NamedTuple

from dci_lightning.data.choices import resolve_choice
from dci_lightning.data.records import Record
from dci_lightning.data.wording import CONJUNCTIONS, QUESTION_WORDS
from dci_lightning.evaluation.final_answers import list_final_texts
from dci_lightning.evaluation.mentions import KnownAnswers, Mention, Tokens, get_answer_key, tokenize_text

# The spellings of each polarity. The first is the default.
POLARITIES = (("yes", "true", "y"), ("no", "false", "n"))
_POLARITY_INDICES = {word: index for index, words in enumerate(POLARITIES) for word in words}
_AUXILIARIES = frozenset(("is", "are", "was", "were", "do", "does", "did", "can", "could", "has", "have", "should"))
_NEGATIONS_BEFORE = frozenset(
    ("no", "not", "never", "without", "neither", "nor", "absence", "unlike", "unlikely", *"不没无未非")
)
_NEGATIONS_AFTER = frozenset(("not", "absent", "unlikely", "excluded", "ruled", "incorrect", "wrong"))
_MODALITIES = frozenset(("ct", "mri", "xray", "ultrasound", "pet"))
_MODALITY_QUESTION = re.compile(r"modalit|techni|\b(?:type|kind) of (?:\w+ )?(?:imag|scan|study)|\btaken\b|\bacquired")
_IMAGE_REFERENCE = re.compile(r"\b(?:the|this) (?:\w+ )?(?:x-ray|radiograph|ct|mri)\b")
# Clauses that explain an answer, unless they offer an alternative, and comparisons that name the rejected option.
_EXPLANATION = re.compile(
    r"(?:, (?:which|where|as|indicating|meaning|causing)|\b(?:specifically|such as|including|because|among))\b"
    r"(?! (?:could|may|might|well)\b)[^.;\n]*|\b(?:rather than|instead of)\b[^.,;\n]*"
)
_COMPARISON = re.compile(r"\b(\w+) (?:in size )?(?:than|(?:when )?compared (?:to|with))\b[^.,;\n]*")
_NEW_CLAUSE = re.compile(r"\band (?=(?:it|this|there|they|is|are|has|shows|appears)\b)")
_OPTION_LETTER = re.compile(r"^\(?([a-z])(?:[).:,]|$| (?:or|and|is)\b)|\b(?:option|choice) \(?([a-z])\b|\(([a-z])\)")
_LISTED_LETTER = re.compile(r"(?<![\w'’-])([a-z])(?:[).:,]|$| or\b| and\b)", re.MULTILINE)
# The number of words after a comma within which "and" or "or" makes it part of a list.
_MAX_LIST_WORDS = 6


class Extraction(NamedTuple):
    """`text` is the answer. If none was found, it is the final text, or empty if that hedges or negates."""

    text: str
    is_extracted: bool


_REJECTED = Extraction("", False)


class _Question(NamedTuple):
    """`options` are the keys of the known answers that it offers, and `is_polar` means that it expects yes or no."""

    stems: frozenset[str]
    options: frozenset[tuple[str, ...]]
    is_polar: bool
    asks_modality: bool
    asks_count: bool


def extract_answers(records: Sequence[Record], predictions: Sequence[str]) -> list[Extraction]:
    answers = tuple(answer for record in records for answer in record.accepted_answers)
    inputs = tuple((text, r.question, r.choices) for r, text in zip(records, predictions, strict=True))
    return list(_extract_all(answers, inputs))


# A command scores the same predictions and then writes or compares them.
@lru_cache(4)
def _extract_all(answers: tuple[str, ...], inputs: tuple[tuple[str, str, tuple[str, ...]], ...]) -> list[Extraction]:
    known_answers = KnownAnswers(answers)

    @cache
    def parse_question(question: str) -> _Question:
        return _parse_question(question, known_answers)

    @cache
    def extract_answer(prediction: str, question: str, choices: tuple[str, ...]) -> Extraction:
        candidates = _index_choices(choices) if choices else known_answers
        if answer := candidates.get_answer(prediction):
            return Extraction(answer, True)
        for text in (texts := list_final_texts(prediction)):
            if text != prediction and (answer := candidates.get_answer(text)):
                return Extraction(answer, True)
            if extraction := _extract_from_text(text.casefold(), parse_question(question), choices, candidates):
                return extraction
        return Extraction(texts[0], False)

    return [extract_answer(*arguments) for arguments in inputs]


@lru_cache(2**10)
def _index_choices(choices: tuple[str, ...]) -> KnownAnswers:
    return KnownAnswers(choices)


def _parse_question(question: str, known_answers: KnownAnswers) -> _Question:
    tokens, options = tokenize_text(question), []
    if has_options := not CONJUNCTIONS.isdisjoint(tokens.words):
        parts = re.split(rf"[,，]|\b(?:{'|'.join(CONJUNCTIONS)})\b|还是", question.casefold())
        *listed, before, after = map(tokenize_text, parts if len(parts) > 1 else ["", question])
        options = known_answers.find_mentions(before)[-1:] + known_answers.find_mentions(after)[:1]
        options += [m for part in listed for m in known_answers.find_mentions(part) if m.end == len(part.words)]
    # In "Is there an organ which…", the auxiliary comes first.
    first_word = next((word for word in tokens.words if word in QUESTION_WORDS or word in _AUXILIARIES), None)
    return _Question(
        frozenset(tokens.stems),
        frozenset(get_answer_key(mention.answer) for mention in options),
        first_word in _AUXILIARIES and not has_options,
        bool(_MODALITY_QUESTION.search(question.casefold()))
        or sum(_is_modality(mention.answer) for mention in options) > 1,
        "how many" in question.casefold(),
    )


def _extract_from_text(
    text: str, question: _Question, choices: tuple[str, ...], candidates: KnownAnswers
) -> Extraction | None:
    """Return None if `text` names no answer at all."""
    tokens = tokenize_text(text)
    polar_answer = _extract_polarity(tokens, candidates)
    if polar_answer == _REJECTED or (polar_answer and question.is_polar):
        return polar_answer
    answers = _find_named_answers(text, question, candidates, bool(choices))
    if answers is not None and choices:
        answers |= _find_lettered_choices(text, choices)
    if answers is None or len(answers) > 1:
        return _REJECTED
    if answers and (choices or not question.is_polar or question.options):
        return Extraction(answers.pop(), True)
    # "No mass is seen" answers "Is there a mass or a nodule?", and "yes" or "no" can be the truth of any question.
    return polar_answer


def _extract_polarity(tokens: Tokens, candidates: KnownAnswers) -> Extraction | None:
    """Read a leading yes or no, in the spelling that `candidates` has."""
    words, separators = tokens.words, [*tokens.separators, "."]
    if not words or (polarity := _POLARITY_INDICES.get(words[0])) is None:
        return None
    # These also begin "true lumen" and "N 2".
    if words[0] not in ("yes", "no") and not separators[1]:
        return None
    opposites = [index for index, word in enumerate(words) if word in POLARITIES[1 - polarity][:2]]
    # In "Yes, there is no mass", "no" is a determiner.
    if any(
        words[index] == "yes" or separators[index + 1] or words[index + 1] in CONJUNCTIONS or words[index - 1] == "or"
        for index in opposites
    ) or (opposites and _is_enumeration(tokens, candidates)):
        return _REJECTED
    return Extraction(
        next(filter(None, map(candidates.get_answer, POLARITIES[polarity])), POLARITIES[polarity][0]), True
    )


def _find_lettered_choices(text: str, choices: tuple[str, ...]) -> set[str]:
    by_letter = dict(zip(ascii_lowercase, choices, strict=False))
    if choice := resolve_choice(text, by_letter, False):
        return {choice}
    words = tokenize_text(text).words
    if len(words) > 1 and by_letter.keys() >= set(words):
        return set(choices)
    letters = {"".join(groups) for groups in _OPTION_LETTER.findall(text)}
    if letters and re.search(r"\bnot (?:option|choice|correct|\()|\bincorrect\b", text):
        return set(choices)
    letters.update(_LISTED_LETTER.findall(text) if letters else ())
    return {by_letter[letter] for letter in letters if letter in by_letter}


def _find_named_answers(text: str, question: _Question, candidates: KnownAnswers, has_choices: bool) -> set[str] | None:
    """Return the answers that `text` affirms, or None if it lists alternatives or only negates."""
    tokens = tokenize_text(text)
    if _is_enumeration(tokens, candidates):
        return None
    text = _NEW_CLAUSE.sub(". ", _EXPLANATION.sub("", text))
    if not question.asks_modality:
        text = _IMAGE_REFERENCE.sub("image", text)
    if question.asks_count:
        text = re.sub(r"\bno (?=\w)", "0 ", text)
    # "X is larger than Y" answers "Which is larger?", and not "Which is smaller?".
    if "than" in text or "compared" in text:
        text = _COMPARISON.sub(lambda m: m[1] if question.stems.issuperset(tokenize_text(m[1]).stems) else m[0], text)
    tokens = tokenize_text(text)
    stems = tokens.stems
    mentions = [
        mention
        for mention in candidates.find_mentions(tokens)
        if stems[mention.start] not in ("yes", "no") or mention.end > mention.start + 1
        # A sentence repeats the question's words, which are then not its answer.
        if has_choices
        or get_answer_key(mention.answer) in question.options
        or not question.stems.issuperset(stems[mention.start : mention.end])
    ]
    # "A CT of the chest" has an answer of each kind, and the question selects one.
    mentions = [mention for mention in mentions if _is_modality(mention.answer) == question.asks_modality] or mentions
    if question.asks_count:
        mentions = [mention for mention in mentions if tokens.words[mention.start].isdigit()] or mentions
    # In "the right lobe of the liver", the second mention only locates the first.
    mentions = mentions[:1] + [mention for mention in mentions[1:] if tokens.words[mention.start - 1] != "of"]
    negated = {mention.answer for mention in mentions if _is_negated(tokens, mention)}
    affirmed = [mention for mention in mentions if mention.answer not in negated]
    if (negated and not affirmed) or any(_is_listed(tokens, mention) for mention in affirmed):
        return None
    return {mention.answer for mention in affirmed}


def _is_enumeration(tokens: Tokens, candidates: KnownAnswers) -> bool:
    """Whether the text consists of nothing but several known answers, other than as in "chest X-ray"."""
    if not all(word in CONJUNCTIONS or candidates.has_word(word) for word in tokens.words):
        return False
    mentions = candidates.find_mentions(tokens)
    if [_is_modality(mention.answer) for mention in mentions] == [False, True] and not any(tokens.separators[1:]):
        return False
    word_count = sum(word not in CONJUNCTIONS for word in tokens.words)
    return len({m.answer for m in mentions}) > 1 and sum(m.end - m.start for m in mentions) >= word_count


def _is_modality(answer: str) -> bool:
    return not _MODALITIES.isdisjoint(get_answer_key(answer))


def _is_negated(tokens: Tokens, mention: Mention) -> bool:
    words, separators = tokens
    start = next(index for index in range(mention.start, -1, -1) if separators[index] in (".", ","))
    end = next((index for index in range(mention.end, len(words)) if separators[index] in (".", ",")), len(words))
    return words[mention.start - 1 : mention.start] == ("non",) or not (
        _NEGATIONS_BEFORE.isdisjoint(words[start : mention.start])
        and _NEGATIONS_AFTER.isdisjoint(words[mention.end : end])
    )


def _is_listed(tokens: Tokens, mention: Mention) -> bool:
    """Whether `mention` is one of several alternatives, which need not be known answers."""
    words, separators = tokens
    if separators[mention.start] == "and" or (mention.start and words[mention.start - 1] in CONJUNCTIONS):
        return True
    has_comma = separators[mention.end : mention.end + 1] == (",",)
    for index in range(mention.end, min(len(words), mention.end + (_MAX_LIST_WORDS if has_comma else 1))):
        if separators[index] == ".":
            break
        if separators[index] == "and" or words[index] in CONJUNCTIONS:
            return True
    return False
