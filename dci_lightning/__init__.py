"""Dual Causal Inference for medical visual question answering.

Axis names in docstrings:

    B  questions in a batch        I  distinct images         Q  distinct question texts
    P  patches of an image         L  tokens of a question    R  regions of an image
    K  entries of a dictionary     A  answers                 d  hidden dimension of the network
    G  distinct image sequences    N  images of a question
"""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from dci_lightning.utils.errors import UserError

if TYPE_CHECKING:
    from dci_lightning.inference.predictor import Predictor
    from dci_lightning.models.encoders import TextEncoder, VisionEncoder

__all__ = ["UserError", "load"]


def load(
    checkpoint: str | PathLike[str],
    device: str | None = None,
    *,
    vision_encoder: VisionEncoder | None = None,
    text_encoder: TextEncoder | None = None,
    abstain: bool = True,
) -> Predictor:
    """Open a checkpoint for inference.

    Args:
        checkpoint: A checkpoint file, a directory written by `lightning export`, or such a model's Hub name.
        device: A torch device. The default is a GPU if there is one.
        vision_encoder: An instance of the user-defined encoder class that the model was trained with, if any.
        text_encoder: The same, for the text encoder.
        abstain: Withhold the answer about an image or question that is unlike the training data.
    """
    # Imported late, so that `lightning --help` does not wait for torch.
    from dci_lightning.inference.predictor import Predictor

    return Predictor(checkpoint, device, vision_encoder, text_encoder, abstain)
