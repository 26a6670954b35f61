"""Scoring of validation and test batches."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.callbacks.task import gather_from_ranks, get_network_output, get_task
from dci_lightning.data.records import Record
from dci_lightning.evaluation.scoring import is_correct, score_predictions
from dci_lightning.inference.answers import Answer, answer_records
from dci_lightning.models.batch import LabeledBatch
from dci_lightning.models.network import DecoderInputs
from dci_lightning.models.precision import use_float32


class BufferedBatch(NamedTuple):
    """A batch that is decoded after calibration. Its logits would take far more memory."""

    decoder_inputs: DecoderInputs
    records: Sequence[Record]
    novelty: Tensor | None


class Evaluator(Callback):
    """Logs accuracy by group: `val/overall` for the first validation loader, `val_1/overall` for the second.

    Attributes:
        answers: The latest evaluation's answers for its first loader, by record id.
        weights: By record id, the weights of `val/balanced`. Empty if there is no confounder.
    """

    def __init__(self) -> None:
        self.batches: dict[int, list[BufferedBatch]] = defaultdict(list)
        self.answers: dict[str, Answer] = {}
        self.weights: dict[str, float] = {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.batches.clear()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: LabeledBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        output = get_network_output(outputs)
        self.batches[dataloader_idx].append(BufferedBatch(output.decoder_inputs, batch.records, output.novelty))

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._score(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._score(trainer, pl_module, "test")

    def _score(self, trainer: Trainer, pl_module: LightningModule, split: str) -> None:
        model = get_task(pl_module).model
        for loader_index, batches in sorted(self.batches.items()):
            predictions: list[tuple[Record, Answer]] = []
            with use_float32(pl_module.device):
                for decoder_inputs, records, novelty in batches:
                    logits = model.network.decode(decoder_inputs)[0]
                    predictions += zip(records, answer_records(model, logits, records, novelty), strict=True)
            if trainer.world_size > 1:
                # By id, as a split with fewer records than ranks repeats some.
                parts = gather_from_ranks(trainer, predictions)
                predictions = list({record.id: (record, answer) for part in parts for record, answer in part}.values())
            scores = score_predictions(
                [record for record, _ in predictions], [answer.answer for _, answer in predictions]
            )
            if loader_index == 0:
                self.answers = {record.id: answer for record, answer in predictions}
            prefix = f"{split}_{loader_index}" if loader_index else split
            # The value is the same on every rank, and the maximum, unlike the mean, preserves it exactly.
            accuracies = {f"{prefix}/{name}": value for name, value in scores["accuracy"].items()}
            if prefix == "val" and self.weights:
                weights = [self.weights.get(record.id, 1.0) for record, _ in predictions]
                hits = [is_correct(record, answer.answer) for record, answer in predictions]
                accuracies["val/balanced"] = 100 * fmean(hits, weights)
            for name, value in accuracies.items():
                pl_module.log(name, value, prog_bar=name == "val/overall", sync_dist=True, reduce_fx="max")
        self.batches.clear()
