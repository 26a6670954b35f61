"""Which weights each loss reaches, and what the model is allowed to see."""

import pytest
import torch
from torch.testing import assert_close

from dci_lightning.datamodules import Phantom
from dci_lightning.models.causal.intervention import adjust_logits
from dci_lightning.models.fusion.dictionaries import initialize_dictionaries
from dci_lightning.models.fusion.padding import pad_batch
from dci_lightning.module import DCIModule
from dci_lightning.settings import EncoderSettings, LossSettings, NetworkSettings, OptimizerSettings

PARTS = {
    "encoders": ("model.vision", "model.text"),
    "adjustment": ("model.network.image_adjustment", "model.network.text_adjustment"),
    "fusion": ("model.network.fusion",),
    "I": ("model.network.instrument.instrument_head",),
    "C": ("model.network.instrument.confounder_head",),
    "regressor": ("model.network.instrument.regressor",),
    "q": ("objective.conditions.independence", "objective.conditions.exclusion"),
    "prior": ("model.network.intervention",),
    "p_do": ("objective.consistency.causal_head",),
    "raw head": ("objective.consistency.raw_head",),
}
SHARED = {"encoders", "adjustment", "fusion"}


def build_module(**network):
    """Return the module, and a function that collates the training records at given indices."""
    data = Phantom(images=8)
    settings = NetworkSettings(width=16, prototypes=4, intervention=True, **network)
    module = DCIModule(EncoderSettings("tiny", "tiny"), settings)
    module.build(data)
    collator, records = module.get_collator("train"), data.get_records("train")
    initialize_dictionaries(module.model, collator, 0)
    return module.eval(), lambda indices: collator([records[index] for index in indices])


def compute_loss(module, collate):
    batch = collate(range(24))
    return module.objective(module.model(batch.inputs), batch)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("loss/answer", SHARED | {"I", "regressor"}),
        ("loss/relevance", SHARED | {"I"}),
        ("information/I_C", SHARED | {"I", "C"}),
        ("information/I_A", SHARED | {"I"}),
        ("loss/reconstruction", SHARED | {"C"}),
        ("loss/prior", {"prior"}),
        ("loss/estimators", {"q"}),
        ("loss/do_answer", {"encoders", "adjustment", "p_do"}),
        ("loss/consistency", {"encoders", "raw head"}),
    ],
)
def test_which_weights_a_loss_reaches(term, expected):
    module, collate = build_module()
    torch.nn.init.normal_(module.objective.conditions.exclusion.q.weight)
    compute_loss(module.train(), collate)[1][term].backward()
    reached = [name for name, weight in module.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert {part for part, prefixes in PARTS.items() if any(name.startswith(prefixes) for name in reached)} == expected


def test_equation_16_with_the_papers_weights():
    assert OptimizerSettings() == OptimizerSettings(lr=1e-4, weight_decay=0.01, warmup=0.05)
    module, collate = build_module()
    torch.nn.init.normal_(module.objective.conditions.exclusion.q.weight)
    terms = compute_loss(module, collate)[1]
    weights = {"answer": 1, "relevance": 0.1, "independence": 0.1, "exclusion": 0.05, "consistency": 0.5}
    weights |= {"do_answer": 0.5, "reconstruction": LossSettings().reconstruction}
    assert_close(terms["loss/total"], sum(weight * terms[f"loss/{name}"] for name, weight in weights.items()))


@pytest.mark.parametrize("backdoor", [True, False])
@pytest.mark.parametrize("instrument", [True, False])
def test_every_weight_has_a_gradient_as_ddp_requires(backdoor, instrument):
    module, collate = build_module(backdoor=backdoor, instrument=instrument)
    compute_loss(module, collate)[0].backward()
    assert [name for name, weight in module.named_parameters() if weight.grad is None] == []


def test_an_answer_does_not_depend_on_the_rest_of_the_batch():
    module, collate = build_module()
    indices = [7, 0, 30, 8, 1, 9, 47]
    alone = torch.cat([module.model(collate([index]).inputs).logits for index in indices])
    assert_close(module.model(collate(indices).inputs).logits, alone, atol=1e-4, rtol=0)


def test_the_answer_and_its_type_never_reach_the_model():
    module, collate = build_module()
    before = module.model(collate([0, 1]).inputs).logits
    for record in module.data.get_records("train"):
        record.answer, record.answer_type, record.question_type = "other", "open", "other"
    assert torch.equal(module.model(collate([0, 1]).inputs).logits, before)


@pytest.mark.parametrize("use_image", [True, False])
def test_only_the_question_only_model_ignores_the_image(use_image):
    module, collate = build_module(use_image=use_image)
    batch = collate([0]).inputs
    same = torch.equal(module.model(batch).logits, module.model(batch._replace(images=255 - batch.images)).logits)
    assert same != use_image


def test_padding_for_cuda_graphs_changes_no_answer():
    module, collate = build_module()
    batch = collate([7, 0, 30, 8, 1, 9, 47, 0, 20]).inputs
    larger = pad_batch(batch, 64)
    assert (len(larger.images), len(larger.questions)) == (8, 9) != (len(batch.images), len(batch.questions))
    assert_close(module.model(larger).logits, module.model(batch).logits, atol=1e-4, rtol=0)


def test_the_intervention_lowers_probable_answers_and_leaves_impossible_ones():
    priors = torch.tensor([[[0.5, 0.5, 0], [0.9, 0.1, 0]]])
    after = adjust_logits(torch.tensor([[2.0, 1, -5]]), priors, torch.tensor([0.0, 2]))
    assert_close(after, torch.tensor([[0.2, 0.8, -5]]))


@pytest.mark.parametrize("training", [True, False])
def test_the_intervention_acts_only_after_training(training):
    module, collate = build_module(dropout=0, intervention_strength=1)
    network = module.model.network
    output = module.train(training).model(collate([0, 1]).inputs)
    assert torch.equal(output.logits, network.decoder(output.decoder_inputs.purified)) == training


def test_the_readout_equals_the_first_word_of_a_full_layer():
    module, collate = build_module()
    layer, inputs = module.model.network.fusion.layers[0], collate([7, 0, 30, 8, 1]).inputs
    words, patches, mask = torch.randn(5, 6, 16), torch.randn(3, 10, 16), torch.arange(6) < torch.arange(2, 7)[:, None]
    readout, attention = layer.read_out(words, mask, patches, inputs)
    assert_close(readout, layer(words, mask, patches, inputs)[:, 0])
    assert_close(attention.sum(2), torch.ones(5, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_weight_of_the_text_decoders_network_has_a_finite_gradient(dtype):
    module, collate = build_module(decoder="text", lexical=True, confounder_source="image")
    module.model.network.image_projection.token_normalizer.erase_directions(torch.eye(64)[:2])
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss, _ = compute_loss(module.train(), collate)
    loss.backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in module.parameters())
