import pytest
import torch
from torch.nn import functional as F

from dci_lightning.callbacks.calibration import MAX_SCORE_COUNT, BufferedBatch, TemperatureScaling, subsample_batches
from dci_lightning.data.answers import AnswerVocabulary
from dci_lightning.models.base.candidates import ClassifierCandidates
from dci_lightning.models.causal.strength_search import StrengthSearch


@pytest.mark.parametrize(("answer_count", "expected_count"), [(3000, 40), (50_000, 4), (MAX_SCORE_COUNT, 1)])
def test_only_a_large_validation_split_is_subsampled(answer_count, expected_count):
    batches = [BufferedBatch(None, range(256))] * 40
    assert len(subsample_batches(batches, answer_count)) == expected_count


def test_temperature_scaling_corrects_overconfidence():
    logits = 2 * torch.randn(20000, 5)
    scaling = TemperatureScaling()
    is_accepted = F.one_hot(torch.distributions.Categorical(logits=logits).sample()).bool()
    scaling.update(4 * logits, is_accepted, logits.argmax(1, keepdim=True))
    assert scaling.compute().item() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("majority_count", "minority_count", "fixed_strength", "expected"),
    [
        (10, 0, None, [0, 0]),
        (0, 10, None, [0, 1.5]),
        (11, 10, None, [0, 0]),
        (501, 500, None, [0, 1.5]),
        (0, 10, 4, [0, 4]),
    ],
)
def test_strength_search_respects_accuracy_tolerance(majority_count, minority_count, fixed_strength, expected):
    """The context's prior favors answer a, whose logit is higher by 1. The question's prior is uniform."""
    answers, search = [["a"]] * majority_count + [["b"]] * minority_count, StrengthSearch(2, fixed_strength)
    logits, priors, count = torch.tensor([1.0, 0]), torch.tensor([[0.5, 0.5], [0.9, 0.1]]), len(answers)
    candidates = ClassifierCandidates(AnswerVocabulary("ab"), [()] * count)
    search.update(
        logits.expand(count, -1), priors.log().expand(count, -1, -1), candidates, candidates.find_columns(answers)
    )
    assert search.compute().tolist() == expected
