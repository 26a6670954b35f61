from string import ascii_uppercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.inference.prompts import MAX_PROMPT_CHARACTERS, parse_prompt
from dci_lightning.utils.errors import UserError

QUESTION = "Which lung is abnormal?"


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "<image>\n{}\nAnswer the question using a single word or phrase.",
        "<image 1> {} Please answer yes or no.",
        "Question: {} Answer:",
        "Respond briefly.\r\n{}\r\nShort answer:",
    ],
)
def test_instructions_are_removed(template):
    assert parse_prompt(template.format(QUESTION)) == (QUESTION, {})


@pytest.mark.parametrize(
    "text",
    [
        "A. fumigatus was cultured. Is there a cavity?",
        "Answer in one word: is there a mass",
        "Answer briefly whether it is a mass?",
        "The patient did not respond directly to treatment. Is there a mass?",
    ],
)
def test_content_is_kept(text):
    assert parse_prompt(text) == (text, {})


@given(
    st.lists(st.from_regex(r"[a-z]+( [a-z]+)?", fullmatch=True), min_size=2, max_size=8, unique=True),
    st.sampled_from(["{}. {}", "({}) {}", "{}) {}", "{}: {}", "{}.{}"]),
    st.sampled_from(
        [f"Question: {QUESTION}\nOptions:\n{{}}\nSelect one. \n", f"{QUESTION}\n{{}}", f"{{}}\n{QUESTION}"]
    ),
)
def test_lettered_lines_are_options(options, line_format, template):
    text = template.format("\n".join(map(line_format.format, ascii_uppercase, options)))
    assert parse_prompt(text) == (QUESTION, dict(zip(options, ascii_uppercase, strict=False)))


def test_a_repeated_option_has_its_first_letter():
    assert parse_prompt(f"{QUESTION}\nA. left\nB. Left\nC. right").letters == {"left": "A", "right": "C"}


def test_a_long_prompt_is_refused():
    with pytest.raises(UserError, match="limit"):
        parse_prompt("a" * (MAX_PROMPT_CHARACTERS + 1))
