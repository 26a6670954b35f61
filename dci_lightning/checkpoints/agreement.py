"""How often an export answers as its checkpoint does."""

from collections.abc import Sequence
from itertools import batched
from operator import eq

import torch

from dci_lightning.data.records import Record
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.batches import iterate_batches

MAX_QUESTION_COUNT = 256
# A generated answer takes seconds on a CPU.
MAX_GENERATED_COUNT = 32
BATCH_SIZE = 16


def describe_agreement(original: VQAModel, exported: VQAModel, training: Sequence[Record]) -> str:
    limit = MAX_GENERATED_COUNT if original.generates_answers else MAX_QUESTION_COUNT
    records = training[:: -(-len(training) // limit)]
    same_count = sum(map(eq, _predict_texts(original, records), _predict_texts(exported, records)))
    return f"The export gives the checkpoint's top answer to {same_count} of {len(records)} training questions."


@torch.no_grad()
def _predict_texts(model: VQAModel, records: Sequence[Record]) -> list[str]:
    batches = iterate_batches(model.eval(), batched(records, BATCH_SIZE))
    return [answer.answer for b in batches for answer in model.predict_answers(model.infer(b.inputs), b.records)]
