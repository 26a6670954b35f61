"""Hashes of what determines an encoder's outputs, for the feature cache."""

import hashlib
import inspect
import logging
import pickle
import uuid
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        # As bytes, because NumPy has no bfloat16.
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_implementation(encoder: nn.Module) -> str:
    """Hash the source files and the attributes of `encoder` and its submodules.

    If either is unavailable, as in a notebook, the result is random, so no cached feature is reused.
    """
    base_attributes = vars(nn.Module())
    classes = {cls for module in encoder.modules() for cls in type(module).__mro__ if issubclass(cls, nn.Module)}
    digest = hashlib.sha256()
    try:
        for source in sorted(Path(path).read_bytes() for path in {inspect.getfile(cls) for cls in classes}):
            digest.update(source)
        for name, module in encoder.named_modules():
            attributes = {key: value for key, value in vars(module).items() if key not in base_attributes}
            digest.update(pickle.dumps((name, type(module).__qualname__, attributes)))
    except Exception as error:  # an attribute's __reduce__ can raise any type
        log.warning(f"{type(encoder).__name__} can't be hashed ({error}), so its cached features are not reused.")
        return uuid.uuid4().hex
    return digest.hexdigest()
