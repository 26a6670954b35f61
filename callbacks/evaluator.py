"""Calibration on validation batches, and then scoring."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import STEP_OUTPUT

from dci_lightning.callbacks.calibration import BufferedBatch, Calibration
from dci_lightning.callbacks.novelty import NoveltyCalibration
from dci_lightning.callbacks.task import gather_from_ranks, get_model_output, get_task
from dci_lightning.data.answers import is_yes_or_no
from dci_lightning.data.records import Record
from dci_lightning.evaluation.labels import compute_mean_auroc
from dci_lightning.evaluation.scoring import is_correct, score_predictions
from dci_lightning.models.base import Answer, Batch, ModelOutput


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

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = get_task(pl_module).data
        assert data is not None
        self.calibration, self.novelty = Calibration(data.get_records("train")), NoveltyCalibration()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (task := get_task(pl_module)).data is not None and "val" not in task.data.splits:
            self.novelty.fit_detectors(task)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.batches.clear()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        output = get_model_output(outputs)
        # Logits take far more memory than a decoder's inputs.
        logits: Any = output.logits if output.decoder_inputs is None else None
        output = ModelOutput(
            logits, novelty=output.novelty, decoder_inputs=output.decoder_inputs, image_scores=output.image_scores
        )
        self.batches[dataloader_idx].append(BufferedBatch(output, batch.records))

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking and self.batches:
            task = get_task(pl_module)
            pl_module.log_dict(
                self.calibration.fit_model(trainer, task.model, self.batches[0], self.weights), sync_dist=True
            )
            self.novelty.fit_detectors(task)
        self._score(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._score(trainer, pl_module, "test")

    def _score(self, trainer: Trainer, pl_module: LightningModule, split: str) -> None:
        model = get_task(pl_module).model
        for loader_index, batches in sorted(self.batches.items()):
            predictions: list[tuple[Record, Answer]] = []
            for output, records in batches:
                predictions += zip(records, model.predict_answers(output, records), strict=True)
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
            if prefix == "val":
                accuracies |= _compute_selection_scores(predictions, self.weights)
            for name, value in accuracies.items():
                pl_module.log(name, value, prog_bar=name == "val/overall", sync_dist=True, reduce_fx="max")
        self.batches.clear()


def _compute_selection_scores(predictions: list[tuple[Record, Answer]], weights: dict[str, float]) -> dict[str, float]:
    """`val/selection` scores the yes/no findings by AUROC, which prevalence cannot raise, and the rest by accuracy."""
    records, row_weights = [r for r, _ in predictions], [weights.get(r.id, 1.0) for r, _ in predictions]
    correctness = [100.0 * is_correct(record, answer.answer) for record, answer in predictions]
    scores = {"val/balanced": fmean(correctness, row_weights)} if weights else {}
    if (auroc := compute_mean_auroc(records, [a.yes_probability for _, a in predictions], row_weights)) is not None:
        is_ranked = [bool(record.finding) and is_yes_or_no(record.answer) for record in records]
        values = [auroc if ranked else value for ranked, value in zip(is_ranked, correctness, strict=True)]
        scores |= {"val/auroc": auroc, "val/selection": fmean(values, row_weights)}
    return scores
