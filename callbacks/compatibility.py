"""Trainer settings and callbacks with which DCI would fail or give wrong results."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging

from dci_lightning.utils.errors import require
from dci_lightning.utils.lightning_internals import find_callbacks


def require_supported_trainer(trainer: Trainer) -> None:
    require(
        trainer.precision not in ("16-true", "bf16-true", "64-true"),
        f"precision ({trainer.precision}) must keep the weights in float32. Use 32-true, bf16-mixed or 16-mixed.",
    )
    # Its weights are swapped out before calibration and scoring, and best.ckpt would not contain them.
    require(
        not find_callbacks(trainer, WeightAveraging),
        "Lightning's WeightAveraging callbacks are not supported, as validation would mix averaged and raw weights.",
    )
