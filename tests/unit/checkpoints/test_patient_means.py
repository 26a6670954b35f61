import torch
from torch.nn import functional as F

from dci_lightning.models.base.patient_means import PatientFeatures, recompute_centroids, replace_rare_entries


def test_entry_of_one_patients_many_images_is_replaced():
    vectors = torch.eye(12)
    features = PatientFeatures(vectors, [{"p0"}] * 6 + [{f"p{index}"} for index in range(1, 7)])
    entries = torch.stack([vectors[:6].mean(0), vectors[6:].mean(0)])
    replaced = replace_rare_entries(entries, features, torch.zeros(()))
    assert replaced[1].equal(entries[1])
    assert [int(part.count_nonzero()) for part in replaced[0].split(6)] == [1, 4]


def test_fewer_than_five_patients_leave_nothing():
    features = PatientFeatures(vectors := torch.eye(8), [{f"p{index % 4}"} for index in range(8)])
    assert not replace_rare_entries(vectors[:2], features, torch.zeros(())).any()
    assert not recompute_centroids(vectors[:2], features).any()


def test_rare_question_is_not_averaged_with_common_ones():
    features = PatientFeatures(vectors := torch.eye(3), [set("abcde"), set("abcdef"), {"a"}])
    centroids = F.normalize(torch.stack([vectors.mean(0), torch.zeros(3)]))
    torch.testing.assert_close(
        recompute_centroids(centroids, features), F.normalize(torch.tensor([[1.0, 1, 0], [0, 0, 0]]))
    )
