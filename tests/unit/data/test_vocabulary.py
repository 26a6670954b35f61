import json
from pathlib import Path

import pytest

from dci_lightning.data.records import Record
from dci_lightning.data.vocabulary import QuestionVocabulary, find_abstention_reason

TRAINING = {
    "Is there an opacity?": "yes",
    "Are the lungs abnormal?": "no",
    "Is this image normal?": "no",
    "Is the liver not healthy?": "yes",
    "Why is there no effusion?": "drained",
    "Where is the non-enhancing tumor?": "left",
    "Is the brain atrophied or shrunk?": "no",
    "图片中包含肝脏吗?": "包含",
    "肺不张位于哪里?": "左侧",
    "肺是健康的吗?": "是的",
}


def create_records(pairs):
    return [Record("", Path(f"{index}.png"), *pair, "") for index, pair in enumerate(pairs)]


VOCABULARY = QuestionVocabulary.from_records(create_records(TRAINING.items()))


@pytest.mark.parametrize(
    "question",
    [
        *TRAINING,
        "Can you see any OPACITIES in this scan?",
        "Does the lung look abnormal or not?",
        "Does the liver appear not healthy?",
        "What is the location of the nonenhancing tumour?",
        "Is there an opacity or an effusion?",
        "这张图像里有没有肝脏？",
        "肺是不是健康?",
        "是否存在肺不张?",
    ],
)
def test_training_questions_and_rewordings_are_answered(question):
    assert find_abstention_reason(VOCABULARY, question, "yes") is None


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is there a rib fracture?", "words 'rib', 'fracture'"),
        ("Is the liver unhealthy?", "word 'unhealthy'"),
        ("Is the tumor enhancing?", "word 'enhancing'"),
        ("Is the opacity absent?", "word 'absent'"),
        ("What type of scan was taken?", "'type'"),
        ("Is there no opacity?", "negation 'no'"),
        ("Is there no effusion?", "negation 'no'"),
        ("Isn't the lung healthy?", "negation 'not'"),
        ("Is this image normal or abnormal?", "options"),
        ("图片中包含狗吗?", "word '狗'"),
        ("肺不健康吗?", "'不'"),
        ("肺还是肝脏?", "options"),
    ],
)
def test_reason_names_the_unknown_wording(question, expected):
    assert expected in find_abstention_reason(VOCABULARY, question, "yes")


@pytest.mark.parametrize("vocabulary", [VOCABULARY, None])
def test_answer_must_be_an_option(vocabulary):
    question = "Is this image normal or abnormal?"
    assert find_abstention_reason(vocabulary, question, "Abnormal") is None
    assert find_abstention_reason(vocabulary, question, "yes", has_choices=True) is None
    assert "options" in find_abstention_reason(vocabulary, question, "left")


def test_missing_vocabulary_refuses_negations_and_passes_unknown_words():
    assert "cannot tell" in find_abstention_reason(None, "Is there no opacity?", "yes")
    assert find_abstention_reason(None, "Is there a dog?", "yes") is None


def test_rare_entries_are_counted_by_patient():
    records = create_records([("Is there a mass?", "no")] * 5 + [("Is Quuxley not ill?", "no")] * 9)
    for record in records[5:]:
        record.patient = "p0"
    assert QuestionVocabulary.from_records(records).remove_rare_entries() == QuestionVocabulary({"mass": 5}, {}, {})


@pytest.mark.parametrize("language", ["en", "zh"])
def test_slake_validation_questions_are_answered(real_data, language):
    train, validation = (
        [(r["question"], r["answer"]) for r in json.loads(path.read_bytes()) if r["q_lang"] == language]
        for path in (real_data / "slake/train.json", real_data / "slake/validate.json")
    )
    vocabulary = QuestionVocabulary.from_records(create_records(train))
    assert sum(bool(find_abstention_reason(vocabulary, *pair)) for pair in validation) < 0.01 * len(validation)
