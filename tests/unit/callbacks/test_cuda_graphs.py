"""GraphedForward's bookkeeping, with capture replaced by eager execution. test_cuda.py covers real graphs."""

import pytest
import torch
from torch.testing import assert_close

from dci_lightning.callbacks import cuda_graphs
from dci_lightning.callbacks.cuda_graphs import GraphedForward
from dci_lightning.models.fusion.batch import EncoderOutput


class NestedModule(torch.nn.Linear):
    def forward(self, features, scale):
        return {
            "features": EncoderOutput(scale * super().forward(features.pooled_output), features.tokens),
            "none": None,
        }


def warm_up_function(function, sample_args, warmup_count, *, capture_error_mode, **options):
    """As in torch, every floating-point output of the result requires gradients."""
    assert capture_error_mode == "thread_local"
    function(*sample_args)
    return lambda *args: tuple(output + 0 * args[0].sum() for output in function(*args))


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", warm_up_function)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: torch.enable_grad())


def test_a_failed_capture_is_reported_once_and_training_continues_eagerly(monkeypatch):
    def fail_capture(*args, **options):
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", fail_capture)
    monkeypatch.setattr(cuda_graphs.log, "warning", (messages := []).append)
    module = torch.nn.Linear(2, 1)
    module.forward = GraphedForward(module)
    for batch_size in (3, 4):
        module(torch.ones(batch_size, 2)).sum().backward()
    assert module.bias.grad == 7
    assert len(messages) == 1 and "runs eagerly" in messages[0] and "synchronizing" in messages[0]


def test_one_graph_is_captured_for_each_shape_and_non_tensor_value():
    module = NestedModule(2, 2)
    graphed_forward = GraphedForward(module)
    for batch_size, scale in ((3, 1), (3, 1), (4, 1), (3, 2)):
        features = EncoderOutput(torch.randn(batch_size, 2), torch.randn(batch_size, 5, 2))
        output = graphed_forward(features, scale)
        assert isinstance(output["features"], EncoderOutput)
        assert_close(output, module(features, scale))
    assert len(graphed_forward.graphs) == 3


def test_a_replayed_output_requires_gradients_only_if_the_eager_one_does():
    features = GraphedForward(NestedModule(2, 2))(EncoderOutput(torch.ones(1, 2), torch.ones(1, 5, 2)), 1)["features"]
    assert features.pooled_output.requires_grad and not features.tokens.requires_grad
