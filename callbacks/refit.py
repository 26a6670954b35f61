"""A second training stage, on a run's training and validation data together."""

import os
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from dci_lightning.callbacks.stratification import Stratification
from dci_lightning.callbacks.task import DCITask, get_task
from dci_lightning.checkpoints.serialization import STRATA_KEY, Checkpoint
from dci_lightning.evaluation.provenance import Stage
from dci_lightning.utils.errors import require
from dci_lightning.utils.lightning_internals import find_callbacks, set_max_epochs


class Refit(Callback):
    """Takes the choices that need validation data from an earlier run: the epoch count and the calibration.

    It also keeps the strata that the run discovered.

    Args:
        checkpoint_path: That run's best.ckpt. Only its calibration is loaded, and a resumed run does not read it.
        is_continuation: Whether the module starts from that checkpoint's weights, with its own optimizer settings.
    """

    def __init__(self, checkpoint_path: str | os.PathLike[str], is_continuation: bool = False) -> None:
        self.checkpoint_path, self.is_continuation = checkpoint_path, is_continuation
        self.epoch_count: int | None = None
        self.max_epochs: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.epoch_count is not None:
            return
        # Another node may not see the file.
        choices = self._read_choices(get_task(pl_module)) if trainer.is_global_zero else None
        self.epoch_count, calibration, strata = trainer.strategy.broadcast(choices)  # type: ignore[misc]
        for key, value in calibration.items():
            # Not `load_state_dict`, after which the model would keep its unfitted feature statistics.
            owner, _, name = key.rpartition(".")
            setattr(pl_module.get_submodule(owner), name, value.to(pl_module.device))
        if strata is not None and (data := get_task(pl_module).data) is not None:
            records = data.get_records("train") if strata else []
            find_callbacks(trainer, Stratification)[0].discovered_strata = {r.id: strata[r.image_hash] for r in records}

    def _read_choices(self, task: DCITask) -> tuple[int, dict[str, Tensor], dict[str, str] | None]:
        checkpoint = Checkpoint.open(self.checkpoint_path)
        expected, given = checkpoint.settings, task.model.settings
        if self.is_continuation:
            expected = replace(expected, optimizer=given.optimizer)
        changes = expected.describe_changes(given)
        require(not changes, f"A refit must keep the settings of {checkpoint.path}: {changes}.")
        _require_merged_splits(checkpoint, task.provenance.stages[-1])
        keys = [key for key in checkpoint.weights if key.removeprefix("model.").startswith(task.model.calibration_keys)]
        calibration = {key: checkpoint.weights[key].clone() for key in keys}
        return checkpoint.contents["epoch"] + 1, calibration, checkpoint.contents.get(STRATA_KEY)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The schedule has been built by now, so it keeps the length under which the epoch was selected.
        self.max_epochs = trainer.max_epochs
        if self.max_epochs in (None, -1) or self.epoch_count < self.max_epochs:  # type: ignore[operator]
            set_max_epochs(trainer, self.epoch_count)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        set_max_epochs(trainer, self.max_epochs)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_count": self.epoch_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch_count = state_dict["epoch_count"]


def _require_merged_splits(checkpoint: Checkpoint, stage: Stage) -> None:
    selection_images = checkpoint.load_provenance().stages[-1].images or {}
    require(
        "val" in selection_images,
        f"{checkpoint.path} records no validation split: it is itself a refit, or has format 1. "
        "Give the best.ckpt of a new `lightning fit`.",
    )
    images = stage.images or {}
    require("val" not in images, "A refit requires the data setting train_on_validation to be true.")
    expected_hashes = {image.pixel_hash for split in selection_images.values() for image in split}
    require(
        {image.pixel_hash for image in images["train"]} == expected_hashes,
        f"The images of {stage.data} are not the training and validation images of {checkpoint.path}. "
        "To train on other data, use --init_from.",
    )
