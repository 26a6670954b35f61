"""The one error type that the command line prints without a traceback, and the formatting of its messages."""

import re
from collections.abc import Sequence

MAX_LISTED_PROBLEMS = 10
MAX_LISTED_ITEMS = 5
MAX_PROBLEM_CHARACTERS = 1000
MAX_QUOTED_CHARACTERS = 60

# C0 and C1 controls, line separators, bidirectional overrides, and surrogates, which cannot be encoded.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    """Replace each control character with its Python escape sequence, so that a terminal displays it as text.

    Args:
        text: Text that may come from a user's file.
        keep_newlines: Whether line feeds are left unescaped.
    """
    lines = text.split("\n") if keep_newlines else [text]
    return "\n".join(_CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line) for line in lines)


class UserError(Exception):
    """An error that the user can correct. The message names the cause and the fix, and has no control characters."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message, keep_newlines=True))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def raise_if_problems(problems: Sequence[str], source: object) -> None:
    """Raise one error with the number of problems in `source`, and the first few on one line each."""
    if not problems:
        return
    lines = [
        escape_control_characters(problem[:MAX_PROBLEM_CHARACTERS]) + "..." * (len(problem) > MAX_PROBLEM_CHARACTERS)
        for problem in problems[:MAX_LISTED_PROBLEMS]
    ]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_LISTED_PROBLEMS:,} more")
    heading = f"{source} has {len(problems):,} problem(s). Fix them and run the command again:"
    raise UserError("\n  ".join([heading, *lines]))


def summarize_items(items: Sequence[str], limit: int = MAX_LISTED_ITEMS) -> str:
    """Join the first `limit` items and count the rest, as in "row 2, row 3 and 40 more"."""
    remainder = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return escape_control_characters(", ".join(items[:limit])) + remainder


def quote_cell(text: str) -> str:
    """Quote a cell for a message. A long cell, which may be an embedded image, is replaced with its length."""
    return repr(text) if len(text) <= MAX_QUOTED_CHARACTERS else f"<{len(text):,} characters>"


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
