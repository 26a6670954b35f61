import pytest
import torch
from helpers import SMALL, run_cli, run_cli_expecting_error

from dci_lightning.training import hardware


@pytest.mark.parametrize(
    ("capabilities", "precision"), [({"avx512_bf16": True}, "bf16-mixed"), ({"avx2": True}, "32-true")]
)
def test_precision_follows_the_cpu(monkeypatch, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    settings = {"accelerator": "cpu", "precision": None, "devices": "auto"}
    assert hardware.choose_trainer_settings(settings) == {"precision": precision}


@pytest.mark.parametrize(("available_count", "expected"), [(1, 1), (2, 2), (8, 2)])
def test_at_most_two_gpus_are_used_by_default(monkeypatch, available_count, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: available_count)
    settings = {"accelerator": "auto", "precision": "32-true", "devices": "auto"}
    assert hardware.choose_trainer_settings(settings) == {"devices": expected}


@pytest.mark.slow
def test_an_unusable_gpu_is_an_error_unless_the_cpu_is_requested(monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    assert "driver on your system is too old" in run_cli_expecting_error("fit", *SMALL, "--trainer.accelerator=auto")
    run_cli("fit", *SMALL, "--trainer.accelerator=cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_cli("fit", *SMALL, "--trainer.accelerator=auto")
