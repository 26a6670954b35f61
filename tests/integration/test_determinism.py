"""With `deterministic: true`, a kernel that is not deterministic gives one error."""

import pytest
import torch
import yaml
from helpers import SMALL, get_only_run, run_cli, run_cli_expecting_error
from torch.nn import functional as F

from dci_lightning.models.encoders.base import pool_feature_map

NONDETERMINISTIC = "--trainer.callbacks+=fault_injection.RunNondeterministicOperation"


def test_nondeterministic_operation_warns_by_default_and_can_be_refused():
    expected = "put_ does not have a deterministic implementation. Set --trainer.deterministic warn"
    assert expected in run_cli_expecting_error("fit", *SMALL, NONDETERMINISTIC, "--trainer.deterministic=true")
    with pytest.warns(UserWarning, match="deterministic implementation"):
        run_cli("fit", *SMALL, NONDETERMINISTIC, "--trainer.max_steps=1")
    # Without --ckpt_path, so the run is found although its setting is not the default.
    assert expected in run_cli_expecting_error("test", *SMALL, NONDETERMINISTIC, "--trainer.deterministic=true")
    run_cli("fit", *SMALL, "--ckpt_path", get_only_run() / "last.ckpt")
    config = yaml.safe_load((get_only_run() / "config.yaml").read_text())
    assert (config["trainer"]["deterministic"], config["cuda_graphs"]) == ("warn", False)


@pytest.mark.parametrize(("input_side", "side"), [(7, 4), (16, 8), (3, 1)])
def test_differentiable_pooling_equals_adaptive_pooling(input_side, side):
    feature_map = torch.randn(2, 3, input_side, input_side, requires_grad=True)
    actual, expected = pool_feature_map(feature_map, side), F.adaptive_avg_pool2d(feature_map, side)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), feature_map) for out in (actual, expected)))
