"""Cells that hold several values: lists, and LLaVA conversations."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dci_lightning.datamodules.readers.schema import Row

# LLaVA-Med's published files have the second spelling.
CONVERSATION_COLUMNS = ("conversations", "conversatons")
_IMAGE_TAG = re.compile(r"\s*<image(?:[ _]?\d+)?>\s*")
_QUESTION_ROLES = ("human", "user")
_ANSWER_ROLES = ("gpt", "assistant")


def parse_list(value: object) -> list[object] | None:
    """Return a list cell's items, or None for any other cell. A text format holds a list as ['a', 'b']."""
    if isinstance(value, str) and value.startswith(("['", '["', "[{", "[]")):
        with suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(value)
    return value if isinstance(value, list) else None


def remove_image_tags(question: str) -> str:
    """Remove the placeholders that mark the image's position in a prompt."""
    return _IMAGE_TAG.sub(" ", question).strip() if "<image" in question else question


def expand_conversations(rows: Iterable[Row]) -> Iterator[Row]:
    """Replace a row that has a conversation and no question with one row for each question in the conversation."""
    for row in rows:
        column = None if "question" in row.cells else next((c for c in CONVERSATION_COLUMNS if c in row.cells), None)
        if column is None:
            yield row
            continue
        pairs = _parse_conversation(row.cells.pop(column))
        if not pairs:
            yield Row(row.origin, row.cells, "the conversation must alternate between human and gpt turns")
        for number, (question, answer) in enumerate(pairs, 1):
            cells = row.cells | {"question": question, "answer": answer}
            if len(pairs) > 1 and isinstance(identifier := cells.get("id"), str | int):
                cells["id"] = f"{identifier}-{number}"
            yield Row(row.origin if len(pairs) == 1 else f"{row.origin} turn {number}", cells, row.problem)


def _parse_conversation(turns: object) -> list[tuple[str, object]]:
    """Return the questions and their answers, or an empty list for a malformed conversation."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return []
    pairs: list[tuple[str, object]] = []
    for index, turn in enumerate(turn for turn in turns if turn.get("from") != "system"):
        if index % 2 and turn.get("from") in _ANSWER_ROLES:
            pairs[-1] = (pairs[-1][0], turn.get("value"))
        elif not index % 2 and turn.get("from") in _QUESTION_ROLES and isinstance(turn.get("value"), str):
            pairs.append((turn["value"], None))
        else:
            return []
    return pairs
