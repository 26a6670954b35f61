"""The interface between a model and everything that trains, stores, audits or asks it."""

from dci_lightning.models.base.answers import Answer
from dci_lightning.models.base.model import VQAModel, get_model_class
from dci_lightning.models.base.pixels import read_pixels
from dci_lightning.models.base.types import Batch, ImageFeatures, LossTerm, ModelContext, ModelOutput

__all__ = [
    "Answer",
    "Batch",
    "ImageFeatures",
    "LossTerm",
    "ModelContext",
    "ModelOutput",
    "VQAModel",
    "get_model_class",
    "read_pixels",
]
