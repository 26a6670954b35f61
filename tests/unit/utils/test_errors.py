"""Error messages are safe to print."""

from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.utils.errors import UserError, escape_control_characters


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Ll"])))
def test_escaped_text_is_printable(text):
    escaped = escape_control_characters(text)
    assert escaped.isprintable() and escape_control_characters(escaped) == escaped


def test_user_error_keeps_newlines_and_accents():
    assert str(UserError("lésion\x1b[2J\r\nnext\x9b")) == "lésion\\x1b[2J\\r\nnext\\x9b"
