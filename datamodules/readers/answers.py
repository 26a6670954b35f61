"""Read a row's accepted answers and choices.

- A cell is kept as typed, so `None`, `NA` and `03` are text.
- `Y`, `N`, `TRUE` and `FALSE` mean yes or no, if the table also has yes or no answers.
- `lung#heart` accepts either answer with `answer_separator` hash, and is one text with none.
- `["lung", "heart"]` accepts either answer with `answer_lists` alternatives. With set it is the one answer `heart,
    lung`, and `[]` is `none`. A list of one item is that item.
- Of several accepted answers, the first is the training target.
- Choices are a list of texts or of `{letter, content}` objects. The answer must be the letter or the text of one.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from string import ascii_lowercase
from typing import Literal

from dci_lightning.data.answers import is_yes_or_no, normalize_text
from dci_lightning.data.choices import LABELED_TEXT
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.lists import parse_list
from dci_lightning.datamodules.readers.schema import Row, RowError, convert_to_text

AnswerLists = Literal["alternatives", "set"]

# The command-line parser reads the value # as a YAML comment, so it needs a name.
SEPARATOR_NAMES = {"hash": "#", "none": ""}
EMPTY_SET_ANSWER = "none"
_CHOICE_COLUMN_FORMATS = ("choice_{}", "option_{}", "choice{}", "option{}", "{}")
# ImageCLEF's separator. It does not match "rib #5".
_HASH_SEPARATOR = re.compile(r"\S#\S|\s#\s")
_BOOLEAN_SPELLINGS = {"y": "yes", "n": "no", "true": "yes", "false": "no"}
# These also have other meanings, such as a count or a sex.
_AMBIGUOUS_BOOLEAN_SPELLINGS = {"t": "yes", "f": "no", "1": "yes", "0": "no"}
_OPEN_QUESTION = re.compile(r"(?:\w+ )?(?:what|which|where|how|who|when|why)\b")


@lru_cache(maxsize=4096)
def infer_answer_type(answer: str) -> str:
    return "closed" if is_yes_or_no(answer) else "open"


def read_answers(row: Row, column: str, separator: str | None, answer_lists: AnswerLists | None) -> list[str]:
    """Return the accepted answers. `separator` and `answer_lists` are the settings of `Table`."""
    if (items := parse_list(row.cells.get(column))) is not None:
        answers = [text for item in items if (text := convert_to_text(item, column))]
        if answer_lists == "set":
            return [", ".join(sorted(set(answers), key=lambda text: (text.casefold(), text))) or EMPTY_SET_ANSWER]
        if answer_lists is None and len(set(answers)) != 1:
            raise RowError(
                "the answer is a list with several values or none; use --data.answer_lists alternatives if any "
                "one value is correct, or --data.answer_lists set if the values form one answer"
            )
    elif delimiter := SEPARATOR_NAMES.get(separator or "", separator):
        answers = [text for part in row.get_text(column).split(delimiter) if (text := part.strip())]
    else:
        text = row.get_text(column)
        if separator is None and "#" in text and _HASH_SEPARATOR.search(text):
            raise RowError(
                "the answer contains #; use --data.answer_separator hash if it separates accepted answers, "
                "or --data.answer_separator none if it is text"
            )
        return [text] if text else []
    return list(dict.fromkeys(answers))


def find_choice_columns(columns: Collection[str]) -> list[str]:
    """Return the columns with one choice each, such as choice_a and choice_b, in order."""
    for name_format in _CHOICE_COLUMN_FORMATS:
        for labels in (ascii_lowercase, range(1, 27)):
            names = [name_format.format(label) for label in labels]
            count = next((index for index, name in enumerate(names) if name not in columns), len(names))
            if count > 1 and not names[0].isdigit():
                return names[:count]
    return []


def read_choices(row: Row, columns: Sequence[str]) -> dict[str, str]:
    """Return the choices by lower-case letter, without labels such as "A: ". A single column holds a list."""
    if len(columns) > 1:
        choices = dict(zip(ascii_lowercase, map(row.get_text, columns), strict=False))
    elif isinstance(cell := row.cells.get(columns[0]), dict):
        choices = {key.lower(): convert_to_text(value, "choice") for key, value in cell.items()}
    elif (items := parse_list(cell)) is not None:
        labels = [*ascii_lowercase, *map(str, range(len(items)))]
        choices = dict(map(_parse_choice, labels, items))
    elif row.get_text(columns[0]):
        raise RowError(
            f"the {columns[0]} cell is not a list such as ['left', 'right']; "
            "to ignore the column, use --data.columns '{choices: null}'"
        )
    else:
        return {}
    choices = {letter: text for letter, text in choices.items() if text}
    labeled = {
        letter: match
        for letter, text in choices.items()
        if (match := LABELED_TEXT.fullmatch(text)) and match[1].lower() == letter
    }
    # "A. fumigatus" is not a label, unless every choice has one.
    return choices | {
        letter: match[3] for letter, match in labeled.items() if match[2] == ":" or len(labeled) == len(choices)
    }


def _parse_choice(label: str, item: object) -> tuple[str, str]:
    """Return a list item's label and text. An object such as {letter: A, content: left} may have its own label."""
    if isinstance(item, dict):
        label = next((str(item[key]).lower() for key in ("letter", "label", "key") if item.get(key)), label)
        item = next((item[key] for key in ("content", "text", "value", "option") if key in item), item)
    return label, convert_to_text(item, "choice")


def find_boolean_spellings(records: Sequence[Record]) -> list[tuple[Record, str]]:
    """In a table that has yes or no answers, find those that are spelled otherwise, each with its meaning."""
    normalized = {answer: normalize_text(answer) for answer in {record.answer for record in records}}
    all_spellings = _BOOLEAN_SPELLINGS | _AMBIGUOUS_BOOLEAN_SPELLINGS
    if {"yes", "no"}.isdisjoint(normalized.values()) or all_spellings.keys().isdisjoint(normalized.values()):
        return []
    records_by_question = defaultdict(list)
    for record in records:
        if not record.choices:
            records_by_question[record.question.casefold()].append(record)
    matches = []
    for question, group in records_by_question.items():
        answers = {normalized[record.answer] for record in group}
        if answers & {"yes", "no"}:
            is_binary = answers <= {"yes", "no", *all_spellings}
            spellings = all_spellings if is_binary else _BOOLEAN_SPELLINGS
        elif answers <= _BOOLEAN_SPELLINGS.keys() and not _OPEN_QUESTION.match(question):
            spellings = _BOOLEAN_SPELLINGS
        else:
            continue
        matches += [(record, meaning) for record in group if (meaning := spellings.get(normalized[record.answer]))]
    return matches


def find_contradictions(records: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Find the pairs of validated records that ask one question about one image and share no accepted answer."""
    first_records: dict[tuple[object, ...], Record] = {}
    pairs = []
    for record in records:
        first = first_records.setdefault((record.pixel_hash, record.question.casefold(), record.choices), record)
        if first.answer != record.answer:
            accepted = set(map(normalize_text, first.accepted_answers))
            if accepted.isdisjoint(map(normalize_text, record.accepted_answers)):
                pairs.append((first, record))
    return pairs
