"""Every use of what Lightning does not document. Review this module when the Lightning version changes."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment


def find_callbacks[Callback](trainer: Trainer, callback_class: type[Callback]) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, callback_class)]  # type: ignore[attr-defined]


def get_cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """A single-device strategy has no attribute for it."""
    return trainer._accelerator_connector.cluster_environment


def set_max_epochs(trainer: Trainer, max_epochs: int | None) -> None:
    trainer.fit_loop.max_epochs = max_epochs


def set_up_train_dataloader(trainer: Trainer) -> None:
    """Make `trainer.num_training_batches` available before the loop starts."""
    trainer.fit_loop.setup_data()


def count_started_batches(trainer: Trainer) -> int:
    """The count within the current training epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def point_progress_at_next_batch(checkpoint: dict[str, Any]) -> bool:
    """Rewrite the checkpoint's loop counters, and return whether the next batch is within an epoch.

    Lightning counts an epoch that `max_steps` or `max_time` interrupted as complete.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    is_within_epoch = not batches["is_last_batch"] and batches["current"]["processed"] > 0
    for scope in ("current", "total"):
        completed = epochs[scope]["started"] - is_within_epoch
        epochs[scope] |= {"ready": epochs[scope]["started"], "processed": completed, "completed": completed}
        is_reset = scope == "current" and not is_within_epoch
        batches[scope] = dict.fromkeys(batches[scope], 0 if is_reset else batches[scope]["processed"])
    batches["is_last_batch"] = False
    return is_within_epoch
