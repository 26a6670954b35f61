"""Trainer settings that follow from the machine."""

import ctypes
import os
import platform
import shutil
import subprocess
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from dci_lightning.utils.errors import UserError, get_first_line
from dci_lightning.utils.library_errors import convert_errors

# The paper's setup. More would leave each device too little of a batch of 32.
DEFAULT_GPU_COUNT = 2
GPU_ACCELERATORS = ("auto", "gpu", "cuda")


def uses_cuda(accelerator: object) -> bool:
    return accelerator in GPU_ACCELERATORS and torch.cuda.is_available()


def require_usable_gpu(accelerator: object) -> None:
    """Refuse to fall back to the CPU on a machine whose NVIDIA GPU torch cannot use."""
    if accelerator not in GPU_ACCELERATORS or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        # The device count comes from the driver's management library, which works with a driver too old for CUDA.
        if torch.cuda.is_available() or not (torch.cuda.device_count() or _is_gpu_listed() or caught):
            return
    try:
        torch.cuda.init()
        cause = "CUDA is not available"
    except (AssertionError, RuntimeError) as error:
        cause = get_first_line(error)
    raise UserError(
        f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use: "
        f"{caught[0].message if caught else cause}\n"
        "Update the driver, or install the torch build for its CUDA version. "
        "To train on the CPU, set --trainer.accelerator cpu."
    )


def _is_gpu_listed() -> bool:
    """A CPU-only build of torch counts no devices."""
    program = shutil.which("nvidia-smi")
    output = subprocess.run([program, "-L"], capture_output=True, text=True, check=False).stdout if program else ""
    return output.startswith("GPU") or "version mismatch" in output


def get_global_rank() -> int:
    """Zero in the process that writes the run directory. This is needed before a Trainer exists."""
    for environment in (TorchElasticEnvironment, SLURMEnvironment):
        if environment.detect():
            with convert_errors("The job's environment is not supported", "Change the options of its launcher."):
                return environment().global_rank()
    return LightningEnvironment().local_rank() or LightningEnvironment().node_rank()


def has_native_bfloat16(accelerator: object) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if uses_cuda(accelerator):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_trainer_settings(settings: dict[str, Any], is_training: bool = True) -> dict[str, Any]:
    """Return values for the Trainer settings that the user left unset. Evaluation is always in float32."""
    accelerator = settings["accelerator"]
    chosen: dict[str, Any] = {}
    if accelerator == "auto" and not uses_cuda(accelerator):
        chosen["accelerator"] = "cpu"
    if settings["precision"] is None or not is_training:
        chosen["precision"] = "bf16-mixed" if is_training and has_native_bfloat16(accelerator) else "32-true"
    if settings["devices"] == "auto" and uses_cuda(accelerator):
        chosen["devices"] = min(DEFAULT_GPU_COUNT, torch.cuda.device_count())
    return chosen


def reuse_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so every step would page-fault its tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} thread(s)"
