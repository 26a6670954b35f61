"""True float32 arithmetic, for results that must not depend on the device or the run's precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast, and TF32 in both matrix products and cuDNN convolutions."""
    matmul_precision, allow_tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.allow_tf32 = allow_tf32
