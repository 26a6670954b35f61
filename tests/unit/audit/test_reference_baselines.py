from dataclasses import replace

import torch

from dci_lightning.audit.baselines import compute_reference_baselines
from dci_lightning.datamodules import Phantom
from dci_lightning.models.fusion.model import DCI
from dci_lightning.settings import EncoderSettings, LossSettings, NetworkSettings, OptimizerSettings, Settings


def test_frozen_and_trainable_encoders_give_the_same_scores():
    data, scores = Phantom(images=32), []
    for is_frozen in (True, False):
        torch.manual_seed(0)
        encoders = replace(
            EncoderSettings(), vision="tiny", text="tiny", freeze_vision=is_frozen, freeze_text=is_frozen
        )
        settings = Settings(encoders, NetworkSettings(width=32), LossSettings(), OptimizerSettings())
        model = DCI.from_records(settings, data.get_records("train"))
        scores.append(compute_reference_baselines(model, data))
        assert model.training
    assert scores[0] == scores[1] and list(scores[0]) == ["question_only", "kernel_ridge", "weighted_probe"]
