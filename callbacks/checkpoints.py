"""A run's best.ckpt, selected on validation data, and last.ckpt, from which it resumes."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from safetensors import SafetensorError

from dci_lightning.callbacks.evaluator import Evaluator
from dci_lightning.callbacks.selection import SELECTION_METRICS, compute_selection_threshold
from dci_lightning.callbacks.task import get_task, has_completed_steps
from dci_lightning.checkpoints import frozen, serialization
from dci_lightning.checkpoints.patients import write_patient_hashes
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import write_atomically
from dci_lightning.utils.lightning_internals import find_callbacks

log = logging.getLogger(__name__)

# A short epoch can take less time than last.ckpt does. After each write, the next waits this many times its duration.
TRAINING_TO_WRITING_RATIO = 100
MAX_SECONDS_BETWEEN_WRITES = 300


class FrozenWeights(NamedTuple):
    """The `storage_options` that omit the weights named `keys`, which are in the file `file_name`."""

    file_name: str
    keys: set[str]


@contextmanager
def _convert_write_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{path} could not be written; the disk may be full. The earlier checkpoint, if any, is untouched.\n"
            "Free some space, then resume with --ckpt_path and the run's last.ckpt."
        ) from error


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer holds the whole file in memory, and stages it on another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if isinstance(storage_options, FrozenWeights):
            weights = {key: value for key, value in checkpoint["state_dict"].items() if key not in storage_options.keys}
            checkpoint = checkpoint | {"state_dict": weights, frozen.REFERENCE_KEY: storage_options.file_name}
        with _convert_write_errors(path), write_atomically(Path(path), durable=True) as temporary_path:
            torch.save(checkpoint, temporary_path)


def _embed_frozen_weights(path: Path) -> None:
    if frozen.restore_frozen_weights(path, contents := torch.load(path, "cpu", weights_only=True, mmap=True)):
        AtomicCheckpointIO().save_checkpoint(contents, path)


class RunCheckpoint(Checkpoint):
    """best.ckpt is the last epoch that reaches `compute_selection_threshold`. It has no optimizer state.

    With `AtomicCheckpointIO`, both files omit the frozen weights until training ends or fails.

    Args:
        directory: The run directory. Only rank 0 writes to it.
        settings: JSON values to store in last.ckpt, against which a resumed run's are compared.
        tolerance: The number of standard errors by which best.ckpt may be below the peak accuracy.
    """

    def __init__(self, directory: Path, settings: dict[str, Any] | None = None, tolerance: float = 0.0) -> None:
        self.directory, self.settings, self.tolerance = Path(directory), settings, tolerance
        # The peak score, which can be above that of best.ckpt.
        self.best_accuracy: float | None = None
        self.selects_by_auroc = False
        self.is_interrupted = False
        self.frozen_weights: FrozenWeights | None = None
        self.next_write_time = 0.0

    @property
    def state_key(self) -> str:
        return "RunCheckpoint"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only rank 0 can see the run directory, and saving requires every rank to agree.
        self.best_accuracy = trainer.strategy.broadcast(self.best_accuracy)
        if trainer.is_global_zero:
            write_patient_hashes(self.directory, get_task(pl_module).provenance.patients)
            weights = {name: value for name, value in pl_module.named_parameters() if not value.requires_grad}
            if weights and isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO):
                with _convert_write_errors(self.directory):
                    self.frozen_weights = FrozenWeights(
                        frozen.write_frozen_weights(self.directory, weights), {*weights}
                    )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make both checkpoints self-contained."""
        if self.frozen_weights is None:
            return
        self.frozen_weights = None
        paths = filter(Path.exists, (self.directory / "best.ckpt", self.directory / "last.ckpt"))
        # Concurrently, as much of the time is spent waiting for the disk.
        with ThreadPoolExecutor() as pool:
            list(pool.map(_embed_frozen_weights, paths))
        for path in self.directory.glob(frozen.FILE_PATTERN):
            path.unlink()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # On a full disk, the checkpoints still open beside the file of frozen weights.
        with suppress(UserError):
            self.on_train_end(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `max_time` triggers a validation that an uninterrupted run does not have.
        self.is_interrupted = trainer.should_stop and not (trainer.is_last_batch or has_completed_steps(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        metric = next(name for name in SELECTION_METRICS if name in trainer.callback_metrics)
        accuracy = float(trainer.callback_metrics[metric])
        if trainer.progress_bar_callback is None:
            log.info(f"Epoch {trainer.current_epoch + 1}: {SELECTION_METRICS[metric]} {accuracy:.1f}")
        if self.selects_by_auroc != (metric == "val/selection"):
            # A run of format 2 was selected by accuracy, which cannot be compared with it.
            self.best_accuracy, self.selects_by_auroc = None, metric == "val/selection"
        if self.is_interrupted:
            return
        if self.best_accuracy is None or accuracy > self.best_accuracy:
            self.best_accuracy = accuracy
        # Every rank has all the answers.
        question_count = len(find_callbacks(trainer, Evaluator)[0].answers)
        if accuracy >= compute_selection_threshold(metric, self.best_accuracy, question_count, self.tolerance):
            self._save(trainer, "best.ckpt")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `on_train_end`, where the stored epoch would be one too high.
        has_reached_limit = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        is_final_epoch = has_reached_limit or trainer.should_stop
        if self.best_accuracy is None and is_final_epoch:
            log.info("The run has no validation score, so best.ckpt holds the final weights.")
            self._save(trainer, "best.ckpt")
        if trainer.strategy.broadcast(is_final_epoch or time.monotonic() >= self.next_write_time):
            start_time = time.monotonic()
            self._save(trainer, "last.ckpt")
            interval = TRAINING_TO_WRITING_RATIO * (time.monotonic() - start_time)
            self.next_write_time = time.monotonic() + min(interval, MAX_SECONDS_BETWEEN_WRITES)

    def _save(self, trainer: Trainer, name: str) -> None:
        # The step that produces non-finite weights can itself have a finite loss.
        trainable = {name: value for name, value in trainer.lightning_module.named_parameters() if value.requires_grad}
        require(
            torch.nn.utils.get_total_norm(trainable.values()).isfinite(),
            "Training stopped: the weights are no longer finite. The last good checkpoint, if any, is untouched.",
        )
        # A callback may have unfrozen some since they were written.
        if self.frozen_weights is not None:
            self.frozen_weights.keys.difference_update(trainable)
        trainer.save_checkpoint(self.directory / name, name == "best.ckpt", self.frozen_weights)

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_accuracy": self.best_accuracy,
            "selects_by_auroc": self.selects_by_auroc,
            "settings": self.settings,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A run that resumes into a new directory has no best.ckpt to improve on.
        self.best_accuracy = state_dict["best_accuracy"] if (self.directory / "best.ckpt").exists() else None
        self.selects_by_auroc = state_dict["selects_by_auroc"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # `max_time` limits each invocation. With the elapsed time restored, a resumed run would stop at once.
        checkpoint["callbacks"].pop("Timer", None)


def read_validation_score(last_path: Path) -> float | None:
    """A run's peak validation score, from its last.ckpt. None if it has none."""
    callbacks = serialization.Checkpoint.open(last_path).contents["callbacks"] if last_path.exists() else {}
    return callbacks.get("RunCheckpoint", {}).get("best_accuracy")
