"""How often an export answers as its checkpoint does."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.batches import iterate_batches

MAX_QUESTION_COUNT = 256
BATCH_SIZE = 16


def describe_agreement(original: VQAModel, exported: VQAModel, training: Sequence[Record]) -> str:
    records = training[:: -(-len(training) // MAX_QUESTION_COUNT)]
    same_count = int((_predict_columns(original, records) == _predict_columns(exported, records)).sum())
    return f"The export gives the checkpoint's top answer to {same_count} of {len(records)} training questions."


@torch.no_grad()
def _predict_columns(model: VQAModel, records: Sequence[Record]) -> Tensor:
    batches = iterate_batches(model.eval(), batched(records, BATCH_SIZE))
    return torch.cat([model.score_candidates(model.infer(b.inputs), b.records)[1].argmax(1) for b in batches])
