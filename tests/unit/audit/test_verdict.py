"""The findings for models whose behavior is known."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from generated_predictions import create_record
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.audit.evidence import collect_evidence
from dci_lightning.audit.rows import Rows
from dci_lightning.audit.trivial import compute_permutation_gains, predict_majority
from dci_lightning.audit.verdict import create_verdict

COUNT = 1000


@pytest.fixture(scope="module")
def records():
    """Site B has three times the prevalence of A, and no is the most frequent answer at both."""
    generator = np.random.default_rng(0)
    return [
        create_record(
            index,
            "yes" if generator.random() < (0.1, 0.3)[index % 2] else "no",
            question="Is there edema?",
            finding="edema",
            metadata={"site": "AB"[index % 2], "sex": "FM"[generator.integers(2)]},
        )
        for index in range(COUNT)
    ]


def predict_with_rate(records, get_yes_rate):
    generator = np.random.default_rng(1)
    return ["yes" if generator.random() < get_yes_rate(record) else "no" for record in records]


def get_findings(records, predictions, **arguments):
    verdict = create_verdict(collect_evidence(records, predictions, **arguments), {})
    assert all("95% interval" in finding.message and "Next: " in finding.message for finding in verdict.findings)
    return {(finding.kind, finding.column): finding.message for finding in verdict.findings}


def test_an_accurate_model_has_no_shortcut_although_the_site_predicts_its_answers(records):
    findings = get_findings(records, predict_with_rate(records, lambda r: 0.95 if r.answer == "yes" else 0.05))
    assert list(findings) == [("confounder", "site")]


def test_a_model_with_no_sensitivity_ignores_the_image_and_does_not_beat_the_baseline(records):
    findings = get_findings(records, predict_with_rate(records, lambda _: 0.036))
    assert list(findings) == [("ignores_image", None), ("trivial_baseline", None), ("confounder", "site")]
    assert findings["ignores_image", None].startswith("The model ignores the image.")
    assert "sensitivity is" in findings["trivial_baseline", None]


def test_a_shortcut_is_found_in_sentences_and_through_negated_questions(records):
    answers = predict_with_rate(records, lambda r: 0.7 * (r.answer == "yes") + 0.2 * (r.metadata["site"] == "B"))
    opposites, rows = {"yes": "no", "no": "yes"}, []
    for index, (record, answer) in enumerate(zip(records, answers, strict=True)):
        if index % 4 < 2:
            record = replace(record, question="Is edema absent?", answer=opposites[record.answer], is_negated=True)
            answer = opposites[answer]
        rows.append((record, f"{answer.capitalize()}, judging by the image."))
    findings = get_findings(*zip(*rows, strict=True))
    assert [key for key in findings if key[1]] == [("shortcut", "site"), ("confounder", "site")]
    assert "its answer to 'edema' is 'yes'" in findings["shortcut", "site"]


def test_more_errors_in_both_directions_are_an_accuracy_gap(records):
    records = [replace(record, answer=("yes", "no")[index // 2 % 2]) for index, record in enumerate(records)]
    answers = predict_with_rate(records, lambda r: abs((r.answer == "yes") - 0.3 * (r.metadata["site"] == "B")))
    assert list(get_findings(records, answers)) == [("accuracy_gap", "site")]


def test_a_confounder_is_sought_in_the_training_data(records):
    balanced = [replace(record, answer=("yes", "no")[index // 2 % 2]) for index, record in enumerate(records)]
    answers = [record.answer for record in balanced]
    assert not get_findings(balanced, answers)
    assert "training data" in get_findings(balanced, answers, train=records)["confounder", "site"]


def test_unique_questions_cannot_be_tested_and_the_verdict_says_so(records):
    unique = [replace(record, question=f"Is there edema {record.id}?", finding="") for record in records[:100]]
    verdict = create_verdict(collect_evidence(unique, [record.answer for record in unique]), {})
    assert {"image_use", "shortcut/site", "confounder/site"} <= verdict.omitted.keys()
    assert verdict.evidence.baseline.rival_accuracy < 90


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), max_size=12))
def test_the_permutation_gain_is_the_mean_over_all_pairs(pairs):
    pairs = [("a", "a"), ("b", "c"), *pairs]
    records = [create_record(index, answer) for index, (answer, _) in enumerate(pairs)]
    _, gains = compute_permutation_gains(records, Rows.from_records(records), [answer for _, answer in pairs])
    shuffled_accuracy = np.mean([first[0] == second[1] for first, second in permutations(pairs, 2)])
    assert gains.mean() == pytest.approx(np.mean([first == second for first, second in pairs]) - shuffled_accuracy)


def test_the_majority_answer_respects_negation_and_choices():
    train = [create_record(index, answer, finding="f") for index, answer in enumerate(["no", "no", "yes", "left"])]
    test = [create_record(0, finding="f", is_negated=True), create_record(1, choices=("right", "left"))]
    assert predict_majority(test, Rows.from_records(test), Rows.from_records(train)) == ["yes", "left"]
