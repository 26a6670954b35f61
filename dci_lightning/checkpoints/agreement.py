"""How often an export answers as its checkpoint does."""

from collections.abc import Sequence
from itertools import batched

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.models.collator import BatchCollator
from dci_lightning.models.dci import DCI
from dci_lightning.models.features import IMAGE_BATCH_SIZE

MAX_QUESTION_COUNT = 256


def describe_agreement(original: DCI, exported: DCI, training: Sequence[Record]) -> str:
    records = training[:: -(-len(training) // MAX_QUESTION_COUNT)]
    same_count = int((_predict_columns(original, records) == _predict_columns(exported, records)).sum())
    return f"The export gives the checkpoint's top answer to {same_count} of {len(records)} training questions."


@torch.no_grad()
def _predict_columns(model: DCI, records: Sequence[Record]) -> Tensor:
    collator, columns = BatchCollator(model.eval(), records), []
    for batch in batched(records, IMAGE_BATCH_SIZE):
        inputs = apply_to_collection(collator(batch).inputs, Tensor, Tensor.to, model.vision.device)
        columns.append(model.get_candidates(batch).select(model.infer(inputs).logits).argmax(1))
    return torch.cat(columns)
