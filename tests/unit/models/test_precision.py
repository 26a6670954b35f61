import generated
import torch
from helpers import SMALL, get_only_run, run_cli

import dci_lightning
from dci_lightning.models.encoders.tiny import TinyVision


def test_cached_features_and_answers_never_use_tf32(monkeypatch, empty_cache):
    flags, encode = [], TinyVision.encode

    def record_flags(self, images):
        # The probe for output dimensions has a batch size of 1, and its values are discarded.
        flags.append((len(images), torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()))
        return encode(self, images)

    monkeypatch.setattr(TinyVision, "encode", record_flags)
    run_cli("fit", *SMALL, "--model.encoders.freeze_vision=true")
    assert {flag[1:] for flag in flags if flag[0] > 1} == {(False, "highest")}
    predictor = dci_lightning.load(get_only_run() / "best.ckpt")
    flags.clear()
    predictor.ask(generated.create_image(0), "What size?")
    assert flags == [(1, False, "highest")] and torch.backends.cudnn.allow_tf32
