import os
from pathlib import Path

import pytest
import torch
from helpers import SMALL, get_only_run, run_cli
from huggingface_hub import constants
from hypothesis import settings

from dci_lightning.datamodules import base

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "integration":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolate_session(tmp_path_factory):
    """No test touches the user's cache, and parallel workers do not oversubscribe the cores."""
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # Tests reach only loopback servers. A timeout that is meant for a mirror can exceed the limit of a plain socket.
    os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)
    constants.HF_HUB_ETAG_TIMEOUT = constants.DEFAULT_ETAG_TIMEOUT


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "dci-lightning"


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def trained(tmp_path_factory, isolate_session):
    """The directory of a small phantom run that has been trained and tested. Tests must not change its checkpoints."""
    root = tmp_path_factory.mktemp("trained")
    run_cli("fit", *SMALL, "--trainer.max_epochs=4", "--data.images=128", f"--trainer.default_root_dir={root}")
    run_cli("test", f"--ckpt_path={get_only_run(root) / 'best.ckpt'}")
    return get_only_run(root)


@pytest.fixture
def summary(monkeypatch):
    """A function that returns the summary that a DataModule logs."""

    def get_summary(data):
        messages = []
        monkeypatch.setattr(base.log, "info", messages.append)
        assert data.splits
        return "\n".join(messages)

    return get_summary
