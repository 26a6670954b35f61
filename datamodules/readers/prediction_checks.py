"""Checks that a prediction's row is about the record that its id names. Ids are often mere row numbers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import PureWindowsPath

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.lists import parse_list
from dci_lightning.datamodules.readers.schema import Row, RowError
from dci_lightning.utils.errors import quote_cell

# Ours, and then LLaVA's.
QUESTION_COLUMNS = ("question", "prompt")
IMAGE_COLUMNS = ("image", "image_path")
# A word, a character of a script without spaces, or a sign.
_TOKEN = re.compile(r"[a-z0-9]+|[^\W_]|[<>+]")
Tokens = tuple[str, ...]


class JoinValidator:
    """Compares the optional columns of `rows` with `records`, which error messages call `reference`."""

    def __init__(self, records: Sequence[Record], rows: Sequence[Row], reference: str) -> None:
        self.records, self.reference = records, reference
        prompts = {get_optional_text(row, "prompt") for row in rows}
        # One prompt for different questions is a template or a system prompt, unless it has one of them.
        self.ignores_prompt = len(prompts) == 1 and (
            not (prompt := prompts.pop()) or (len(self._questions) > 1 and not self._find_questions(prompt))
        )

    def validate_row(self, record: Record, row: Row) -> None:
        if difference := self._compare_questions(record, row) or self._compare_images(record, row):
            raise RowError(f"id {quote_cell(record.id)} has {difference} in {self.reference}", row.origin)

    def _compare_questions(self, record: Record, row: Row) -> str | None:
        for column in QUESTION_COLUMNS[: 1 if self.ignores_prompt else None]:
            text = get_optional_text(row, column)
            if not text or text == record.question:
                continue
            if (question := _tokenize_text(record.question)) and question not in self._find_questions(text):
                return f"the {column} {quote_cell(text)}, but the question {quote_cell(record.question)}"
        return None

    def _compare_images(self, record: Record, row: Row) -> str | None:
        if image_hash := row.get_text("image_hash"):
            is_same = image_hash == record.image_hash
            return None if is_same else f"the image_hash {quote_cell(image_hash)}, but another image"
        for column in IMAGE_COLUMNS:
            if not (text := get_optional_text(row, column)):
                continue
            names = [*map(_join_strings, parse_list(row.cells[column]) or [text])]
            if len(names) != len(record.sources):
                return f"{len(names):,} image(s) in the {column}, but {len(record.sources):,}"
            for name, source in zip(names, record.sources, strict=True):
                # Images may have been moved or renamed, so only a path that matches another image's better is wrong.
                suffix = next((suffix for suffix in _list_path_suffixes(name) if suffix in self._image_suffixes), None)
                if suffix and suffix not in _list_path_suffixes(str(source.path)):
                    return f"the {column} {quote_cell(name)}, but the image {quote_cell(source.path.name)}"
        return None

    def _find_questions(self, text: str) -> set[Tokens]:
        """Return the questions that occur in `text`, other than as a part of a longer question."""
        tokens, questions, covered_end = _tokenize_text(text), set(), 0
        for start, token in enumerate(tokens):
            for length in self._question_lengths.get(token, ()):
                if covered_end < start + length <= len(tokens) and tokens[start : start + length] in self._questions:
                    questions.add(tokens[start : start + length])
                    covered_end = start + length
        return questions

    @cached_property
    def _questions(self) -> set[Tokens]:
        return set(map(_tokenize_text, {record.question for record in self.records})) - {()}

    @cached_property
    def _question_lengths(self) -> dict[str, list[int]]:
        """The token counts of the questions, longest first, by first token."""
        lengths = defaultdict(set)
        for question in self._questions:
            lengths[question[0]].add(len(question))
        return {token: sorted(values, reverse=True) for token, values in lengths.items()}

    @cached_property
    def _image_suffixes(self) -> set[Tokens]:
        paths = {str(source.path) for record in self.records for source in record.sources}
        return {suffix for path in paths for suffix in _list_path_suffixes(path)}


def get_optional_text(row: Row, column: str) -> str:
    """Return the cell's text. Of a structured cell, such as a list of chat messages, return every string."""
    if (value := row.cells.get(column)) is None:
        return ""
    return _join_strings(value) if isinstance(value, (list, dict, bytes)) else row.get_text(column)


def _join_strings(value: object) -> str:
    if isinstance(value, list | dict):
        return "\n".join(filter(None, map(_join_strings, value.values() if isinstance(value, dict) else value)))
    return value if isinstance(value, str) else ""


def _tokenize_text(text: str) -> Tokens:
    return tuple(_TOKEN.findall(normalize_text(text)))


def _list_path_suffixes(text: str) -> list[Tokens]:
    """Return the trailing components of a path with either separator, longest first, without the file extension."""
    path = PureWindowsPath(text)
    parts = (*path.parts[:-1], path.stem)
    return [parts[start:] for start in range(len(parts))]
