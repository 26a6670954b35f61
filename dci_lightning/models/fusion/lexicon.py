"""Everything that is derived from the training texts for the decoder and the lexical features. It has no weights."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary, normalize_text
from dci_lightning.data.records import Record
from dci_lightning.data.words import extract_question_terms
from dci_lightning.models.base.candidates import Candidates, ClassifierCandidates
from dci_lightning.models.fusion.batch import CandidateInputs, LexicalInputs
from dci_lightning.models.fusion.options import OptionFinder
from dci_lightning.models.fusion.terms import (
    MAX_TERM_COUNT,
    TermVectors,
    TermVocabulary,
    extract_answer_terms,
)
from dci_lightning.settings import NetworkSettings

QUESTION_TERM_LENGTH = 48
ANSWER_TERM_LENGTH = 12
MAX_NAMED_COUNT = 8
MAX_CACHED_QUESTIONS = 200_000


class ParsedQuestion(NamedTuple):
    """`slots` are the texts of the columns after the vocabulary's. The other lists hold columns of the logits.

    `plausible` are the only training answers that inference may give, or None for all.
    """

    terms: tuple[np.ndarray, np.ndarray] | None
    slots: Sequence[str]
    mentions: list[int]
    options: list[int]
    plausible: list[int] | None


class Lexicon:
    """The answers, and the terms of the questions and candidates.

    Args:
        answers: The training answers.
        question_terms: None without lexical features.
        answer_terms: None with the classifier.
        slot_count: The most slots that a training question uses. Every training batch has that many.
    """

    def __init__(
        self,
        answers: AnswerVocabulary,
        question_terms: TermVocabulary | None = None,
        answer_terms: TermVocabulary | None = None,
        slot_count: int = 0,
    ) -> None:
        self.answers, self.question_terms, self.answer_terms = answers, question_terms, answer_terms
        self.slot_count = slot_count
        self._parsed: dict[tuple[str, ...], ParsedQuestion] = {}

    @classmethod
    def from_training(cls, settings: NetworkSettings, training: Sequence[Record]) -> Self:
        lexicon = cls(AnswerVocabulary.from_training(record.answer for record in training))
        if settings.lexical:
            # A term of a single question could only be memorized.
            documents = [extract_question_terms(record.question) for record in training]
            lexicon.question_terms = TermVocabulary.from_documents(documents, min_count=2, limit=MAX_TERM_COUNT)
        if settings.decoder == "text":
            rows = {(record.question, record.choices) for record in training}
            slots = [lexicon._find_candidates(*row)[0] for row in rows]
            texts = {normalize_text(text) for row in (lexicon.answers.texts, *slots) for text in row}
            lexicon.answer_terms = TermVocabulary.from_documents([*map(extract_answer_terms, texts)])
            lexicon.slot_count = max(1, *map(len, slots))
        return lexicon

    def get_config(self) -> dict[str, Any]:
        terms = {"question_terms": self.question_terms, "answer_terms": self.answer_terms}
        weights = {name: vocabulary.weights for name, vocabulary in terms.items() if vocabulary is not None}
        return {"answers": self.answers.texts, "slot_count": self.slot_count, **weights}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        question_terms, answer_terms = (
            TermVocabulary(config[name]) if name in config else None for name in ("question_terms", "answer_terms")
        )
        return cls(AnswerVocabulary(config["answers"]), question_terms, answer_terms, config["slot_count"])

    @cached_property
    def option_finder(self) -> OptionFinder:
        return OptionFinder(self.answers)

    def parse_question(self, question: str, choices: Sequence[str]) -> ParsedQuestion:
        if (parsed := self._parsed.get(key := (question, *choices))) is None:
            terms = None
            if self.question_terms is not None:
                terms = self.question_terms.vectorize(extract_question_terms(question), QUESTION_TERM_LENGTH)
            candidates = (
                (choices, [], [], None) if self.answer_terms is None else self._find_candidates(question, choices)
            )
            parsed = ParsedQuestion(terms, *candidates)
            if len(self._parsed) < MAX_CACHED_QUESTIONS:
                self._parsed[key] = parsed
        return parsed

    def _find_candidates(
        self, question: str, choices: Sequence[str]
    ) -> tuple[Sequence[str], list[int], list[int], list[int] | None]:
        if choices:
            return choices, [], [], None
        mentions, options = self.option_finder.find_named_answers(question)
        slots = [text for text in options if self.answers.get_index(text) == UNKNOWN_INDEX]
        columns = [len(self.answers) + slots.index(t) if t in slots else self.answers.get_index(t) for t in options]
        named = list(dict.fromkeys([*columns, *mentions]))[:MAX_NAMED_COUNT]
        return slots, named, columns, self.option_finder.find_plausible_answers(question, options)

    def get_candidates(self, questions: Sequence[str], choices: Sequence[Sequence[str]]) -> Candidates:
        if self.answer_terms is None:
            return ClassifierCandidates(self.answers, choices)
        rows = list(map(self.parse_question, questions, choices))
        return Candidates(self.answers, choices, [row.slots for row in rows], [row.plausible for row in rows])

    def get_target(self, record: Record) -> int:
        """The column of the record's answer in the network's logits, or `UNKNOWN_INDEX`."""
        if self.answer_terms is None or not record.choices:
            return self.answers.get_index(record.answer)
        choices, answer = [*map(normalize_text, record.choices)], normalize_text(record.answer)
        return len(self.answers) + choices.index(answer) if answer in choices else UNKNOWN_INDEX

    def vectorize_answers(self, texts: Sequence[str]) -> TermVectors:
        assert self.answer_terms is not None
        return _stack([self.answer_terms.vectorize(extract_answer_terms(text), ANSWER_TERM_LENGTH) for text in texts])

    def collate(self, questions: Sequence[str], choices: Sequence[Sequence[str]]) -> LexicalInputs:
        if self.question_terms is None and self.answer_terms is None:
            return LexicalInputs()
        rows = list(map(self.parse_question, questions, choices))
        return LexicalInputs(
            None if self.question_terms is None else _stack([row.terms for row in rows if row.terms]),
            None if self.answer_terms is None else self._collate_candidates(rows, choices),
        )

    def _collate_candidates(self, rows: list[ParsedQuestion], choices: Sequence[Sequence[str]]) -> CandidateInputs:
        slot_counts = torch.tensor([len(row.slots) for row in rows])
        slot_count = max(self.slot_count, int(slot_counts.max()))
        slot_mask, shape = torch.arange(slot_count) < slot_counts[:, None], (len(rows), slot_count, ANSWER_TERM_LENGTH)
        slots = TermVectors(torch.zeros(shape, dtype=torch.long), torch.zeros(shape))
        if texts := [text for row in rows for text in row.slots]:
            slots.indices[slot_mask], slots.weights[slot_mask] = self.vectorize_answers(texts)
        named_columns = np.full((len(rows), 2, MAX_NAMED_COUNT), len(self.answers) + slot_count)
        for (mentions, options), row in zip(named_columns, rows, strict=True):
            mentions[: len(row.mentions)], options[: len(row.options)] = row.mentions, row.options
        return CandidateInputs(slots, slot_mask, torch.tensor([*map(bool, choices)]), torch.from_numpy(named_columns))


def _stack(vectors: list[tuple[np.ndarray, np.ndarray]]) -> TermVectors:
    return TermVectors(*(torch.from_numpy(np.array(arrays)) for arrays in zip(*vectors, strict=True)))
