"""The question and the options in an evaluation harness's prompt. Its instructions would be unknown words."""

import re
from string import ascii_uppercase
from typing import NamedTuple

from dci_lightning.data.answers import normalize_text
from dci_lightning.utils.errors import require

MAX_PROMPT_CHARACTERS = 10_000
IMAGE_PLACEHOLDER = re.compile(r"<image[ _]?\d*>")
OPTION_LINE = re.compile(r"\(?([A-Z])[.):]\s*(\S.*)")
LABEL = re.compile(r"^(?:question|hint):\s*|^(?:options|choices):$|(?:^|(?<=[.?] ))(?:short )?answer:$", re.IGNORECASE)
# A sentence about the answer's format, such as "Answer the question using a single word or phrase."
INSTRUCTION = re.compile(
    r"(?:please )?(?:try to )?(?:answer|respond|reply)\b"
    r"(?=.*\b(?:words?|phrase|letter|yes or no|directly|briefly)\b)[^?:]*",
    re.IGNORECASE,
)


class Prompt(NamedTuple):
    """`letters` maps the text of each distinct option to its letter. It is empty unless there are options."""

    question: str
    letters: dict[str, str]


def parse_prompt(text: str) -> Prompt:
    require(
        len(text) <= MAX_PROMPT_CHARACTERS,
        f"The message has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}.",
    )
    lines = [line.strip() for line in IMAGE_PLACEHOLDER.sub("", text).splitlines() if line.strip()]
    for start in range(len(lines)):
        if len(options := _read_options(lines[start:])) > 1:
            # Benchmarks have repeated options, which the model refuses.
            distinct: dict[str, tuple[str, str]] = {}
            for option, letter in zip(options, ascii_uppercase, strict=False):
                distinct.setdefault(normalize_text(option), (option, letter))
            # What follows the options is an instruction, unless nothing precedes them.
            question = _extract_question(lines[:start]) or _extract_question(lines[start + len(options) :])
            return Prompt(question, dict(distinct.values()))
    return Prompt(_extract_question(lines), {})


def _read_options(lines: list[str]) -> list[str]:
    """Return the texts of the leading lines that are lettered consecutively from A."""
    options = []
    for letter, line in zip(ascii_uppercase, lines, strict=False):
        if not (match := OPTION_LINE.fullmatch(line)) or match[1] != letter:
            break
        options.append(match[2])
    return options


def _extract_question(lines: list[str]) -> str:
    sentences = [sentence for line in lines for sentence in re.split(r"(?<=[.?]) ", LABEL.sub("", line))]
    return " ".join(sentence for sentence in sentences if sentence and not INSTRUCTION.fullmatch(sentence))
