"""The loops that the benchmark compares with: the same model and loss, in ordinary PyTorch.

Both decode one image for each question, and call the encoders' own forward passes.

The plain loop uses float32, text padded to 32 tokens, and AdamW's default implementation. The careful loop has mixed
precision where it is native, channels-last, fused AdamW, text padded to the batch's longest question, persistent loader
workers and, on a GPU, `torch.compile`, TF32 and cuDNN's autotuning.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from dci_lightning.data.records import Record
from dci_lightning.imaging.loading import read_image, resize_to_square
from dci_lightning.models.base.batches import move_batch
from dci_lightning.models.causal.regions import REGIONS_PER_IMAGE
from dci_lightning.models.encoders.base import pad_sequences
from dci_lightning.models.fusion.batch import EncoderOutput, LabeledBatch, ModelInputs
from dci_lightning.models.fusion.dictionaries import compute_batch_regions, update_prototypes
from dci_lightning.models.fusion.model import DCI
from dci_lightning.module import DCIModule
from dci_lightning.training.hardware import has_native_bfloat16

BATCH_SIZE = 32
PLAIN_TOKEN_COUNT = 32
# By device type. On a CPU, workers share their cores with the model.
PLAIN_WORKER_COUNTS = {"cpu": 0, "cuda": 4}
CAREFUL_WORKER_COUNTS = {"cpu": 1, "cuda": 12}


def _collate_records(model: DCI, is_optimized: bool, records: list[Record]) -> LabeledBatch:
    pixels = [torch.from_numpy(resize_to_square(read_image(r.image), model.vision.image_size)) for r in records]
    ids, _ = pad_sequences(model.text.tokenize([record.question for record in records]))
    ids = ids if is_optimized else F.pad(ids, (0, PLAIN_TOKEN_COUNT - ids.shape[1]))
    indices = torch.arange(len(records))
    targets = torch.tensor([model.answers.get_index(record.answer) for record in records])
    boxes = torch.zeros(len(records), REGIONS_PER_IMAGE, 4)
    return LabeledBatch(ModelInputs.create(torch.stack(pixels), ids, ids > 0, indices, indices), targets, boxes, ())


def _load_batches(module: DCIModule, records: Sequence[Record], is_optimized: bool) -> Iterator[LabeledBatch]:
    """Yield batches on the module's device, for any number of epochs."""
    worker_count = (CAREFUL_WORKER_COUNTS if is_optimized else PLAIN_WORKER_COUNTS)[module.device.type]
    dataset: Any = records
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        collate_fn=partial(_collate_records, cast(DCI, module.model), is_optimized),
        num_workers=worker_count,
        # Forked, so that the model is not pickled.
        multiprocessing_context="fork" if worker_count else None,
        persistent_workers=is_optimized,
        pin_memory=is_optimized and module.device.type == "cuda",
    )
    for batch in chain.from_iterable(repeat(loader)):
        yield move_batch(batch, module.device)


def _encode_inputs(
    model: DCI, inputs: ModelInputs, memory_format: torch.memory_format
) -> tuple[EncoderOutput, EncoderOutput]:
    vision: Any = model.vision
    text: Any = model.text
    images = ((inputs.images - vision.mean) / vision.std).permute(0, 3, 1, 2).contiguous(memory_format=memory_format)
    features = vision.visual.forward_intermediates(images, indices=1)
    patches = features["image_intermediates"][-1].flatten(2).transpose(1, 2)
    words = text.model(input_ids=inputs.questions, attention_mask=inputs.question_mask).last_hidden_state
    pooled_output = text.pool_tokens(words, inputs.question_mask)
    return EncoderOutput(features["image_features"], patches), EncoderOutput(pooled_output, words)


def run_training_steps(module: DCIModule, records: Sequence[Record], is_optimized: bool) -> Iterator[None]:
    model, device_type = cast(DCI, module.model), module.device.type
    memory_format = torch.channels_last if is_optimized else torch.contiguous_format
    vision: Any = model.vision
    vision.to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=is_optimized or None)
    is_tuned_for_gpu = is_optimized and device_type == "cuda"
    torch.set_float32_matmul_precision("high" if is_tuned_for_gpu else "highest")
    torch.backends.cudnn.benchmark = is_tuned_for_gpu
    uses_bfloat16 = is_optimized and has_native_bfloat16(device_type)

    @torch.compile(disable=not is_tuned_for_gpu)
    def compute_loss(batch: LabeledBatch) -> tuple[Tensor, Tensor]:
        output = model.network(*_encode_inputs(model, batch.inputs, memory_format), batch.inputs)
        return module.objective(output, batch)[0], output.patches

    for batch in _load_batches(module, records, is_optimized):
        # One compilation then serves every question length.
        for tensor in (batch.inputs.questions, batch.inputs.question_mask):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        with torch.autocast(device_type, torch.bfloat16, enabled=uses_bfloat16):
            loss, patches = compute_loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        update_prototypes(model, compute_batch_regions(patches, batch))
        yield


@torch.no_grad()
def run_evaluation_steps(module: DCIModule, records: Sequence[Record]) -> Iterator[None]:
    """The plain loop's evaluation."""
    model = cast(DCI, module.eval().model)
    vision: Any = model.vision
    vision.to(memory_format=torch.contiguous_format)
    for batch in _load_batches(module, records, is_optimized=False):
        features = _encode_inputs(model, batch.inputs, torch.contiguous_format)
        model.network(*features, batch.inputs).logits.argmax(1).tolist()
        yield
