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
from dci_lightning.evaluation.answer_kinds import Kind, get_accepted_kinds, get_answer_kind
from dci_lightning.evaluation.final_answers import list_final_texts
from dci_lightning.evaluation.mentions import KnownAnswers, Mention, Tokens, tokenize_text

# The spellings of each polarity. The first is the default.
POLARITIES = (("yes", "true", "y"), ("no", "false", "n"))
_POLARITY_INDICES = {word: index for index, words in enumerate(POLARITIES) for word in words}
_AUXILIARIES = frozenset(("is", "are", "was", "were", "do", "does", "did", "can", "could", "has", "have", "should"))
_NEGATIONS_BEFORE = frozenset(
    ("no", "not", "never", "without", "neither", "nor", "absence", "unlike", "unlikely", *"不没无未非")
)
_NEGATIONS_AFTER = frozenset(("not", "absent", "unlikely", "excluded", "ruled", "incorrect", "wrong"))
_IMAGE_REFERENCE = re.compile(r"\b(?:the|this) (?:\w+ )?(?:x-ray|radiograph|ct|mri)\b")
# Clauses that explain an answer, unless they offer an alternative.
_EXPLANATION = re.compile(
    r"(?:, (?:which|where|as|indicating|meaning|causing)|\b(?:specifically|such as|including|because|among))\b"
    r"(?! (?:could|may|might|well)\b)(?:[^.,;\n]*(?=, (?:and|or) )|[^.;\n]*)"
)
_REJECTED_OPTION = re.compile(r"(?:rather than|instead of)\b[^.,;\n]*")
_SPECIFICATION = re.compile(r", specifically( [^.;\n]*)")
_DEFINITION = re.compile(r"\. (?:the|an?) (\w+)[^.\n]*")
_QUALIFIER = re.compile(r"\b(?:or|not|no|could|may|might|unlikely|absent|but|however)\b|n['’]t\b")
_GENERIC_SUBJECTS = frozenset(tokenize_text("image picture scan patient answer").stems)
_SIDE_QUESTION = re.compile(r"\b(?:which|what) side\b", re.IGNORECASE)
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
    """`options` are the known answers that it offers, by their stems. `is_polar` means that it expects yes or no."""

    stems: frozenset[str]
    options: dict[frozenset[str], str]
    is_polar: bool
    kinds: tuple[Kind, ...] | None

    @property
    def asks_explanation(self) -> bool:
        return self.kinds == ()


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
    elif _SIDE_QUESTION.search(question):
        options = known_answers.find_mentions(tokenize_text("left. right"))
    # In "Is there an organ which…", the auxiliary comes first.
    first_word = next((word for word in tokens.words if word in QUESTION_WORDS or word in _AUXILIARIES), None)
    return _Question(
        frozenset(tokens.stems),
        {frozenset(tokenize_text(mention.answer).stems): mention.answer for mention in options},
        first_word in _AUXILIARIES and not has_options,
        ("modality",) if sum(_is_modality(m.answer) for m in options) > 1 else get_accepted_kinds(question),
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
    if _is_enumeration(tokenize_text(text), candidates):
        return None
    tokens = tokenize_text(_remove_explanations(text, question))
    mentions = _select_mentions(tokens, question, candidates, has_choices)
    # In "the digestive system, specifically the liver", only the specification is a known answer.
    if not mentions and (specification := _SPECIFICATION.search(text)):
        tokens = tokenize_text(_remove_explanations(text[: specification.start()] + specification[1], question))
        mentions = _select_mentions(tokens, question, candidates, has_choices)
    negated = {mention.answer for mention in mentions if _is_negated(tokens, mention)}
    affirmed = [mention for mention in mentions if mention.answer not in negated]
    if (negated and not affirmed) or any(_is_listed(tokens, mention) for mention in affirmed):
        return None
    return {mention.answer for mention in affirmed}


def _remove_explanations(text: str, question: _Question) -> str:
    """Return `text` without the parts that name known answers for another purpose than answering."""
    if not question.asks_explanation:
        text = _EXPLANATION.sub("", _remove_definitions(text, question))
    text = _NEW_CLAUSE.sub(". ", _REJECTED_OPTION.sub("", text))
    if question.kinds != ("modality",):
        text = _IMAGE_REFERENCE.sub("image", text)
    if question.kinds == ("number",) and "much" not in question.stems:
        text = re.sub(r"\bno (?=\w)", "0 ", text)
    # "X is larger than Y" answers "Which is larger?", and not "Which is smaller?".
    if "than" in text or "compared" in text:
        text = _COMPARISON.sub(lambda m: m[1] if question.stems.issuperset(tokenize_text(m[1]).stems) else m[0], text)
    return text


def _remove_definitions(text: str, question: _Question) -> str:
    """Remove the later sentences whose subject the first one introduced, unless they hedge or negate."""
    if not _DEFINITION.search(text):
        return text
    subjects = set(tokenize_text(text.partition(". ")[0]).stems) - question.stems - _GENERIC_SUBJECTS

    def replace(match: re.Match[str]) -> str:
        is_definition = not subjects.isdisjoint(tokenize_text(match[1]).stems) and not _QUALIFIER.search(match[0])
        return "" if is_definition else match[0]

    return _DEFINITION.sub(replace, text)


def _select_mentions(tokens: Tokens, question: _Question, candidates: KnownAnswers, has_choices: bool) -> list[Mention]:
    """Return the mentions that can answer `question`."""
    stems, mentions = tokens.stems, []
    for mention in candidates.find_mentions(tokens):
        mention_stems = frozenset(stems[mention.start : mention.end])
        if mention_stems <= {"yes", "no"}:
            continue
        if has_choices:
            mentions.append(mention)
        elif option := _find_option(mention_stems, question):
            mentions.append(mention._replace(answer=option))
        # A sentence repeats the question's words, which are then not its answer.
        elif not mention_stems <= question.stems and _has_accepted_kind(tokens, mention, question):
            mentions.append(mention)
    if len(mentions) < 2:
        return mentions
    # "A CT of the chest" has an answer of each kind, and the question selects one.
    if question.kinds in (None, ("modality",)):
        mentions = [m for m in mentions if _is_modality(m.answer) == bool(question.kinds)] or mentions
    if question.kinds == ("number",):
        mentions = [mention for mention in mentions if tokens.words[mention.start].isdigit()] or mentions
    if question.kinds and "position" in question.kinds and _is_position_modifier(tokens, *mentions[:2]):
        del mentions[1]
    # In "the right lobe of the liver", the second mention only locates the first.
    return mentions[:1] + [mention for mention in mentions[1:] if tokens.words[mention.start - 1] != "of"]


def _is_position_modifier(tokens: Tokens, first: Mention, second: Mention) -> bool:
    """Whether `first` locates `second`, as in "left-sided pneumonia"."""
    return (
        get_answer_kind(first.answer) == "position" != get_answer_kind(second.answer)
        and tokens.words[first.end : second.start] in ((), ("sided",))
        and not tokens.separators[second.start]
    )


def _find_option(stems: frozenset[str], question: _Question) -> str | None:
    """Return the option that `stems` name. "Left lung" names "left" if the question has the word "lung"."""
    if option := question.options.get(stems):
        return option
    options = [answer for key, answer in question.options.items() if key < stems and stems - key <= question.stems]
    return options[0] if len(options) == 1 else None


def _has_accepted_kind(tokens: Tokens, mention: Mention, question: _Question) -> bool:
    if question.kinds is None or (kind := get_answer_kind(mention.answer)) is None:
        return True
    # In "abdominal aorta", the first word is a modifier.
    has_next_word = tokens.separators[mention.end : mention.end + 1] == ("",)
    is_modifier = has_next_word and kind == get_answer_kind(tokens.words[mention.end]) == "anatomy"
    return kind in question.kinds and not (is_modifier and question.kinds == ("anatomy",))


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
    return get_answer_kind(answer) == "modality"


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
