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
from dci_lightning.callbacks.task import DCITask, get_model_output, get_task
from dci_lightning.models.base import Batch, ModelOutput, VQAModel
from dci_lightning.utils.lightning_internals import find_callbacks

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
        self.samples: list[tuple[Batch, ModelOutput]] = []
        self.drawn_step: int | None = None
        self.next_drawing_time = time.monotonic() + 3 * TRAINING_TO_DRAWING_RATIO

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from torch.utils.tensorboard.summary import hparams

        model, writer = get_task(pl_module).model, _get_writer(trainer)
        self.previous_prototypes: Tensor = model.get_prototypes().clone()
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
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0 and batch_idx < SAMPLE_BATCH_COUNT:
            self.samples[batch_idx:] = [(batch, get_model_output(outputs))]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task, writer, step = get_task(pl_module), _get_writer(trainer), trainer.global_step
        usage = find_callbacks(trainer, Dictionaries)[0].usage
        if usage is not None:
            previous, current = self.previous_prototypes, task.model.get_prototypes().clone()
            drift = (current - previous).norm(dim=1) / previous.norm(dim=1).clamp(min=1e-9)
            self.previous_prototypes = current
            statistics = {"dictionary/drift": drift.mean(), "dictionary/dead_prototypes": (usage == 0).sum().float()}
            pl_module.log_dict(statistics, sync_dist=True)
            if writer is not None:
                writer.add_histogram("dictionary/usage", usage, step, bins="auto")
        if writer is not None and time.monotonic() > self.next_drawing_time:
            self._draw_figures(task, writer, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (writer := _get_writer(trainer)) is not None and self.drawn_step != trainer.global_step:
            self._draw_figures(get_task(pl_module), writer, trainer.global_step)

    def _draw_figures(self, task: DCITask, writer: "SummaryWriter", step: int) -> None:
        start_time, self.drawn_step = time.monotonic(), step
        selection = slice(0, None, max(1, sum(len(batch.records) for batch, _ in self.samples) // SAMPLE_ANSWER_COUNT))
        for tag, figure in task.model.draw_figures(task.get_collator("train"), self.samples, selection).items():
            writer.add_image(tag, figure, step, dataformats="HWC")
        if self.samples:
            self._draw_samples(task.model, writer, step, selection)
        self.next_drawing_time = time.monotonic() + TRAINING_TO_DRAWING_RATIO * max(time.monotonic() - start_time, 1)

    def _draw_samples(self, model: VQAModel, writer: "SummaryWriter", step: int, selection: slice) -> None:
        records = [record for batch, _ in self.samples for record in batch.records]
        outputs = [output for _, output in self.samples]
        answers = [a for batch, output in self.samples for a in model.predict_answers(output, batch.records)]
        table_rows = [
            (number, record.id, record.question, record.answer, answer.answer, f"{answer.confidence:.0%}")
            for number, (record, answer) in enumerate(zip(records[selection], answers[selection], strict=True))
        ]
        headers = ["", "id", "question", "answer", "prediction", "confidence"]
        writer.add_text("validation/sample_answers", _format_table(table_rows, headers), step)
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
