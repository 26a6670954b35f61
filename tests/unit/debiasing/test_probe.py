"""The probe and the blend, on Gaussian features whose best classifier is known."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.data.records import Record
from dci_lightning.debiasing import Estimator
from dci_lightning.debiasing.blend import fit_blend
from dci_lightning.debiasing.probe import fit_probe, select_rows
from dci_lightning.models.base import ImageFeatures
from dci_lightning.models.base.candidates import ClassifierCandidates
from dci_lightning.models.base.readout import YesNoReadout

QUESTIONS = ("Is there a mass?", "Is there no mass?")


def create_records(labels, sites=None, finding="mass"):
    """A quarter of a finding's questions are negated."""
    records = []
    for index, label in enumerate(labels.tolist()):
        is_negated, confounders = index % 4 == 0, {} if sites is None else {"site": str(int(sites[index]))}
        answer = ("no", "yes")[bool(label) != is_negated]
        fields = {"image_hash": f"{index:05x}", "finding": finding, "is_negated": is_negated and bool(finding)}
        records.append(Record(str(index), Path(), QUESTIONS[is_negated], answer, "", confounders=confounders, **fields))
    return records


def sample_images(count, agreement):
    """The label moves one feature by two deviations, which allows 84% accuracy. The site moves another by six."""
    labels = torch.rand(count) < 0.5
    sites, features = labels ^ (torch.rand(count) > agreement), torch.randn(count, 8)
    features[:, 0] += 2 * labels
    features[:, 1] += 6 * sites
    return labels, sites, ImageFeatures([], features, features[:, None] + 0.1 * torch.randn(count, 4, 8))


@pytest.mark.parametrize("finding", ["mass", ""])
def test_the_probe_is_as_accurate_at_the_unusual_site_and_survives_storage(finding):
    labels, sites, features = sample_images(800, 0.9)
    estimator, fitted = Estimator(records := create_records(labels, sites, finding)), YesNoReadout()
    fitted.set_tensors(**fit_probe(select_rows(records), estimator.strata, estimator.weights, [features])._asdict())
    (readout := YesNoReadout()).load_state_dict(fitted.state_dict())
    labels, sites, features = sample_images(4000, 0.5)
    scores = readout.score_images(torch.cat(features.compute_descriptors(), 1))
    for question, expected in zip(QUESTIONS, (labels, ~labels), strict=True):
        is_correct = (readout.stack_margins(torch.zeros(4000), scores, [question] * 4000)[:, 1] > 0) == expected
        assert is_correct.float().mean() > 0.79 and is_correct[labels != sites].float().mean() > 0.68


def fit_readout(margins, labels, has_probe):
    readout, records = YesNoReadout(), create_records(labels)
    if has_probe:
        readout.set_tensors(image_weights=torch.ones(2, 1))
    polarities = torch.tensor([-1 if record.is_negated else 1 for record in records])
    fit_blend(readout, margins * polarities[:, None], records, {}, {record.question: record for record in records})
    return readout


def test_a_rare_findings_operating_point_removes_its_prior():
    labels = torch.rand(20_000) < 0.05
    # The exact posterior log-odds, for classes two deviations apart.
    margins = 2 * (torch.randn(20_000) + 2 * labels - 1) + torch.tensor(0.05).logit()
    readout = fit_readout(torch.stack([margins, 0 * margins], 1), labels, has_probe=False)
    assert readout(torch.zeros(2), None, QUESTIONS).tolist() == pytest.approx([2.94, -2.94], abs=0.15)


def test_a_finding_without_a_positive_validation_case_keeps_its_operating_point():
    labels, readout = torch.rand(400) < 0.1, YesNoReadout()
    absent = create_records(torch.zeros(400), finding="edema")[1::4]
    records = [*create_records(labels), *(replace(r, id=f"edema {r.id}", question="Any edema?") for r in absent)]
    fit_blend(readout, torch.randn(len(records), 2), records, {}, {record.question: record for record in records})
    mass, edema = readout(torch.zeros(2), None, [QUESTIONS[0], "Any edema?"]).tolist()
    assert edema == pytest.approx(0, abs=0.01) and mass != pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("count", "is_blended"), [(24, False), (2000, True)])
def test_the_network_is_used_only_if_validation_data_shows_that_it_helps(count, is_blended):
    labels = torch.arange(count) % 3 == 0
    margins = torch.tensor([2.0, 1.0]) * torch.randn(count, 2) + torch.tensor([2.0, 0.5]) * (2 * labels[:, None] - 1)
    assert (fit_readout(margins, labels, has_probe=True).blend[0] > 0.5) == is_blended


def test_new_margins_keep_the_other_answers_probabilities():
    candidates = ClassifierCandidates(AnswerVocabulary(["no", "liver", "yes"]), [[], ["liver", "yes"]])
    scores = candidates.select(torch.tensor([[0.1, 0.6, 0.3]] * 2).log())
    probabilities = candidates.replace_margins(scores, torch.tensor([0.0, 5.0])).exp()
    assert_close(probabilities, torch.tensor([[0.2, 0.6, 0.2, 0, 0], [0, 0, 0, 0.6, 0.3]]))
