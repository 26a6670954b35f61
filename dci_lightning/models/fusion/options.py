"""The answers that a question names, such as both options of "Is this a CT or an MRI?"."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.data.words import WORD_PATTERN, split_words

CONJUNCTIONS = ("or", "vs", "versus", "还是")
# An option neither starts nor ends with one of these.
FUNCTION_WORDS = (
    *("a", "an", "the", "is", "are", "was", "it", "this", "that", "there", "not"),
    *("of", "in", "on", "at", "to", "by", "for", "with", "from"),
)
GENERIC_ANSWERS = (("yes",), ("no",), ("both",), ("neither",))
QUESTION_WORD_PATTERN = re.compile(r"\W*(what|which|where|how|why|when|who)\b[^,:;?]*", re.IGNORECASE)
TOKEN_PATTERN = re.compile(rf"还是|{WORD_PATTERN.pattern}(?:[-/'’]\w+)*|[^\w\s]")
MAX_OPTION_WORDS = 3
MAX_MENTION_WORDS = 6
MAX_OPTION_COUNT = 4


class NamedAnswers(NamedTuple):
    """`mentions` are indices of the training answers that occur in the question. `options` are texts."""

    mentions: list[int]
    options: list[str]


class OptionFinder:
    def __init__(self, answers: AnswerVocabulary) -> None:
        self.answers, self.answer_words = answers, [tuple(split_words(text)) for text in answers.texts]
        # By their words alone, so that "T2-weighted" finds the answer "T2 weighted". The most frequent answer wins.
        self.indices = {key: index for index, key in reversed(list(enumerate(self.answer_words)))}

    def find_named_answers(self, question: str) -> NamedAnswers:
        words = split_words(question)
        spans = (words[start : start + size] for size in range(MAX_MENTION_WORDS, 0, -1) for start in range(len(words)))
        mentions = dict.fromkeys(self.indices[key] for key in map(tuple, spans) if key in self.indices)
        options = {tuple(split_words(text)): text for text in self._iterate_options(question)}
        texts = [
            self.answers.texts[self.indices[key]] if key in self.indices else text for key, text in options.items()
        ]
        return NamedAnswers(list(mentions), texts[:MAX_OPTION_COUNT])

    def find_plausible_answers(self, question: str, options: list[str]) -> list[int] | None:
        """If the question asks for one of `options`: the generic answers, and those that share a word with one."""
        if len(options) < 2:
            return None
        # "Which test or procedure is next?" offers no choice, and nor does a long question that only has a list.
        if (clause := QUESTION_WORD_PATTERN.match(question)) and (
            set(split_words(clause[0])) & set(CONJUNCTIONS) or not any(self._find_known([text]) for text in options[1:])
        ):
            return None
        words = {word for option in options for word in split_words(option)} - set(FUNCTION_WORDS)
        return [i for i, key in enumerate(self.answer_words) if key in GENERIC_ANSWERS or not words.isdisjoint(key)]

    def _iterate_options(self, question: str) -> Iterator[str]:
        tokens = list(TOKEN_PATTERN.finditer(question))
        for index, token in enumerate(tokens):
            if token[0].lower() not in CONJUNCTIONS:
                continue
            preceding, following = _take_phrase(tokens[:index][::-1]), _take_phrase(tokens[index + 1 :])
            first, second = (_list_spans(question, phrase) for phrase in (preceding, following))
            # In "gray or white matter", the first option shares the second one's last words.
            shared = [first[0] + question[following[0].end() : word.end()] for word in following[1:] if first]
            # In "Is the mass solid or cystic?", only the second phrase shows that an option is one word.
            size = min(len(first), len(second), MAX_OPTION_WORDS)
            yield from self._find_known(first + shared) or first[:size][-1:]
            yield from self._find_known(second) or second[:size][-1:]
            earlier = tokens[: tokens.index(preceding[-1])] if preceding else []
            if "," in (token[0] for token in earlier[-2:]):
                yield from self._find_known(_list_spans(question, _take_phrase(earlier[::-1])))

    def _find_known(self, spans: list[str]) -> list[str]:
        """Return the last of `spans` that is a training answer, if there is one."""
        return [span for span in spans if tuple(split_words(span)) in self.indices][-1:]


def _list_spans(question: str, phrase: list[re.Match[str]]) -> list[str]:
    """The texts of the first word of `phrase`, its first two words, and so on. It may be in reverse order."""
    return [question[min(phrase[0].start(), last.start()) : max(phrase[0].end(), last.end())] for last in phrase]


def _take_phrase(tokens: list[re.Match[str]]) -> list[re.Match[str]]:
    """Skip leading function words and punctuation, and return the content words up to the next one."""

    def is_content(token: re.Match[str]) -> bool:
        return token[0][0].isalnum() and token[0].lower() not in (*FUNCTION_WORDS, *CONJUNCTIONS)

    start = next((index for index, token in enumerate(tokens) if is_content(token)), len(tokens))
    return list(takewhile(is_content, tokens[start : start + MAX_MENTION_WORDS]))
