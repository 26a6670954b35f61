"""Decoders score answers from the purified representation."""

from dci_lightning.models.fusion.decoders.classifier import AnswerClassifier
from dci_lightning.models.fusion.decoders.text import TextDecoder

__all__ = ["AnswerClassifier", "TextDecoder"]
