"""The wording of the training questions, and the reasons to abstain that follow from it. They need no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from dci_lightning.data.patients import count_patients, select_common_keys
from dci_lightning.data.records import Record
from dci_lightning.data.wording import parse_wording, stem_word
from dci_lightning.utils.errors import quote_cell, summarize_items


@dataclass(frozen=True)
class QuestionVocabulary:
    """Each dictionary maps to a number of patients.

    Attributes:
        words: The content words of the training questions.
        negated_templates: The templates of the negated questions. A negation is learned for one question at a time.
        inclusive_templates: The templates of the questions that name options, yet had another answer, such as yes.
    """

    words: dict[str, int]
    negated_templates: dict[str, int]
    inclusive_templates: dict[str, int]

    @classmethod
    def from_records(cls, training: Sequence[Record]) -> Self:
        def count_templates(records: list[Record]) -> dict[str, int]:
            return count_patients(records, lambda record: [parse_wording(record.question).template])

        return cls(
            count_patients(training, lambda record: parse_wording(record.question).words),
            count_templates([r for r in training if parse_wording(r.question).negation]),
            count_templates([r for r in training if parse_wording(r.question).excludes_answer(r.answer)]),
        )

    def remove_rare_entries(self) -> Self:
        """Return the entries of at least `MIN_PATIENT_COUNT` patients."""
        tables = (self.words, self.negated_templates, self.inclusive_templates)
        return type(self)(*({key: counts[key] for key in sorted(select_common_keys(counts))} for counts in tables))

    @cached_property
    def stems(self) -> set[str]:
        return set(map(stem_word, self.words))

    def find_unknown_words(self, question: str) -> list[str]:
        return [word for word in dict.fromkeys(parse_wording(question).words) if stem_word(word) not in self.stems]


def find_abstention_reason(
    vocabulary: QuestionVocabulary | None, question: str, answer: str, has_choices: bool = False
) -> str | None:
    """Return why `answer` to `question` must be withheld, or None.

    Args:
        vocabulary: None if the model has none. Unknown words then pass, and no negation does.
        question: The question.
        answer: The model's answer.
        has_choices: Whether `answer` was selected from the user's own choices.
    """
    wording = parse_wording(question)
    if vocabulary is not None and (words := vocabulary.find_unknown_words(question)):
        noun = "words" if len(words) > 1 else "word"
        return f"The model was not trained on the {noun} {summarize_items([*map(quote_cell, words)])}."
    if wording.negation and vocabulary is None:
        return f"This checkpoint cannot tell whether it was trained on the negation {wording.negation!r}."
    if wording.negation and vocabulary is not None and wording.template not in vocabulary.negated_templates:
        return f"The model was not trained on this use of the negation {wording.negation!r}."
    is_inclusive = vocabulary is not None and wording.template in vocabulary.inclusive_templates
    if not has_choices and not is_inclusive and wording.excludes_answer(answer):
        return "The model's answer is none of the question's options."
    return None
