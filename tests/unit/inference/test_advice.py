from types import SimpleNamespace

import pytest
from generated_predictions import create_record

from dci_lightning.inference.advice import list_topics, suggest_changes
from dci_lightning.models.base.answers import Answer, mark_abstention
from dci_lightning.models.base.summary import TrainingSummary

TRAINING = [create_record(index, question="Where is the nodule or mass?") for index in range(5)]
MODEL = SimpleNamespace(summary=TrainingSummary.from_training([*TRAINING, create_record(5, question="Quuxley?")]))


@pytest.mark.parametrize(
    ("fields", "novelty", "expected"),
    [
        ({"question": "Where is the nodle?"}, (0, 0), ["unknown word", "'nodle': nodule"]),
        ({"question": "Where is Quuxly?"}, (0, 0), ["unknown word"]),
        ({"question": "Nodule or mass?"}, (0, 0), ["each option"]),
        ({"question": "Mass?", "further_images": ("prior.png",)}, (0, 0), ["as many images"]),
        ({"question": "Mass?"}, (2, 0), ["modality"]),
        ({"question": "Mass?"}, (0, 2), ["full question"]),
        ({"question": "Mass?"}, (2, 2), ["modality", "full question"]),
    ],
)
def test_each_reason_has_its_own_advice(fields, novelty, expected):
    record = create_record(0, **fields)
    reason = mark_abstention(Answer("yes", 1, []), record, MODEL.summary, novelty).reason
    for suggestion, text in zip(suggest_changes(MODEL, record.question, reason), expected, strict=True):
        assert text in suggestion


def test_an_unknown_negation_has_advice():
    summary = TrainingSummary.from_training([*TRAINING, create_record(5, question="Is there no nodule?")])
    record = create_record(0, question="Is there no mass?")
    reason = mark_abstention(Answer("yes", 1, []), record, summary, (0, 0)).reason
    assert "without a negation" in suggest_changes(SimpleNamespace(summary=summary), record.question, reason)[0]


def test_topics_omit_rare_words():
    assert list_topics(MODEL) == ["mass", "nodule"]
