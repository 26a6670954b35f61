from dataclasses import replace

import pytest
from generated_predictions import create_record
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.evaluation.extraction import extract_answers
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.evaluation.terminal import format_scores
from dci_lightning.evaluation.tokens import is_normalized_match, tokenize_answer

ANSWERS = [
    *("yes", "no", "left", "right", "left lung", "upper right lobe", "lung", "liver", "spleen", "chest", "CT"),
    *("X-Ray", "2", "T2", "normal", "heart, colon", "<5 mm", "肺", "心脏"),
    *("sagittal plane", "filter blood", "fever, nausea"),
]
POLAR, OPEN, CHOICES = "Is there a mass?", "Which organ is the largest?", ("left", "right", "both sides")


def create_records(question, choices=()):
    return [create_record(index, answer, question=question, choices=choices) for index, answer in enumerate(ANSWERS)]


def extract_answer(text, question, choices=()):
    answer, is_extracted = extract_answers(create_records(question, choices), [text] * len(ANSWERS))[0]
    return answer if is_extracted else None


@pytest.mark.parametrize(
    "template",
    [
        *("<think>Yes? No. The spleen?</think>\n@", "No, the spleen.</think>@", "<answer>@</answer>", "**@**"),
        *("No spleen. $\\boxed{\\text{@}}$", "ANSWER: @", "The spleen is small, so the final answer is @."),
        *('```json\n{"reason": "no spleen", "answer": "@"}\n```', "@</s>", "<unused94>spleen<unused95>@"),
    ],
)
@pytest.mark.parametrize(("question", "answer"), [(POLAR, "yes"), (OPEN, "liver")])
def test_reasoning_and_markup_are_removed(template, question, answer):
    assert extract_answer(template.replace("@", answer), question) == answer


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, "yes") for text in ("Yes, a mass.", "True", "Y", "Yes, but there is no effusion.", "yes it is")],
        *[(text, "no") for text in ("No, it is absent.", "FALSE", "n", "No mass or nodule is seen in the lung")],
        *[(text, None) for text in ("Normal study", "Nodule", "Not sure", "True lumen", "The lung is clear.")],
        *[(text, None) for text in ("yes or no", "Yes. No.", "no yes", "Yes/No", "<think>Yes, it", "")],
        ("\\boxed{yes} \\boxed{no}", None),
    ],
)
def test_only_a_leading_yes_or_no_answers_a_polar_question(text, expected):
    assert extract_answer(text, POLAR) == expected


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        (OPEN, "The largest organ is the liver, which lies below the lungs.", "liver"),
        (OPEN, "The chest X-ray shows that the lungs are largest.", "lung"),
        (OPEN, "It is the liver, not the spleen.", "liver"),
        (OPEN, "The colon and the heart.", "heart, colon"),
        (OPEN, "It is the liver. It is the spleen.", None),
        (OPEN, "It is the liver or the pancreas.", None),
        (OPEN, "The liver, which could also be the spleen.", None),
        (OPEN, "It isn't the liver.", None),
        (OPEN, "The liver is not the largest.", None),
        (OPEN, "A delivery", None),
        ("What modality is used?", "It is a chest radiograph.", "X-Ray"),
        ("Which part of the body is it?", "A computed tomography scan of the thorax", "chest"),
        ("How many kidneys are there?", "There are two kidneys.", "2"),
        ("How many organs are there?", "There are two: the liver and the spleen.", "2"),
        ("What color is it?", "In the chest X-ray, it is pink.", None),
        ("What type of image is this?", "Chest X-ray", "X-Ray"),
        ("Where is the liver?", "The liver is on the right.", "right"),
        ("Where is the mass?", "In the right upper lobe of the lung.", "upper right lobe"),
        ("Where is the mass?", "It is in the left lung.", "left lung"),
        ("Where is the mass?", "It is in the left portion of the lung.", "left lung"),
        ("Where is the mass?", "It is on the left, far from the lung.", None),
        ("Where is the mass?", "It is a left-sided splenic mass.", "left"),
        ("Where is the mass?", "It is left right.", None),
        (OPEN, "The liver, which is enlarged, and the spleen.", None),
        ("Which plane is it?", "It is a sagittal imaging plane.", "sagittal plane"),
        ("Which side of the lung has a mass?", "The left lung has one.", "left"),
        ("Is the left or right lung smaller?", "The left lung is smaller.", "left"),
        ("Is the left or right lung smaller?", "The left lung and the right lung.", None),
        ("What disease is shown?", "The CT shows two cysts in the liver.", None),
        ("What is the function of this organ?", "It is the spleen, which filters blood.", "filter blood"),
        ("What symptoms are likely?", "Several, such as nausea and fever.", "fever, nausea"),
        (OPEN, "The digestive system, specifically the liver.", "liver"),
        (OPEN, "Not the digestive system, specifically the liver.", None),
        (OPEN, "The hepatic artery.", None),
        (OPEN, "It is the liver. The liver lies beside the spleen.", "liver"),
        (OPEN, "It is the pancreas. The pancreas lies beside the spleen.", None),
        (OPEN, "It is the liver. The liver or the spleen is the largest.", None),
        ("How large is it?", ">5 mm", None),
        ("Is the lung mass on the left or the right?", "Yes, the lung mass is on the right.", "right"),
        ("Which is bigger, liver or spleen?", "The spleen is larger than the liver.", "spleen"),
        ("Which is smaller, liver or spleen?", "The spleen is larger than the liver.", None),
        ("最大的器官是什么?", "最大的器官是心脏。", "心脏"),
        ("最大的器官是什么?", "不是心脏。", None),
    ],
)
def test_a_sentence_gives_the_one_known_answer_that_it_affirms(question, text, expected):
    assert extract_answer(text, question) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, "right") for text in ("B", "(b)", "B. right", "The answer is B.", "I choose option B", "\\boxed{B}")],
        ("A mass is seen on both sides.", "both sides"),
        *[(text, None) for text in ("A or B", "A, B, C", "a b c", "B. left", "D", "Not option B", "liver")],
    ],
)
def test_a_choice_is_named_by_letter_or_in_a_sentence(text, expected):
    assert extract_answer(text, "Which side?", CHOICES) == expected


@given(
    st.permutations(ANSWERS),
    st.sampled_from([" ", ", ", " or ", " and ", ". ", "\n", "/", "; "]),
    st.sampled_from(["{}", "It is {}.", "<answer>{}</answer>"]),
    st.sampled_from([POLAR, OPEN, "What modality is used?", "Is it left or right?", "What causes it?", "Which plane?"]),
)
def test_answering_with_every_candidate_scores_zero(answers, separator, template, question):
    texts = [template.format(separator.join(answers))] * len(ANSWERS)
    scores = score_predictions(create_records(question), texts, intervals=True)
    assert scores["extracted_accuracy"]["overall"] == 0
    assert scores["token_recall"]["overall"] == 0


@given(st.permutations(ANSWERS), st.lists(st.sampled_from([*ANSWERS, "is", "not", ",", "or", "<answer>"])) | st.text())
def test_the_true_answer_has_no_effect(answers, words):
    records, texts = create_records(OPEN), [" ".join(words)] * len(ANSWERS)
    permuted = [replace(record, answer=answer) for record, answer in zip(records, answers, strict=True)]
    assert len({*extract_answers(records, texts), *extract_answers(permuted, texts)}) == 1


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_an_exact_answer_is_always_correct(answers):
    records = [create_record(index, answer) for index, answer in enumerate(answers)]
    assert score_predictions(records, answers, intervals=True)["extracted_accuracy"]["overall"] == 100


def test_metrics_use_the_extracted_text_and_failures_are_shown():
    records = [create_record(0, question=POLAR), create_record(1, "no", question=POLAR), create_record(2, "liver")]
    scores = score_predictions(records, ["Yes, there is.", "Hard to say", "It is the liver."], intervals=True)
    metrics = ("accuracy", "extracted_accuracy", "sensitivity", "specificity", "token_f1")
    assert [scores[metric]["overall"] for metric in metrics] == pytest.approx([0, 200 / 3, 100, 0, 100])
    assert "from 1 of 3 predictions" in format_scores(scores) and "id 1: Hard to say" in format_scores(scores)


@given(st.text("aAnthe 1,.-'é"), st.text("aAnthe 1,.-'é"))
def test_the_length_bound_does_not_change_a_normalized_match(prediction, answer):
    tokens = tokenize_answer(prediction)
    assert is_normalized_match(prediction, [prediction]) == bool(tokens)
    assert is_normalized_match(prediction, [answer]) == (bool(tokens) and tokens == tokenize_answer(answer))
