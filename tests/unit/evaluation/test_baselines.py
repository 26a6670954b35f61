from dataclasses import replace

import numpy as np
import pytest
from generated_predictions import create_record

from dci_lightning.evaluation import baselines
from dci_lightning.evaluation.baselines import Features, predict_kernel_ridge, predict_question_only

ANSWERS = {"Which side?": ("left", "right"), "Is it bright?": ("yes", "no")}


def create_records(indices):
    """The answer depends on the question, and on whether the image's index is a multiple of 3."""
    return [create_record(i, answers[i % 3 == 0], question=q) for i in indices for q, answers in ANSWERS.items()]


def encode_records(records):
    images = np.array([[int(r.id) % 3 == 0, int(r.id) % 3 != 0, np.sin(int(r.id))] for r in records], np.float32)
    question_indices = np.array([list(ANSWERS).index(record.question) for record in records])
    return Features(np.eye(2, dtype=np.float32), question_indices, [images], np.arange(len(records)))


def test_question_only_gives_the_most_frequent_answer_of_each_question():
    assert predict_question_only(create_records(range(30)), create_records([99])) == ["left", "yes"]


@pytest.mark.parametrize("row_limit", [1000, 40])
def test_kernel_ridge_combines_the_question_and_the_image_without_the_test_answers(row_limit, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_KERNEL_ROWS", row_limit)
    monkeypatch.setattr(baselines, "BATCH_SIZE", 3)
    test = create_records(range(100, 120))
    predictions = predict_kernel_ridge(create_records(range(60)), [replace(r, answer="") for r in test], encode_records)
    assert predictions == [record.answer for record in test]


def test_both_respect_choices():
    train = create_records(range(30))
    test = [create_record(1, question="Which side?", choices=c) for c in (("both", "Right"), ("upper", "lower"))]
    assert predict_question_only(train, test) == predict_kernel_ridge(train, test, encode_records) == ["Right", "upper"]


@pytest.mark.parametrize("answers", [["no", "no"], ["no", "yes"]])
def test_question_only_with_one_or_two_answers(answers):
    train = [create_record(0, answer, question=question) for question, answer in zip("?A", answers, strict=True)]
    assert predict_question_only(train, train) == answers


def test_question_only_is_cached_by_content(monkeypatch, empty_cache):
    expected = predict_question_only(create_records(range(9)), create_records([9]))
    monkeypatch.setattr(baselines, "_fit_question_only", lambda train, test: ["refitted"])
    assert predict_question_only(create_records(range(9)), create_records([10])) == expected
    assert predict_question_only(create_records(range(8)), create_records([10])) == ["refitted"]
