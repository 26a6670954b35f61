"""The final answer of a generated text, without its reasoning, tags and markup."""

import re

# <unused94> and <unused95> delimit MedGemma's reasoning.
_REASONING_START = re.compile(r"<(?:think|thinking|reasoning|unused94)>", re.IGNORECASE)
_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|<unused95>", re.IGNORECASE)
_LATEX_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_DELIMITED_ANSWER = re.compile(
    r'<answer>([^<]*(?:<(?!/?answer>)[^<]*)*)|\\boxed\{([^{}]*)\}|"(?:final_)?answer"\s*:\s*"([^"]*)"', re.IGNORECASE
)
_MARKUP = re.compile(r"</?[a-z_]+>|<\|\w+\|>|\\boxed|[*`#${}]|_(?<!\w_)_*|_(?!\w)", re.IGNORECASE)
_ANSWER_LABEL = re.compile(
    r"(?=[ac答])(?:\banswer(?: is\b:?|\s?:)|\b(?:assistant|conclusion):|答案[是为]?[:：])", re.IGNORECASE
)
_MARKER_CHARACTER = re.compile(r"[<\\*`#${}_:]")


def list_final_texts(text: str) -> list[str]:
    """Return the parts of `text` that may hold its answer, most specific first. There is at least one."""
    if not _has_markers(text):
        return [text.strip()]
    text = _REASONING_END.split(text)[-1]
    # Reasoning that is never closed was truncated before the answer.
    text = _LATEX_STYLE.sub(r"\1", _REASONING_START.split(text)[0])
    if delimited := [_remove_markup("".join(groups)) for groups in _DELIMITED_ANSWER.findall(text)]:
        text = " or ".join({part.casefold(): part for part in delimited}.values())
    text = _remove_markup(text)
    labeled_text = _ANSWER_LABEL.split(text)[-1].strip()
    return [*dict.fromkeys([labeled_text or text, text])]


def _has_markers(text: str) -> bool:
    """Whether any pattern above can match. Most texts are plain, and this test is much faster than the patterns."""
    return bool(_MARKER_CHARACTER.search(text)) or "answer" in text.casefold() or not text.isascii()


def _remove_markup(text: str) -> str:
    return _MARKUP.sub("", text).strip()
