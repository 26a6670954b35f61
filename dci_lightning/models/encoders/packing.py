"""Sequence packing for BERT: concatenate questions into rows, so that almost no compute is spent on padding."""

from collections.abc import Callable

import torch
from torch import Tensor

# Attention is quadratic in the row length, and a shorter row has a larger share of padding.
TARGET_ROW_LENGTH = 128
# The CPU kernels are compiled for each new shape, so the row length is rounded up to a multiple of this.
ROW_LENGTH_MULTIPLE = 4


def run_packed(run_bert: Callable[..., Tensor], inputs: Tensor, mask: Tensor) -> Tensor:
    """The hidden states (Q, L, token_dim) of a masked, padded pass. Padded positions hold arbitrary values.

    Args:
        run_bert: Maps packed `inputs`, and the keyword arguments of a BERT model, to hidden states.
        inputs: Token ids (Q, L), or hidden states (Q, L, token_dim).
        mask: (Q, L), false on padding.
    """
    lengths = mask.sum(1).tolist()
    row_lengths = [0] * -(-sum(lengths) // TARGET_ROW_LENGTH)
    rows_and_offsets = [(0, 0)] * len(lengths)
    for question_index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = row_lengths.index(min(row_lengths))
        rows_and_offsets[question_index] = (row, row_lengths[row])
        row_lengths[row] += lengths[question_index]
    padded_length = -(-max(row_lengths) // ROW_LENGTH_MULTIPLE) * ROW_LENGTH_MULTIPLE
    positions = torch.arange(mask.shape[1]).expand_as(mask)
    start_indices = torch.tensor([row * padded_length + offset for row, offset in rows_and_offsets])
    packed_indices = (start_indices[:, None] + positions) * mask

    def pack_values(values: Tensor) -> Tensor:
        zeros = values.new_zeros(len(row_lengths) * padded_length, *values.shape[2:])
        return zeros.index_copy(0, packed_indices[mask], values[mask]).unflatten(0, (-1, padded_length))

    segment_ids = pack_values(torch.arange(1, len(mask) + 1)[:, None].expand_as(mask))
    hidden_states = run_bert(
        pack_values(inputs),
        position_ids=pack_values(positions),
        token_type_ids=torch.zeros_like(segment_ids),
        attention_mask=segment_ids[:, None, :, None] == segment_ids[:, None, None, :],
    )
    return hidden_states.flatten(0, 1).index_select(0, packed_indices.flatten()).unflatten(0, mask.shape)
