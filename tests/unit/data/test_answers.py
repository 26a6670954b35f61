from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.data.answers import UNKNOWN_INDEX, AnswerVocabulary, normalize_text


@given(st.text())
def test_normalization_is_idempotent(text):
    assert normalize_text(normalize_text(text)) == normalize_text(text)


def test_vocabulary_matches_whole_answers():
    answers = AnswerVocabulary.from_training(["No", "no", "No", "normal", "Left  lung.", "2", "03", "0.5"])
    assert answers.texts[0] == "No" and len(answers) == 6
    assert answers.get_index(" left lung") == answers.get_index("LEFT LUNG") != UNKNOWN_INDEX
    assert answers.get_index("normal") != answers.get_index("no")
    assert {answers.get_index(text) for text in ("not normal", "lung", "3", "5", "05", "")} == {UNKNOWN_INDEX}
