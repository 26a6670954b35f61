from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.data.records import Record
from dci_lightning.models.fusion.decoders import TextDecoder
from dci_lightning.models.fusion.lexicon import Lexicon
from dci_lightning.models.fusion.options import OptionFinder
from dci_lightning.settings import NetworkSettings

ANSWERS = ["yes", "no", "CT", "T2 weighted", "white matter", "gray matter", "liver", "spleen", "kidney", "肝脏"]


def get_candidates(answers, choices):
    return Lexicon(AnswerVocabulary(answers)).get_candidates(["Which?"] * len(choices), choices)


def create_text_decoder(rows):
    records = [Record("", Path(), question, answer, "", choices=tuple(choices)) for question, answer, choices in rows]
    lexicon = Lexicon.from_training(NetworkSettings(decoder="text"), records)
    decoder = TextDecoder(8, lexicon, dropout=0)
    decoder.lexicon = lexicon
    return decoder, records


def compute_scores(decoder, purified, questions, choices):
    """For each question, the score of each candidate's text."""
    logits, _ = decoder.decode(purified, decoder.lexicon.collate(questions, choices).candidates)
    candidates = decoder.lexicon.get_candidates(questions, choices)
    return [
        {text: score for column, score in enumerate(scores) if (text := candidates.get_text(row, column))}
        for row, scores in enumerate(candidates.select(logits).tolist())
    ]


def test_candidates_mix_choices_with_the_vocabulary():
    candidates = get_candidates(["left", "right", "yes"], [["Right", "both"], [], ["a", "b", "LEFT"]])
    scores, excluded = candidates.select(torch.tensor([[1.0, 2, 6]] * 3)), [-torch.inf] * 3
    expected = [[*excluded, 2, 3, -torch.inf], [1, 2, 6, *excluded], [*excluded, 3, 3, 1]]
    torch.testing.assert_close(scores, torch.tensor(expected))
    mask = candidates.find_columns([["both"], ["yes", "left", "unseen"], ["right"]])
    assert mask.nonzero().tolist() == [[0, 4], [1, 0], [1, 2]]
    assert [candidates.get_text(row, best) for row, (best,) in enumerate(candidates.rank(scores, 1))] == [
        "both",
        "yes",
        "a",
    ]


def test_an_unseen_choice_borrows_from_similar_answers():
    candidates = get_candidates(["pneumonia", "left lung", "mri"], [["Lobar pneumonia", "T2 MRI"]] * 2)
    scores = candidates.select(torch.tensor([[9.0, 0, -3], [-3, 0, 9]]))
    assert scores[:, 3:].flatten().tolist() == pytest.approx([9, -3, -3, 9], abs=0.1)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is this a CT or an MRI?", ["CT", "MRI"]),
        ("Is the mass solid or cystic?", ["solid", "cystic"]),
        ("Is the lesion in the gray or white matter?", ["gray matter", "white matter"]),
        ("Which is largest in this image: liver, spleen or kidney?", ["spleen", "kidney", "liver"]),
        ("Which is larger in this image, spleen or kidney?", ["spleen", "kidney"]),
        ("T1-weighted vs T2-weighted?", ["T1-weighted", "T2 weighted"]),
        ("肝脏还是脾脏?", ["肝脏", "脾脏"]),
        ("Is the liver normal?", []),
        ("or", []),
    ],
)
def test_options_are_found_in_the_question(question, expected):
    assert OptionFinder(AnswerVocabulary(ANSWERS)).find_named_answers(question).options == expected


@given(
    st.lists(st.sampled_from(["or", ",", "the", "CT", "a-b", "还是", "肝", "?", "_", "ß", "no"]), max_size=9).map(
        " ".join
    )
    | st.text()
)
def test_any_question_has_distinct_candidates_with_finite_scores(question):
    decoder, _ = create_text_decoder([("Which?", answer, []) for answer in ANSWERS])
    (scores,) = compute_scores(decoder, torch.randn(1, 8), [question], [[]])
    parsed = decoder.lexicon.parse_question(question, [])
    assert len(scores) == len(ANSWERS if parsed.plausible is None else parsed.plausible) + len(parsed.slots) > 0
    assert all(abs(score) < 100 for score in scores.values())


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is this a CT or an MRI?", {"CT", "MRI", "yes", "no"}),
        ("Which is it: MRI or CT?", {"CT", "MRI", "yes", "no"}),
        ("Is it T1 or T2?", {"T1", "T2", "T2 weighted", "yes", "no"}),
        ("Which test or procedure is next?", {*ANSWERS, "test", "procedure"}),
    ],
)
def test_a_question_that_offers_options_excludes_other_answers(question, expected):
    decoder, _ = create_text_decoder([("Which?", answer, []) for answer in ANSWERS])
    assert compute_scores(decoder, torch.randn(1, 8), [question], [[]])[0].keys() == expected


def train_decoder(decoder, records, purified):
    inputs = decoder.lexicon.collate([r.question for r in records], [r.choices for r in records]).candidates
    targets, optimizer = (
        torch.tensor([*map(decoder.lexicon.get_target, records)]),
        torch.optim.Adam(decoder.parameters(), 0.03),
    )
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(decoder.decode(purified, inputs)[0], targets).backward()
        optimizer.step()


def test_an_unseen_option_is_scored_by_its_words():
    rows = [("Where?", f"{side} {organ}", []) for side in ("left", "right") for organ in ("lung", "kidney")]
    decoder, records = create_text_decoder(rows)
    train_decoder(decoder, records, purified := torch.eye(8)[[0, 0, 1, 1]])
    left, right = compute_scores(decoder, purified[1:3], ["Where?"] * 2, [["left lobe", "right lobe"]] * 2)
    assert left.keys() == {"left lobe", "right lobe"}
    assert left["left lobe"] > left["right lobe"] + 1 and right["right lobe"] > right["left lobe"] + 1


def test_a_question_with_options_gets_one_of_them():
    names = [f"organ{index}" for index in range(12)]
    rows = [(f"Is it the {a} or the {b}?", a, []) for a, b in zip(names, names[::-1], strict=True)]
    decoder, records = create_text_decoder(rows)
    train_decoder(decoder, records, torch.ones(12, 8))
    (scores,) = compute_scores(decoder, torch.ones(1, 8), ["Is this a CT or an MRI?"], [[]])
    assert set(sorted(scores, key=scores.get)[-2:]) == {"CT", "MRI"}


def test_training_scores_a_multiple_choice_question_against_its_choices_alone():
    decoder, records = create_text_decoder([("A?", "b", ["a", "B"]), ("B?", "c", [])])
    _, scorer = decoder.decode(torch.ones(2, 8), decoder.lexicon.collate(["A?", "B?"], [["a", "B"], []]).candidates)
    assert scorer.is_candidate.tolist() == [[False, False, True, True], [True, True, False, False]]
    assert [decoder.lexicon.get_target(record) for record in records] == [3, 1]
