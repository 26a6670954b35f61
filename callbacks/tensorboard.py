"""What TensorBoard shows beyond the logged scalars: the dictionaries, the latent spaces and sample answers."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import STEP_OUTPUT
from tabulate import tabulate
from torch import Tensor

from dci_lightning.callbacks.dictionaries import Dictionaries
from dci_lightning.callbacks.figures import draw_attention, draw_prototype_crops
from dci_lightning.callbacks.task import DCITask, get_network_output, get_task
from dci_lightning.inference.answers import answer_records
from dci_lightning.models.batch import LabeledBatch
from dci_lightning.models.dci import DCI
from dci_lightning.models.network import NetworkOutput

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

LAYOUT = {
    "Losses": {
        "answer": ["Multiline", ["loss/(total|answer|prior)$"]],
        "instrument": ["Multiline", ["loss/(relevance|independence|exclusion|reconstruction)$"]],
        "backdoor": ["Multiline", ["loss/(consistency|do_answer)$"]],
    },
    "Instrument": {
        "information, nats": ["Multiline", ["information/I_[XCA]$"]],
        "spread of I and C": ["Multiline", ["spread/[IC]$"]],
    },
    "Validation accuracy": {
        "by answer type": ["Multiline", ["val/(overall|open|closed|no_rewording)"]],
        "by question type": ["Multiline", ["val/type/"]],
    },
}
SAMPLE_BATCH_COUNT = 4
SAMPLE_ANSWER_COUNT = 32
# Figures are drawn when training ends, and before that whenever training has taken this many times as long as drawing.
TRAINING_TO_DRAWING_RATIO = 100


class TensorBoardVisualizer(Callback):
    """Writes figures, text and embeddings to the Trainer's first `TensorBoardLogger`."""

    def __init__(self) -> None:
        self.samples: list[tuple[LabeledBatch, NetworkOutput]] = []
        self.next_drawing_time = time.monotonic() + 3 * TRAINING_TO_DRAWING_RATIO

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from torch.utils.tensorboard.summary import hparams

        model, writer = get_task(pl_module).model, _get_writer(trainer)
        self.previous_prototypes: Tensor = model.network.visual_dictionary().clone()
        if writer is None:
            return
        writer.add_custom_scalars(LAYOUT)
        if model.concepts:
            writer.add_text("dictionary/concepts", _format_table(enumerate(model.concepts), ["rank", "concept"]))
        # The logger's own `log_hyperparams` would add a dummy point to each metric's curve.
        values = {name: _format_hyperparameter(value) for name, value in pl_module.hparams.items()}
        for summary in hparams(values, dict.fromkeys(["val/overall", "val/open", "val/closed"])):
            writer.file_writer.add_summary(summary)  # type: ignore[attr-defined]

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: LabeledBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0 and batch_idx < SAMPLE_BATCH_COUNT:
            self.samples[batch_idx:] = [(batch, get_network_output(outputs))]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task, writer, step = get_task(pl_module), _get_writer(trainer), trainer.global_step
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        usage = next(callback.usage for callback in callbacks if isinstance(callback, Dictionaries))
        if usage is not None:
            previous, current = self.previous_prototypes, task.model.network.visual_dictionary().clone()
            drift = (current - previous).norm(dim=1) / previous.norm(dim=1).clamp(min=1e-9)
            self.previous_prototypes = current
            statistics = {"dictionary/drift": drift.mean(), "dictionary/dead_prototypes": (usage == 0).sum().float()}
            pl_module.log_dict(statistics, sync_dist=True)
            if writer is not None:
                writer.add_histogram("dictionary/usage", usage, step, bins="auto")
        if writer is not None and time.monotonic() > self.next_drawing_time:
            self._draw_figures(task, writer, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (writer := _get_writer(trainer)) is not None:
            self._draw_figures(get_task(pl_module), writer, trainer.global_step)

    def _draw_figures(self, task: DCITask, writer: "SummaryWriter", step: int) -> None:
        start_time = time.monotonic()
        if len(task.model.network.visual_dictionary):
            crops = draw_prototype_crops(task.model, task.get_collator("train"))
            writer.add_image("dictionary/nearest_training_crops", crops, step, dataformats="HWC")
        if self.samples:
            self._draw_samples(task.model, writer, step)
        self.next_drawing_time = time.monotonic() + TRAINING_TO_DRAWING_RATIO * max(time.monotonic() - start_time, 1)

    def _draw_samples(self, model: DCI, writer: "SummaryWriter", step: int) -> None:
        records = [record for batch, _ in self.samples for record in batch.records]
        outputs = [output for _, output in self.samples]
        selection = slice(0, None, max(1, len(records) // SAMPLE_ANSWER_COUNT))
        answers = [a for batch, output in self.samples for a in answer_records(model, output.logits, batch.records)]
        table_rows = [
            (number, record.id, record.question, record.answer, answer.answer, f"{answer.confidence:.0%}")
            for number, (record, answer) in enumerate(zip(records[selection], answers[selection], strict=True))
        ]
        headers = ["", "id", "question", "answer", "prediction", "confidence"]
        writer.add_text("validation/sample_answers", _format_table(table_rows, headers), step)
        for modality in ("image", "question") if model.settings.network.backdoor else ():
            attention = [
                getattr(output, f"{modality}_attention")[getattr(batch.inputs, f"{modality}_indices")]
                for batch, output in self.samples
            ]
            figure = draw_attention(torch.cat(attention)[selection], model.concepts)
            writer.add_image(f"attention/{modality}", figure, step, dataformats="HWC")
        labels = [[" ".join(text.split()) for text in (r.answer, r.answer_type, r.question)] for r in records]
        for tag, name in (("I", "instrument"), ("C", "confounder")):
            if getattr(outputs[0], name) is not None:
                # Few digits keep the file small, and writing it is most of the cost.
                points = torch.cat([getattr(output, name) for output in outputs]).cpu().double().round(decimals=2)
                writer.add_embedding(points, labels, None, step, tag, ["answer", "answer type", "question"])


def _get_writer(trainer: Trainer) -> "SummaryWriter | None":
    """None on other ranks than 0, and with no TensorBoardLogger, as under `fast_dev_run`."""
    writers = (logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger))
    return next(writers, None) if trainer.is_global_zero else None


def _format_hyperparameter(value: object) -> object:
    return "null" if value is None else value if isinstance(value, int | float | str) else str(value)


def _format_table(rows: Iterable[Iterable[object]], headers: list[str]) -> str:
    """Indented, so that TensorBoard's Markdown shows users' text verbatim."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    return "\n".join(f"    {line}" for line in tabulate(cells, headers, disable_numparse=True).splitlines())
