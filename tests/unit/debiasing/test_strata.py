"""Propensities, and the discovery of strata, on records with known counts."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dci_lightning.data.records import Record
from dci_lightning.debiasing.appearance import Appearance, discover_strata
from dci_lightning.debiasing.propensities import Propensities
from dci_lightning.debiasing.strata import get_declared_strata, predicts_answers
from dci_lightning.evaluation.association import measure_answer_gain


def create_records(*cells):
    """Each cell is a count, a question, an answer and the confounders."""
    rows = [cell[1:] for cell in cells for _ in range(cell[0])]
    return [
        Record(str(index), Path(), question, answer, "", confounders=confounders, image_hash=f"{index:x}")
        for index, (question, answer, confounders) in enumerate(rows)
    ]


def fit_propensities(records):
    propensities = Propensities(records, get_declared_strata(records))

    def get_offsets(index):
        return dict(zip(propensities.answers.texts, propensities.compute_offsets(records[index]), strict=True))

    weights = [*propensities.compute_weights(records, is_training=True).values()]
    return propensities, get_offsets, np.array(weights)


A, B = {"site": "A"}, {"site": "B"}
CONFOUNDED = [(900, "Mass?", "no", A), (100, "Mass?", "yes", A), (100, "Mass?", "no", B), (900, "Mass?", "yes", B)]


def test_offsets_are_the_sites_log_odds_and_weights_balance_the_cells():
    propensities, get_offsets, weights = fit_propensities(create_records(*CONFOUNDED))
    offsets = get_offsets(0)
    assert offsets["no"] - offsets["yes"] == pytest.approx(math.log(9), abs=0.04)
    assert [part.sum() for part in np.split(weights, [900, 1000, 1100])] == pytest.approx([500] * 4, rel=0.02)
    assert propensities.overlap == 1


def test_an_answer_that_a_site_never_has_gets_no_offset():
    exclusive = [(200, "Organ?", "lung", A), (200, "Organ?", "brain", B), (200, "CT?", "yes", A), (200, "CT?", "no", B)]
    propensities, get_offsets, _ = fit_propensities(create_records(*exclusive, *CONFOUNDED))
    assert get_offsets(0)["brain"] == 0 and get_offsets(400)["no"] == 0
    assert propensities.overlap == pytest.approx(2400 / 2800)


def test_wording_that_reveals_the_site_is_part_of_the_confounder():
    cells = [
        (count, "Nodule round?" if site is A else "Mass round?", answer, site) for count, _, answer, site in CONFOUNDED
    ]
    opposite = [
        (count, q.replace("round", "square"), "yes" if a == "no" else "no", site) for count, q, a, site in cells
    ]
    _, get_offsets, _ = fit_propensities(create_records(*cells, *opposite))
    assert get_offsets(0)["no"] - get_offsets(0)["yes"] > 1 and get_offsets(2000)["yes"] - get_offsets(2000)["no"] > 1


def test_the_question_prior_lowers_only_the_answers_that_the_question_has():
    declared = {"question": ""}
    cells = [(80, "Side?", "left", declared), (20, "side", "right", declared), (50, "Organ?", "lung", declared)]
    _, get_offsets, weights = fit_propensities(create_records(*cells))
    assert get_offsets(0) == pytest.approx({"left": 0, "right": math.log(0.25), "lung": 0})
    assert [weights[:80].sum(), weights[80:100].sum(), weights[100:].sum()] == pytest.approx([50, 50, 50])


@pytest.mark.parametrize(("agreement", "is_found"), [(0.9, True), (0.5, False)])
def test_only_an_appearance_that_predicts_the_answer_becomes_strata(agreement, is_found):
    """Modality is the widest gap in the features, and decides one question. The site is a narrower one."""
    generator = np.random.default_rng(0)
    answers, modalities = generator.integers(2, size=(2, 600))
    answers[::20] = modalities[::20]
    sites = answers ^ (generator.random(600) > agreement)
    records = create_records(*((1, f"Finding {i % 20}?", ("no", "yes")[a], {}) for i, a in enumerate(answers)))
    features = generator.normal(size=(600, 40)) + np.c_[sites, 3 * modalities] @ generator.normal(size=(2, 40)) * 1.5
    appearance = Appearance({record.image_hash: i for i, record in enumerate(records)}, torch.tensor(features))
    classifier = discover_strata(records, appearance)
    assert classifier.is_confounder == is_found
    if is_found:
        assert len(set(zip(classifier.assign_strata(appearance, records), sites, strict=True))) == 2


def test_answer_gain_is_what_a_label_adds_to_the_question():
    records = create_records(*CONFOUNDED)
    assert measure_answer_gain(records, [*get_declared_strata(records).values()]) == pytest.approx(40, abs=1)
    assert abs(measure_answer_gain(records, [str(index % 2) for index in range(len(records))])) < 3


@pytest.mark.parametrize(("rare_count", "expected"), [(6, "site=A"), (12, "other")])
def test_strata_that_are_too_small_to_estimate_are_pooled(rare_count, expected):
    rare = [(1, "Mass?", "yes", {"site": f"rare{index}"}) for index in range(rare_count)]
    *training, unseen = create_records(
        (30, "Mass?", "no", A), (20, "Mass?", "yes", B), *rare, (1, "Mass?", "no", {"site": "C"})
    )
    assert [*get_declared_strata(training, [unseen]).values()] == 30 * ["site=A"] + 20 * ["site=B"] + (
        rare_count + 1
    ) * [expected]


def test_unrelated_strata_rarely_pass_as_confounders_although_patients_repeat():
    def is_detected(seed, agreement):
        generator = np.random.default_rng(seed)
        labels = generator.integers(2, size=60)
        sites = labels ^ (generator.random(60) > agreement)
        # Half of the questions are negated, so the site says nothing about the answer without the question.
        cells = [
            (3, ("Mass?", "No mass?")[negated], ("no", "yes")[label ^ negated], {"site": "AB"[site]})
            for label, site in zip(labels, sites, strict=True)
            for negated in (0, 1)
        ]
        records = [replace(record, patient=str(index // 6)) for index, record in enumerate(create_records(*cells))]
        return predicts_answers(records, get_declared_strata(records), [record.question for record in records])

    assert sum(is_detected(seed, 0.5) for seed in range(40)) <= 2
    assert all(is_detected(seed, 0.85) for seed in range(5))
