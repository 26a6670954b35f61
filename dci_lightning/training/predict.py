"""`lightning predict`, for a table of questions."""

from collections.abc import Callable
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from dci_lightning.callbacks.task import gather_from_ranks
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.predictions import describe_record
from dci_lightning.inference.answer_files import create_output_directory, describe_answer, write_answers
from dci_lightning.models.base.answers import Answer
from dci_lightning.module import DCIModule
from dci_lightning.training.evaluate import create_evaluation_trainer, open_checkpoint
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.progress import report_progress


class AnswerCounter(Callback):
    def __init__(self, add_completed: Callable[[int], object]) -> None:
        self.add_completed = add_completed

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.add_completed(len(outputs) * trainer.world_size)


def predict(experiment: DCICLI) -> None:
    data, (checkpoint, directory) = experiment.datamodule, open_checkpoint(experiment)
    module = DCIModule.load_from_checkpoint(checkpoint)
    with report_progress("Validating the table and its images"):
        records = data.get_records("predict")
    data.predict_in_order, module.abstain = False, experiment.config.abstain
    with (
        report_progress(f"Encoding the images and answering {len(records):,} questions", len(records)) as add_completed,
        create_evaluation_trainer(experiment, AnswerCounter(add_completed)) as trainer,
    ):
        batches = cast(list[list[Answer]], trainer.predict(module, datamodule=data, return_predictions=True))
    answers = {answer.id: answer for part in gather_from_ranks(trainer, batches) for batch in part for answer in batch}
    if trainer.is_global_zero:
        records = [record for record in records if record.id in answers]
        rows = [
            {**describe_record(record), "cluster": cluster, **describe_answer(answers[record.id])}
            for record, cluster in zip(records, get_cluster_names(records), strict=True)
        ]
        write_answers(create_output_directory(experiment.config.output, directory), rows)
