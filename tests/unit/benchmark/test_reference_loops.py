"""The reference loops must compute our model, or the benchmark's ratios would mean nothing."""

from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from dci_lightning.benchmark import reference_loops
from dci_lightning.datamodules import Phantom
from dci_lightning.models.encoders import pmc_clip
from dci_lightning.module import DCIModule
from dci_lightning.settings import EncoderSettings, NetworkSettings


@pytest.fixture
def module(monkeypatch):
    """PMC-CLIP's architecture at a small size."""
    resnet = {"layers": [1] * 4, "output_dim": 32, "heads": 2, "image_size": 64, "width": 8}
    monkeypatch.setattr(pmc_clip, "RESNET", resnet)
    monkeypatch.setattr(pmc_clip, "BERT", pmc_clip.BERT | {"hidden_size": 24, "num_hidden_layers": 1})
    module = DCIModule(EncoderSettings(pretrained=False), NetworkSettings(width=16, prototypes=4))
    module.build(Phantom(images=16))
    for dictionary in (module.model.network.visual_dictionary, module.model.network.textual_dictionary):
        dictionary.initialize(torch.randn_like(dictionary.entries))
    return module


@pytest.mark.parametrize("is_optimized", [False, True])
def test_a_reference_loop_gives_our_logits_and_trains_both_encoders(module, is_optimized):
    model, records = module.model, module.data.get_records("train")
    inputs = next(reference_loops._load_batches(module, records, is_optimized)).inputs
    assert inputs.question_mask[:, -1].any() == is_optimized
    features = reference_loops._encode_inputs(model.eval(), inputs, torch.contiguous_format)
    assert_close(model.network(*features, inputs).logits, model(inputs).logits, atol=1e-4, rtol=1e-4)

    weights = [model.vision.visual.conv1.weight, model.text.text_projection]
    initial_weights = [weight.clone() for weight in weights]
    # More steps than an epoch has.
    assert len(list(islice(reference_loops.run_training_steps(module.train(), records, is_optimized), 4))) == 4
    assert not any(map(torch.equal, weights, initial_weights))
