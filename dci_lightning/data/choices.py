"""References to the options of a multiple-choice question, by letter or by text."""

import re

from dci_lightning.data.answers import normalize_text

LETTER = re.compile(r"\(?([a-z])[).:]?", re.IGNORECASE)
LABELED_TEXT = re.compile(r"\(?([a-z])\s*([:.)])\s*(\S.*)", re.IGNORECASE | re.DOTALL)


def is_choice_letter(answer: str) -> bool:
    return bool(LETTER.fullmatch(answer))


def resolve_choice(answer: str, choices: dict[str, str], prefer_letter: bool) -> str | None:
    """Return the text of the choice that `answer` names by letter, by text or by both, as in "A: left".

    Args:
        answer: The answer cell.
        choices: The choices by lower-case letter.
        prefer_letter: Whether the letter takes precedence when it is also the text of a choice.
    """
    by_text = {normalize_text(text): text for text in choices.values()}
    text_match = by_text.get(normalize_text(answer))
    letter_match = None
    if match := LETTER.fullmatch(answer):
        letter_match = choices.get(match[1].lower())
    elif (match := LABELED_TEXT.fullmatch(answer)) and (text := choices.get(match[1].lower())):
        letter_match = text if normalize_text(text) == normalize_text(match[3]) else None
    return (letter_match or text_match) if prefer_letter else (text_match or letter_match)
