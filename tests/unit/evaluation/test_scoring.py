from pathlib import Path

import numpy as np
import pytest
from generated_predictions import create_record, create_yes_no_predictions
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, recall_score, roc_auc_score

from dci_lightning.data.records import Record
from dci_lightning.evaluation.groups import get_group_indices
from dci_lightning.evaluation.scoring import is_correct, score_predictions
from dci_lightning.evaluation.tokens import compute_token_overlap


def test_any_accepted_answer_is_correct_and_groups_are_scored_separately():
    records = [
        Record("0", Path(), "?", "no", "closed", metadata={"site": "A"}),
        Record("1", Path(), "?", "no", "closed", metadata={"site": "B"}),
        Record("2", Path(), "?", "lung", "open", "organ", alternative_answers=("Heart",), metadata={"site": "A"}),
        Record("3", Path(), "?", "left lung", "open", metadata={"site": "A"}),
    ]
    scores = score_predictions(records, ["No.", "normal", "heart", "left  LUNG"])
    assert scores["questions"] == {"overall": 4, "closed": 2, "open": 2, "type/organ": 1, "site/A": 3, "site/B": 1}
    assert scores["accuracy"] == {
        "overall": 75,
        "closed": 50,
        "open": 100,
        "type/organ": 100,
        "site/A": 100,
        "site/B": 0,
    }


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learns(seed):
    predictions = create_yes_no_predictions(seed)
    predictions.texts[:10] = ["normal"] * 10
    predictions.yes_probabilities[5:15] = [None] * 10
    scores = predictions.compute_scores()
    for group, indices in get_group_indices(predictions.records).items():
        targets = np.array([predictions.records[index].answer for index in indices])
        texts, probabilities = (
            np.array(predictions.texts)[indices],
            np.array(predictions.yes_probabilities, float)[indices],
        )
        has_score = ~np.isnan(probabilities)
        sensitivity, specificity = recall_score(targets, texts, labels=["yes", "no"], average=None)
        expected = {
            "accuracy": accuracy_score(targets, texts),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "auroc": roc_auc_score(targets[has_score] == "yes", probabilities[has_score]),
        }
        assert {name: scores[name][group] / 100 for name in expected} == pytest.approx(expected)
        assert scores["metric_questions"]["auroc"][group] == has_score.sum()


@given(*[st.sets(st.sampled_from(["left", "right", "upper", "lobe", "lung"]), min_size=1)] * 2)
def test_token_metrics_equal_scikit_learns(expected, predicted):
    f1, recall = compute_token_overlap(" ".join(predicted), " ".join(expected))
    indicators = [[word in words for word in expected | predicted] for words in (expected, predicted)]
    assert f1 == pytest.approx(f1_score(*indicators))
    assert recall == pytest.approx(recall_score(*indicators))


def test_token_metrics_use_the_best_accepted_answer_and_do_not_reward_repetition():
    records = [
        create_record(0, "left lung"),
        create_record(1, "chest", alternative_answers=("thorax",)),
        create_record(2),
    ]
    scores = score_predictions(records, ["lung lung lung", "the thorax", "no"], intervals=True)
    assert scores["token_recall"] == {"open": 75, "overall": 75}
    assert scores["token_f1"]["open"] == pytest.approx(70)


@pytest.mark.parametrize(
    ("answer", "prediction", "expected"),
    [
        ("T2-weighted", "T2 weighted", 100),
        ("two", "2", 100),
        ("the liver", "Liver!", 100),
        ("1,000", "1000", 100),
        ("can't tell", "cant tell", 100),
        ("2.5 cm", "25 cm", 0),
        ("no", "normal", 0),
        ("A", "", 0),
        ("+", "-", 0),
    ],
)
def test_normalized_accuracy(answer, prediction, expected):
    scores = score_predictions([create_record(0, answer)], [prediction], intervals=True)
    assert (scores["accuracy"]["overall"], scores["normalized_accuracy"]["overall"]) == (0, expected)


@pytest.mark.parametrize(("prediction", "expected"), [("B", 100), ("(b)", 100), ("B. right", 100), ("A", 0), ("C", 0)])
def test_a_letter_names_a_choice(prediction, expected):
    record = create_record(0, "right", choices=("left", "right"))
    assert score_predictions([record], [prediction])["accuracy"]["overall"] == expected


def test_the_text_of_a_choice_takes_precedence_over_its_letter():
    assert is_correct(create_record(0, "A", choices=("O", "A")), "A")


def test_a_column_named_type_is_separate_from_question_types_and_has_a_worst_group():
    records = [create_record(i, question_type="ct", metadata={"type": value}) for i, value in enumerate(["ct", "mr"])]
    scores = score_predictions(records, ["no", "yes"], intervals=True)
    assert (scores["questions"]["type/ct"], scores["questions"]["type (column)/ct"]) == (2, 1)
    assert scores["worst_groups"] == {"type": {"group": "type (column)/ct", "accuracy": 0, "questions": 1}}
