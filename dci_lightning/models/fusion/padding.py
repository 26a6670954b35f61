"""Padding of the model's inputs for CUDA graphs."""

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.models.fusion.batch import EncoderOutput, ModelInputs

# A graph has fixed shapes and holds its own memory, so batches are padded to a few bucket sizes.
MIN_IMAGE_BUCKET = 4
MIN_TOKEN_BUCKET = 32
MIN_QUERY_BUCKET = 32


def pad_batch(batch: ModelInputs, max_tokens: int) -> ModelInputs:
    """Pad `batch` to bucketed shapes; padding does not affect the outputs."""
    batch_size, token_count = len(batch.image_indices), batch.question_mask.shape[1]
    padding_length = min(max_tokens, _round_to_bucket(token_count, MIN_TOKEN_BUCKET)) - token_count
    if isinstance(questions := batch.questions, EncoderOutput):
        questions = EncoderOutput(questions.pooled_output, F.pad(questions.tokens, (0, 0, 0, padding_length)))
    else:
        questions = F.pad(questions, (0, 0) * (questions.ndim - 2) + (0, padding_length))
    image_count = min(batch_size, _round_to_bucket(count_images(batch), MIN_IMAGE_BUCKET))
    query_count = min(batch_size, _round_to_bucket(batch.max_questions_per_image, MIN_QUERY_BUCKET))
    return batch._replace(
        images=_repeat_rows(batch.images, image_count),
        questions=_repeat_rows(questions, batch_size),
        question_mask=_repeat_rows(F.pad(batch.question_mask, (0, padding_length)), batch_size),
        max_questions_per_image=query_count,
        query_indices=batch.query_indices + batch.image_indices * (query_count - batch.max_questions_per_image),
    )


def count_images(batch: ModelInputs) -> int:
    return len(batch.images if isinstance(batch.images, Tensor) else batch.images[0])


def _round_to_bucket(count: int, min_bucket: int) -> int:
    """Round `count` up to `min_bucket` × 1, 2, 3, 4, 6, 8, 12, 16, …"""
    step = min_bucket * 2 ** max(0, ((count - 1) // min_bucket).bit_length() - 2)
    return -(-count // step) * step


def _repeat_rows[Tensors](tensors: Tensors, row_count: int) -> Tensors:
    """Pad with copies, not zeros: a fully masked question gives NaN, and NaN times a zero gradient is NaN."""
    return apply_to_collection(tensors, Tensor, lambda x: x[torch.arange(row_count, device=x.device) % len(x)])
